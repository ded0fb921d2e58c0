"""A stage's metrics, sent on to TensorBoard and to Weights & Biases. Neither can fail the stage once it trains."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress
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

#: Takes values by name, and their step.
Write = Callable[[Mapping[str, float], int], None]


def _numbers(values: Mapping[str, Any], prefix: str) -> dict[str, float]:
    numbers: dict[str, float] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            numbers |= _numbers(value, f"{prefix}{name}/")
        elif isinstance(value, int | float) and name != "step":
            numbers[prefix + name] = float(value)
    return numbers


@contextmanager
def _tensorboard(folder: Path) -> Iterator[Write]:
    from tensorboard.summary import Writer

    def write(values: Mapping[str, float], step: int) -> None:
        for name, value in values.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    with closing(Writer(str(folder))) as writer:
        yield write


@contextmanager
def _wandb(root: Path, settings: Settings, stage: str, name: str) -> Iterator[Write]:
    import wandb

    config = json.loads(settings.params.model_dump_json())
    project = settings.cluster.tracking.wandb_project
    # What the stage prints can quote users' data, so only numbers and settings are sent.
    quiet = wandb.Settings(console="off", disable_git=True, x_disable_meta=True, finish_timeout=FINISH_SECONDS)
    run = wandb.init(project=project, name=name, job_type=stage, config=config, dir=root / FOLDER, settings=quiet)
    try:
        with run:  # after an error, it marks the run as failed
            run.define_metric("*", step_metric="step")
            yield lambda values, step: run.log({**values, "step": step})
    finally:
        wandb.teardown()


@contextmanager
def tracking(root: Path, stage: str, settings: Settings, report: Reporter) -> Iterator[None]:
    """Send metrics to the trackers during the block: steps under `STAGE/`, and results under `STAGE/result/`."""
    if stage not in STAGES:
        yield
        return
    wanted = settings.cluster.tracking
    tag = tag_of(load_round(root).number)
    started = time.strftime("%Y%m%d-%H%M%S")
    name = f"{stage}/{tag}/{started}" if STAGES[stage].in_round else f"{stage}/{started}"
    trackers: dict[str, Callable[[], AbstractContextManager[Write]]] = {}
    if wanted.tensorboard:
        trackers["TensorBoard"] = lambda: _tensorboard(root / FOLDER / "tensorboard" / name)
    if wanted.wandb_project:
        if not find_spec("wandb"):
            raise InputError("tracking.wandb_project needs Weights & Biases. Install this package's `wandb` extra.")
        trackers["Weights & Biases"] = lambda: _wandb(root, settings, stage, name)
    writers: dict[str, Write] = {}
    opened, step = ExitStack(), 0

    def send(values: Mapping[str, float]) -> None:
        for title in list(trackers):
            try:
                if title not in writers:
                    writers[title] = opened.enter_context(trackers[title]())
                writers[title](values, step)
            except Exception as error:  # each has its own errors, for its network above all
                del trackers[title]
                report.warn(f"Metrics no longer go to {title} ({first_line(error)}).")

    def listen(event: Event) -> None:
        nonlocal step
        if event["kind"] == "step":
            step = event["values"]["step"]
            send(_numbers(event["values"], f"{stage}/"))

    if stage != "prepare":
        send({})  # W&B starts a process now. One that started after Ray would be ended with it.
    report.listeners.append(listen)
    try:
        yield
        if stage != "prepare":
            send(_numbers(read_metrics(root, [stage])[stage], f"{stage}/result/"))
    finally:
        report.listeners.remove(listen)
        # The trackers are told of the stage's error, and an error of theirs must not take its place.
        error = sys.exception()
        with suppress(Exception):
            opened.__exit__(type(error) if error else None, error, None)
