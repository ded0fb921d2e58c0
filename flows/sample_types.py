"""What the Python API returns about the prompts of an RL run."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class PromptSummary:
    """One row of the prompts, and how it fared over a whole run."""

    id: str
    #: Empty in a job without `tasks`.
    task: str
    #: What the user asks, and the row's other columns. Both are None if the prepared data has changed since the run.
    prompt: str | None = None
    fields: dict[str, Any] | None = None
    #: The step of each time that it was drawn.
    steps: list[int] = field(default_factory=list)
    #: How many of its answers have a reward, and the best of those.
    scored: int = 0
    best: float | None = None


@dataclass(frozen=True)
class NeverSolved:
    """The prompts for which no answer of a run has reached `pass_score`. Those tried most come first."""

    pass_score: float
    #: How many prompts got a scored answer, solved or not.
    tried: int
    prompts: list[PromptSummary]
    #: A warning that the run is out of date.
    notice: str | None


@dataclass(frozen=True)
class PromptVisit:
    """The answers that one step gave to a prompt."""

    step: int
    #: How many have a reward, with their mean and their best.
    scored: int
    mean: float | None
    best: float | None
    #: Those that were stored, the best first. There may have been no room, and a replaced prompt's are never stored.
    answers: list[dict[str, Any]]


@dataclass(frozen=True)
class PromptHistory:
    """One prompt, and each step that drew it."""

    id: str
    #: None if the prepared data has changed since the run, and none of its answers is stored.
    prompt: str | None
    visits: list[PromptVisit]
    #: A warning that the run is out of date.
    notice: str | None
