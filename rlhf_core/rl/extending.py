"""Going on from an RL run that differs from this one only in its number of steps."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from ..algorithms.schedule import rate_factor
from ..config.ppo import PpoSettings
from ..stage_inputs.context import Context
from ..storage.checkpoints import read_manifest, steps_in
from ..storage.chunks import DamagedError
from ..storage.runs import Run, family_of
from ..storage.store import Store


def learning_rate(ppo: PpoSettings, step: int) -> float:
    return ppo.learning_rate * rate_factor(ppo, step, ppo.steps)


def has_these_rates(ppo: PpoSettings, history: Sequence[Mapping[str, float]]) -> bool:
    """Whether these steps were taken at the rates that one run of `ppo.steps` has."""
    rates = (learning_rate(ppo, step) for step in range(len(history)))
    return all(row.get("learning_rate", rate) == rate for row, rate in zip(history, rates, strict=True))


def _relatives(context: Context) -> Iterator[tuple[Run, Store, dict[str, Any]]]:
    """Yield the checkpoints of runs with other free settings, up to this run's end, each with its run and manifest."""
    for run in context.store.runs(context.stage):
        if not run.inputs or run.inputs == context.inputs or family_of(run.inputs) != family_of(context.inputs):
            continue
        for step in steps_in(run.place):
            with suppress(FileNotFoundError, DamagedError):
                manifest = read_manifest(step)
                if manifest["step"] <= context.params.ppo.steps:
                    yield run, step, manifest


def _discard_relatives(context: Context) -> None:
    """Delete the steps that a repeated run makes anew. A longer run could otherwise go on from the old ones."""
    for run, step, _ in list(_relatives(context)):
        if run.is_own:
            step.remove()


def starting_points(context: Context) -> list[Store]:
    """Find the checkpoints of other runs that this one may go on from, and warn of one that it passes over."""
    if context.is_repeat:
        _discard_relatives(context)
        return []
    ppo, usable, passed_over = context.params.ppo, [], 0
    accepts_other_rates = ppo.extend == "continue" or (ppo.extend == "auto" and ppo.schedule == "constant")
    for _, step, manifest in _relatives(context):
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
