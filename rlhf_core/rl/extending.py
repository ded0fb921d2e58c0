"""Extends an RL run: finds checkpoints of runs that differ from this one only in their number of steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ..config.ppo import PpoSettings
from ..stage_inputs.context import Context
from ..storage.checkpoints import checkpoints_in, read_manifest
from ..storage.chunks import DamagedError
from ..storage.runs import Run, family_of
from ..storage.store import Store
from .updates import learning_rate


@dataclass(frozen=True)
class _RelatedCheckpoint:
    run: Run
    place: Store
    manifest: dict[str, Any]


def has_these_rates(ppo: PpoSettings, history: Sequence[Mapping[str, float]]) -> bool:
    """Return whether these steps had the learning rates that one run of `ppo.steps` steps has."""
    for step, row in enumerate(history):
        if "learning_rate" in row and row["learning_rate"] != learning_rate(ppo, step):
            return False
    return True


def _related_checkpoints(context: Context) -> list[_RelatedCheckpoint]:
    """List the whole checkpoints of runs of another length, up to this run's last step."""
    family = family_of(context.inputs)
    related = []
    for run in context.store.runs(context.stage):
        if not run.inputs or run.inputs == context.inputs or family_of(run.inputs) != family:
            continue
        for place in checkpoints_in(run.place):
            try:
                manifest = read_manifest(place)
            except (FileNotFoundError, DamagedError):
                continue
            if manifest["step"] <= context.params.ppo.steps:
                related.append(_RelatedCheckpoint(run, place, manifest))
    return related


def starting_points(context: Context) -> list[Store]:
    """Return the checkpoints of other runs that this one may resume, and warn if it passes one over."""
    related = _related_checkpoints(context)
    if context.is_repeat:
        # This run makes those steps anew. A longer run could otherwise resume the old ones.
        for checkpoint in related:
            if checkpoint.run.is_own:
                checkpoint.place.remove()
        return []

    ppo = context.params.ppo
    accepts_other_rates = ppo.extend == "continue" or (ppo.extend == "auto" and ppo.schedule == "constant")
    usable = []
    latest_unusable_step = 0
    for checkpoint in related:
        if accepts_other_rates or has_these_rates(ppo, checkpoint.manifest["state"]["history"]):
            usable.append(checkpoint.place)
        else:
            latest_unusable_step = max(latest_unusable_step, checkpoint.manifest["step"])

    if latest_unusable_step and ppo.extend == "auto":
        context.report.warn(
            f"An earlier run reached step {latest_unusable_step}, but its {ppo.schedule} schedule was laid out for "
            f"another number of steps, so going on from there would differ from one run of {ppo.steps}. This run "
            "starts over. To go on instead, stop it and set ppo.extend=continue. ppo.extend=restart turns this "
            "warning off."
        )
    return usable
