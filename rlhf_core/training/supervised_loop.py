"""The loop over a fixed dataset that SFT, reward training and DPO share."""

import math
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..algorithms.schedule import rate_factor
from ..config.params import TrainingSettings
from ..datasets.prepared import PreparedRow, RowSet
from ..diagnostics import throughput
from ..diagnostics.training import require_finite, why_nothing_was_learnt
from ..stage_inputs.context import Context
from ..stage_inputs.required_models import INFERENCE_CHUNK
from ..trajectories import Group
from ..workers.remote import RemoteModel
from ..workers.specs import AnswerOutput, LossTask
from .data_order import batch_rows


def train(
    context: Context,
    model: RemoteModel,
    settings: TrainingSettings,
    data: RowSet,
    make_task: Callable[[list[PreparedRow]], LossTask],
) -> list[dict[str, float]]:
    """Train a model on `data`, from a checkpoint if there is one. Returns a row of metrics for each step.

    `make_task` turns a batch of rows into the loss that the workers compute.
    """
    steps = settings.epochs * math.ceil(len(data) / settings.batch_size)
    if settings.max_steps:
        steps = min(steps, settings.max_steps)
    learners = {"policy": model}
    steps_done, history = context.checkpoints.restore(learners)
    history = history or []
    context.report.phase("training", steps, "steps", steps_done)

    for step in range(steps_done, steps):
        rows = batch_rows(len(data), settings.batch_size, step, context.params.seed)
        task = make_task(data.take(rows))
        rate = settings.learning_rate * rate_factor(settings, step, steps)

        with context.checkpoints.taking_step():
            metrics = model.step([task], rate).result()
            require_finite(step + 1, metrics, context.precision)
            history.append({"step": step + 1, "learning_rate": rate, **metrics})
            _report_step(context, model, history[-1])
            context.checkpoints.offer(step + 1, history, learners, is_last=step + 1 == steps)

    warning = why_nothing_was_learnt(history)
    if warning:
        context.report.warn(warning)
    return history


def _report_step(context: Context, model: RemoteModel, metrics: dict[str, float]) -> None:
    """Report a step with its speed. Speeds stay out of the history, which must repeat exactly."""
    speed = throughput.learning_speed(model.take_effort())
    context.report.emit("step", values=metrics | speed)
    shown: dict[str, float] = {name: metrics[name] for name in ("loss", "accuracy") if name in metrics}
    context.report.advance(1, shown | throughput.progress_figures(speed))


def summarise(history: Sequence[dict[str, float]]) -> dict[str, float]:
    """Return a run's steps, its skipped steps, and its mean loss over the last tenth of the steps."""
    last_tenth = history[-math.ceil(len(history) / 10) :]
    return {
        "steps": len(history),
        "skipped_steps": int(sum(row["skipped"] for row in history)),
        "loss": float(np.mean([row["loss"] for row in last_tenth])),
    }


def in_chunks(context: Context, phase: str, unit: str, count: int, size: int) -> Iterator[range]:
    """Yield ranges that cover `count` items, and advance the progress bar after each."""
    context.report.phase(phase, count, unit)
    for start in range(0, count, size):
        chunk = range(start, min(count, start + size))
        yield chunk
        context.report.advance(len(chunk))


def infer_all(context: Context, model: RemoteModel, groups: Sequence[Group], phase: str) -> list[list[AnswerOutput]]:
    """Run a model over many groups, with a progress bar."""
    outputs = []
    for chunk in in_chunks(context, phase, "rows", len(groups), INFERENCE_CHUNK * len(model.ranks)):
        outputs += model.infer([groups[index] for index in chunk]).result()
    return outputs
