"""Keeps the prompts that one kind of data holds out from being trained on in another."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from ..config.data import Kind
from .rows import Notices
from .selection import Hashes, Mask, is_in_lowest_share


@dataclass
class Sides:
    """How one kind's records are split."""

    #: For each record, the hash of its prompt.
    prompts: Hashes
    train: Mask
    held_out: Mask
    #: The prompts of the files that the user set aside, or None if the kind is split by hash.
    named: Hashes | None = None
    #: False where both sides share their prompts by design, as the kind has too few.
    by_prompt: bool = True


def held_out_elsewhere(kind: Kind, sides: Mapping[Kind, Sides], share: float) -> Mask:
    """Mask the training records of `kind` whose prompt another kind holds out.

    Two kinds that are split by hash agree by themselves, so only a named split, on either side, is looked at.
    """
    own = sides[kind]
    leaked = np.zeros_like(own.train)
    for name, other in sides.items():
        if name == kind:
            continue
        if other.named is not None:
            # A prompt that the other kind has on both sides is one that all its rows share.
            leaked |= np.isin(own.prompts, np.setdiff1d(other.named, other.prompts[other.train]))
        elif own.named is not None and other.by_prompt:
            held_out = other.prompts[other.held_out]
            leaked |= np.isin(own.prompts, held_out[is_in_lowest_share(held_out, share)])
    if own.named is not None:  # the kind's own split has already decided on these
        leaked &= ~np.isin(own.prompts, own.named)
    return leaked & own.train


def warn_of_shared_prompts(sides: Mapping[Kind, Sides], notices: Notices) -> None:
    """Warn of the held-out prompts that are still trained on, because the data has too few to keep them apart."""
    by_prompt = {kind: each for kind, each in sides.items() if each.by_prompt}
    for kind, own in by_prompt.items():
        for name, other in by_prompt.items():
            if count := len(np.intersect1d(own.prompts[own.held_out], other.prompts[other.train])):
                notices.warn(f"{count:,} held-out prompt(s) of the {kind} data are trained on in the {name} data.")
