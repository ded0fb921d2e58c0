"""The data that the Python API takes and returns. This module imports nothing heavy."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NotRequired, TypedDict

AnyPath = str | os.PathLike[str]
#: What `reward.from` takes, or a function of an importable module.
RewardLike = str | Callable[..., Any]


@dataclass(frozen=True)
class Generated:
    """What `generate` has written."""

    output: Path
    rows: int
    #: The rows that have an `error` and no answers. There are none unless `data.bad_rows` is `drop`.
    unanswered: int
    answers: int
    #: The answers that were cut off at their limit.
    truncated: int
    #: The mean of the scores, or None if there are none.
    reward: float | None


class StagePlan(TypedDict):
    """Whether one stage fits, and how its models are laid out."""

    fits: bool
    #: Whether it fits, but with little to spare.
    marginal: bool
    #: The memory or disk that is fullest, and when.
    limit: str | None
    phase: str | None
    peak_host_bytes: int
    peak_device_bytes: int
    checkpoint_bytes: int
    disk_bytes: int
    #: Each role's settings, with `auto` resolved.
    roles: dict[str, dict[str, Any]]
    idle_gpus: int
    notes: list[str]


class JobPlan(StagePlan):
    """What `rlhf plan --json` prints: the plan of the tightest stage, with the highest peaks of all stages."""

    stage: str
    #: The model that takes the most memory where that is tightest.
    role: str | None
    checkpoint_copy_bytes: int
    sync: str | None
    sites: list[dict[str, Any]]
    items: list[dict[str, Any]]
    #: Changes of the settings under which the job would fit.
    remedies: list[dict[str, Any]]
    stages: dict[str, StagePlan]


class RoundsResult(TypedDict):
    """What `run_rounds` has done."""

    #: Each round's outcome.
    rounds: list[dict[str, Any]]
    #: Why the rounds had to stop, if they had to.
    stopped: str | None
    #: What a round waits for, such as people's judgements.
    waiting: NotRequired[str | None]


class ComparedFigure(TypedDict):
    """How a score differs from that of the first model."""

    gain: float | None
    #: The 95% interval of the gain, as `[low, high]`. It is None with fewer than six prompts.
    gain_interval: list[float] | None
    #: `baseline`, `better`, `worse`, `within the noise`, `too few prompts` or `unscored`.
    verdict: str


class ComparedTask(ComparedFigure):
    """A mean reward, and its gain."""

    reward: float | None


class ComparedBenchmark(ComparedFigure):
    """A benchmark's score. A gain above 0 is an improvement, even where a lower score is better."""

    score: float
    metric: str
    higher_is_better: bool
    items: int


class ComparedEntry(ComparedTask):
    """The figures of one model, or of one setting over its seeds."""

    tasks: dict[str, ComparedTask]
    benchmarks: dict[str, ComparedBenchmark]
    #: Of a model: all of its metrics, as an evaluation has them.
    metrics: NotRequired[dict[str, Any]]
    #: Of a setting: its models, one for each seed.
    models: NotRequired[list[str]]


class Compared(TypedDict):
    """What `rlhf compare --json` prints."""

    models: dict[str, ComparedEntry]
    #: The models by setting, if the training of some differed only in the seed. These intervals include that noise.
    settings: list[ComparedEntry]
    #: The number of held-out prompts.
    prompts: int
    #: What gave each `reward`: `reward` or, if there is none, `judge`.
    scored_by: str
    #: Sentences that say whether there is a winner.
    conclusion: list[str]
