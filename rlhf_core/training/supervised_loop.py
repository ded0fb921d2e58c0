"""The loop over a fixed dataset that SFT, reward training and DPO share."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..algorithms.schedule import rate_factor
from ..config.params import TrainingSettings
from ..datasets.prepared import Record, Rows
from ..diagnostics import throughput
from ..diagnostics.training import require_finite, why_nothing_was_learnt
from ..stage_inputs.context import Context
from ..stage_inputs.required_models import INFERENCE_CHUNK
from ..trajectories import Group
from ..workers.remote import RemoteModel
from ..workers.specs import AnswerOutput, LossTask


@functools.lru_cache(maxsize=4)
def shuffled(count: int, *seed: int) -> np.ndarray:
    return np.random.default_rng(seed).permutation(count)


def endless_slice(count: int, start: int, length: int, *seed: int) -> list[int]:
    """Return `length` row numbers from `start` on, of an endless stream that reshuffles all rows for each pass."""
    return [int(shuffled(count, *seed, at // count)[at % count]) for at in range(start, start + length)]


def batch_rows(count: int, batch_size: int, step: int, seed: int) -> list[int]:
    """The rows of one step. They depend on the step alone, so a resumed run needs no data position."""
    epoch, index = divmod(step, math.ceil(count / batch_size))
    return shuffled(count, seed, epoch)[index * batch_size : (index + 1) * batch_size].tolist()


def fit(
    context: Context,
    learner: RemoteModel,
    settings: TrainingSettings,
    data: Rows,
    task_of: Callable[[list[Record]], LossTask],
) -> list[dict[str, float]]:
    """Train `learner` on `data`, resuming from a checkpoint if there is one. Returns one row of statistics per step."""
    steps = settings.epochs * math.ceil(len(data) / settings.batch_size)
    steps = min(steps, settings.max_steps or steps)
    done, history = context.checkpoints.restore({"policy": learner})
    history = history or []
    context.report.phase("training", steps, "steps", done)
    for step in range(done, steps):
        rows = batch_rows(len(data), settings.batch_size, step, context.params.seed)
        records = data.take(rows)
        rate = settings.learning_rate * rate_factor(settings, step, steps)
        task = task_of(records)
        with context.checkpoints.taking_step():
            statistics = learner.step([task], rate).result()
            require_finite(step + 1, statistics, context.precision)
            history.append({"step": step + 1, "learning_rate": rate, **statistics})
            # Speeds stay out of the history, which a repeated run gives again exactly.
            speed = throughput.learning_speed(learner.take_effort())
            context.report.emit("step", values=history[-1] | speed)
            shown: dict[str, float] = {name: statistics[name] for name in ("loss", "accuracy") if name in statistics}
            context.report.advance(1, shown | throughput.shown(speed))
            context.checkpoints.offer(step + 1, history, {"policy": learner}, is_last=step + 1 == steps)
    if warning := why_nothing_was_learnt(history):
        context.report.warn(warning)
    return history


def summary(history: Sequence[dict[str, float]]) -> dict[str, float]:
    """Sum up a training run: its steps, its skipped steps, and the mean loss over the last tenth of the steps."""
    last = history[-math.ceil(len(history) / 10) :]
    return {
        "steps": len(history),
        "skipped_steps": int(sum(row["skipped"] for row in history)),
        "loss": float(np.mean([row["loss"] for row in last])),
    }


def in_chunks(context: Context, phase: str, unit: str, count: int, size: int) -> Iterator[range]:
    """Ranges that cover `count` items, with the progress bar moved on after each."""
    context.report.phase(phase, count, unit)
    for start in range(0, count, size):
        yield (chunk := range(start, min(count, start + size)))
        context.report.advance(len(chunk))


def infer_all(context: Context, model: RemoteModel, groups: Sequence[Group], phase: str) -> list[list[AnswerOutput]]:
    chunks = in_chunks(context, phase, "rows", len(groups), INFERENCE_CHUNK * len(model.ranks))
    return [outputs for chunk in chunks for outputs in model.infer([groups[i] for i in chunk]).result()]
