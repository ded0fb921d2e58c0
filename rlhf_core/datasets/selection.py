"""Decides which rows are used and which are held out: deduplication, sampling and the held-out split.

Every decision goes by content hashes, not by a seed or the row order.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..config.data import Kind
from .rows import Notices, ParsedRow

Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]

#: Below this many distinct prompts, a kind whose prompts repeat is split by row.
FEW_PROMPTS = 10


class RowHashes(NamedTuple):
    """The three content hashes of a row."""

    #: Of all its messages and tools. Rows that share it are duplicates.
    whole: int
    #: Of the first thing that the user says. So a conversation and each of its beginnings land in one split, under
    #: any system prompt and in any kind of data.
    prompt: int
    #: Of the prompt with the first answer. A pair and its chosen answer share it.
    exchange: int


def hash_row(row: ParsedRow) -> RowHashes:
    """Hash a row's content."""
    if row.text is not None:
        whole = _hash(row.text)
        return RowHashes(whole, whole, whole)

    question = next((message for message in row.prompt if message["role"] == "user"), row.prompt[0])
    # Unlike `repr`, `ascii` gives the same text in every Unicode version.
    exchange = ascii([row.prompt, row.answers[:1]])
    rest = ascii([row.answers[1:], row.tools])
    return RowHashes(
        whole=_hash(exchange + rest),
        prompt=_hash(" ".join(question["content"].split())),
        exchange=_hash("row" + exchange),
    )


def _hash(text: str) -> int:
    digest = hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest()
    return int.from_bytes(digest, "big")


def first_occurrences(row_hashes: Hashes, preferred: Mask) -> Mask:
    """Mask one of each set of equal rows: the first that is `preferred`, or else the first."""
    preferred_first = np.argsort(~preferred, kind="stable")
    _, first_positions = np.unique(row_hashes[preferred_first], return_index=True)
    mask = np.zeros(len(row_hashes), dtype=bool)
    mask[preferred_first[first_positions]] = True
    return mask


def leaks_from_held_out(prompts: Hashes, exchanges: Hashes, held_out: Mask) -> Mask:
    """Mask the training rows that have the prompt of a held-out row.

    If that would be every row, mask only those that also have a held-out row's answer.
    """
    shared = np.isin(prompts, prompts[held_out])
    if shared.all():
        shared = np.isin(exchanges, exchanges[held_out])
    return shared & ~held_out


def sample(row_hashes: Hashes, among: Mask, count: int) -> Mask:
    """Mask the `count` rows of `among` with the lowest hashes. A larger count keeps the rows of a smaller one."""
    candidates = np.flatnonzero(among)
    lowest_first = np.argsort(row_hashes[candidates], kind="stable")
    mask = np.zeros(len(row_hashes), dtype=bool)
    mask[candidates[lowest_first[:count]]] = True
    return mask


@dataclass(frozen=True)
class HashSplit:
    """The result of `split_by_hash`."""

    held_out: Mask
    distinct_prompts: int
    #: Whether there were too few prompts to split by, so that both splits share them.
    by_row: bool


def split_by_hash(prompts: Hashes, exchanges: Hashes, share: float) -> HashSplit:
    """Hold out the prompts whose hash is in the lowest `share` of all possible hashes."""
    distinct = len(np.unique(prompts))
    if not share or len(prompts) < 2:
        return HashSplit(np.zeros(len(prompts), dtype=bool), distinct, by_row=False)

    few_prompts_repeat = distinct < FEW_PROMPTS and len(prompts) > 2 * distinct
    by_row = distinct == 1 or few_prompts_repeat
    keys = exchanges if by_row else prompts
    if keys.min() == keys.max():  # all rows are the same, so spread them evenly by position
        keys = np.arange(len(keys), dtype=np.uint64) * np.uint64(2**64 // len(keys))

    held_out = is_in_lowest_share(keys, share)
    # Neither split of a tiny dataset stays empty: the key nearest to the border crosses it.
    if not held_out.any():
        held_out = keys == keys.min()
    if held_out.all():
        held_out = keys != keys.max()
    return HashSplit(held_out, distinct, by_row)


def is_in_lowest_share(keys: Hashes, share: float) -> Mask:
    """Mask the hashes that lie in the lowest `share` of all possible hashes."""
    border = min(int(share * 2**64), 2**64 - 1)
    return keys < np.uint64(border)


@dataclass
class KindSplits:
    """How the prepared rows of one kind of data are split."""

    #: For each row, the hash of its prompt.
    prompts: Hashes
    train: Mask
    held_out: Mask
    #: The prompts of the held-out files that the user named, or None if the kind is split by hash.
    named: Hashes | None = None
    #: False where both splits share their prompts by design, as the kind has too few.
    by_prompt: bool = True


def join_splits(parts: Sequence[KindSplits]) -> KindSplits:
    """Join the splits of several sets of rows, each after the other."""
    joined = KindSplits(
        prompts=np.concatenate([part.prompts for part in parts]),
        train=np.concatenate([part.train for part in parts]),
        held_out=np.concatenate([part.held_out for part in parts]),
        by_prompt=all(part.by_prompt for part in parts),
    )
    named = [part.named for part in parts if part.named is not None]
    if named:
        joined.named = np.concatenate(named)
    return joined


def held_out_elsewhere(kind: Kind, splits_by_kind: Mapping[Kind, KindSplits], share: float) -> Mask:
    """Mask the training rows of `kind` whose prompt another kind holds out.

    Two kinds that are both split by hash agree by themselves. So two kinds are compared only if one has named files.
    """
    splits = splits_by_kind[kind]
    leaked = np.zeros_like(splits.train)
    for other_kind, other in splits_by_kind.items():
        if other_kind == kind:
            continue
        if other.named is not None:
            # A prompt that is in both splits of the other kind is one that all its rows share.
            only_held_out = np.setdiff1d(other.named, other.prompts[other.train])
            leaked |= np.isin(splits.prompts, only_held_out)
        if splits.named is not None and other.by_prompt:
            held_out = other.prompts[other.held_out]
            if other.named is not None:  # in a mix, the other tasks may still be split by hash
                held_out = np.setdiff1d(held_out, other.named)
            leaked |= np.isin(splits.prompts, held_out[is_in_lowest_share(held_out, share)])

    if splits.named is not None:  # this kind's own split has already decided on these prompts
        leaked &= ~np.isin(splits.prompts, splits.named)
    return leaked & splits.train


def warn_of_shared_prompts(splits_by_kind: Mapping[Kind, KindSplits], notices: Notices) -> None:
    """Warn of the held-out prompts that are still trained on, because the data has too few to keep them apart."""
    split_by_prompt = {kind: splits for kind, splits in splits_by_kind.items() if splits.by_prompt}
    for kind, splits in split_by_prompt.items():
        held_out = splits.prompts[splits.held_out]
        for other_kind, other in split_by_prompt.items():
            count = len(np.intersect1d(held_out, other.prompts[other.train]))
            if count:
                notices.warn(
                    f"{count:,} held-out prompt(s) of the {kind} data are trained on in the {other_kind} data."
                )
