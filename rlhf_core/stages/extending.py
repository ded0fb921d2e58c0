"""Going on from an RL run that differs from this one only in its number of steps."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..algorithms.schedule import rate_factor
from ..config.files import PARAMS_FILE
from ..config.ppo import Ppo
from ..storage.checkpoints import digest_of, read_manifest, steps_in
from ..storage.chunks import DamagedError
from ..storage.store import Store
from .context import Context
from .inputs import essential_inputs

#: The `ppo` settings that may differ between a run and the one that it goes on from.
FREE_SETTINGS = ("steps", "extend")


def family_of(context: Context) -> str:
    """Digest the stage's inputs without the free settings."""
    inputs = copy.deepcopy(essential_inputs(context.stage, context.inputs, context.root))
    for name in FREE_SETTINGS:
        inputs.get(PARAMS_FILE, {}).get("ppo", {}).pop(name, None)
    return digest_of(inputs)


def learning_rate(ppo: Ppo, step: int) -> float:
    return ppo.learning_rate * rate_factor(ppo, step, ppo.steps)


def has_these_rates(ppo: Ppo, history: Sequence[Mapping[str, float]]) -> bool:
    """Whether these steps were taken at the rates that one run of `ppo.steps` has."""
    rates = (learning_rate(ppo, step) for step in range(len(history)))
    return all(row.get("learning_rate", rate) == rate for row, rate in zip(history, rates, strict=True))


def _relatives(context: Context) -> Iterator[tuple[Store, dict[str, Any]]]:
    """Yield the family's checkpoints that do not lie beyond this run's end, with their manifests."""
    own, family = context.checkpoints.place, family_of(context)
    for place in own.parent.children():
        for step in steps_in(place) if place != own else ():
            with suppress(FileNotFoundError, DamagedError):
                manifest = read_manifest(step)
                if manifest["state"].get("family") == family and manifest["step"] <= context.params.ppo.steps:
                    yield step, manifest


def starting_points(context: Context) -> list[Store]:
    """Find the checkpoints of other runs that this one may go on from, and warn of one that it passes over."""
    ppo, usable, passed_over = context.params.ppo, [], 0
    accepts_other_rates = ppo.extend == "continue" or (ppo.extend == "auto" and ppo.schedule == "constant")
    for step, manifest in _relatives(context):
        if accepts_other_rates or has_these_rates(ppo, manifest["state"]["history"]):
            usable.append(step)
        else:
            passed_over = max(passed_over, manifest["step"])
    if passed_over and ppo.extend == "auto":
        context.report.warn(
            f"An earlier run reached step {passed_over}, but its {ppo.schedule} schedule was laid out for another "
            f"number of steps, so going on from there would differ from one run of {ppo.steps}. This run starts over. "
            "To go on instead, stop it and set ppo.extend=continue. ppo.extend=restart turns this warning off."
        )
    return usable
