"""Sends a stage's metrics to TensorBoard and to Weights & Biases. Neither can fail the stage once it trains."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from rlhf_core.config.files import Settings
from rlhf_core.config.round import load_round
from rlhf_core.errors import InputError, first_line
from rlhf_core.rounds.history import tag_of
from rlhf_core.runtime.events import Event, Reporter
from rlhf_core.stages.table import STAGES
from rlhf_core.storage.journal import FOLDER

from .results import read_metrics

#: How long a stage's end waits for W&B. What is not uploaded by then stays in `.rlhf/wandb`, for `wandb sync`.
FINISH_SECONDS = 30.0

#: Sends values by name, and their step, to one tracker.
WriteMetrics = Callable[[Mapping[str, float], int], None]
#: Opens one tracker.
OpenTracker = Callable[[], AbstractContextManager[WriteMetrics]]


def _flatten_numbers(values: Mapping[str, Any], prefix: str) -> dict[str, float]:
    """Return the numbers in nested metrics, under names such as `PREFIXbaseline/reward`."""
    numbers: dict[str, float] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            numbers |= _flatten_numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and name != "step":
            numbers[prefix + name] = float(value)
    return numbers


@contextmanager
def _open_tensorboard(folder: Path) -> Iterator[WriteMetrics]:
    from tensorboard.summary import Writer

    with closing(Writer(str(folder))) as writer:

        def write(values: Mapping[str, float], step: int) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)
            writer.flush()

        yield write


@contextmanager
def _open_wandb(root: Path, settings: Settings, stage: str, run_name: str) -> Iterator[WriteMetrics]:
    import wandb

    # What the stage prints can quote users' data, so only numbers and settings are sent.
    quiet = wandb.Settings(console="off", disable_git=True, x_disable_meta=True, finish_timeout=FINISH_SECONDS)
    run = wandb.init(
        project=settings.cluster.tracking.wandb_project,
        name=run_name,
        job_type=stage,
        config=json.loads(settings.params.model_dump_json()),
        dir=root / FOLDER,
        settings=quiet,
    )
    try:
        with run:  # after an error, this marks the run as failed
            run.define_metric("*", step_metric="step")
            yield lambda values, step: run.log({**values, "step": step})
    finally:
        wandb.teardown()


def _wanted_trackers(root: Path, stage: str, settings: Settings) -> dict[str, OpenTracker]:
    """Return a function that opens each tracker that the settings ask for, by the tracker's name."""
    tag = tag_of(load_round(root).number)
    started = time.strftime("%Y%m%d-%H%M%S")
    run_name = f"{stage}/{tag}/{started}" if STAGES[stage].in_round else f"{stage}/{started}"

    wanted = settings.cluster.tracking
    trackers: dict[str, OpenTracker] = {}
    if wanted.tensorboard:
        trackers["TensorBoard"] = partial(_open_tensorboard, root / FOLDER / "tensorboard" / run_name)
    if wanted.wandb_project:
        if not find_spec("wandb"):
            raise InputError("tracking.wandb_project needs Weights & Biases. Install this package's `wandb` extra.")
        trackers["Weights & Biases"] = partial(_open_wandb, root, settings, stage, run_name)
    return trackers


class _Trackers:
    """A listener that sends each step's metrics to the trackers.

    A tracker is opened when it is first needed. One that fails is dropped, with a warning.
    """

    def __init__(self, stage: str, openers: dict[str, OpenTracker], report: Reporter) -> None:
        self.stage = stage
        self.openers = openers
        self.report = report
        self.step = 0
        self._writers: dict[str, WriteMetrics] = {}
        self._stack = ExitStack()

    def __call__(self, event: Event) -> None:
        if event["kind"] == "step":
            self.step = event["values"]["step"]
            self.send(_flatten_numbers(event["values"], f"{self.stage}/"))

    def send(self, values: Mapping[str, float]) -> None:
        """Send values to every tracker, at the latest step."""
        for name, open_tracker in list(self.openers.items()):
            try:
                if name not in self._writers:
                    self._writers[name] = self._stack.enter_context(open_tracker())
                self._writers[name](values, self.step)
            except Exception as error:  # each library has its own errors, above all for the network
                del self.openers[name]
                self.report.warn(f"Metrics no longer go to {name} ({first_line(error)}).")

    def close(self, stage_error: BaseException | None) -> None:
        """Close the trackers, and tell them of the stage's error. An error of theirs must not take its place."""
        error_type = type(stage_error) if stage_error else None
        with suppress(Exception):
            self._stack.__exit__(error_type, stage_error, None)


@contextmanager
def tracking(root: Path, stage: str, settings: Settings, report: Reporter) -> Iterator[None]:
    """Send metrics to the trackers during the block: steps under `STAGE/`, and results under `STAGE/result/`."""
    if stage not in STAGES:
        yield
        return

    trackers = _Trackers(stage, _wanted_trackers(root, stage, settings), report)
    has_results = stage != "prepare"
    if has_results:
        trackers.send({})  # W&B starts its process now. One that started after Ray would be ended with Ray.

    report.listeners.append(trackers)
    try:
        yield
        if has_results:
            metrics = read_metrics(root, [stage])[stage]
            trackers.send(_flatten_numbers(metrics, f"{stage}/result/"))
    finally:
        report.listeners.remove(trackers)
        trackers.close(sys.exception())
