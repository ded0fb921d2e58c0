"""The Python API behind `rlhf samples`. Imports are inside the functions, so that `import rlhf_flows` is quick."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from .api_types import AnyPath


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


def _find_root(workspace: AnyPath) -> Path:
    from rlhf_core.workspace.scaffold import find_workspace

    return find_workspace(Path(workspace).resolve())


def read_samples(
    workspace: AnyPath = ".",
    stage: str = "ppo",
    *,
    step: int | None = None,
    validation: bool = False,
    model: Literal["policy", "baseline", "champion"] = "policy",
    task: str | None = None,
    prompt: str | None = None,
) -> list[dict[str, Any]]:
    """Return the stored answers of an RL step, by default the last, or of an evaluation. The best comes first."""
    from .samples import read_answers

    return read_answers(_find_root(workspace), stage, step, validation, model, task, prompt).answers


def follow_prompt(
    workspace: AnyPath = ".", *, prompt: str, task: str | None = None, validation: bool = False
) -> PromptHistory:
    """Return what one prompt's answers got in each step of the RL run that drew it.

    `prompt` is its id, or a piece of its text that no other prompt has. With `validation`, the steps are validations.
    """
    from .prompt_history import RunOutcomes, history_of

    return history_of(RunOutcomes(_find_root(workspace), task, validation), prompt)


def never_solved(
    workspace: AnyPath = ".", *, task: str | None = None, validation: bool = False, pass_score: float | None = None
) -> NeverSolved:
    """List the prompts for which no answer of the RL run has reached `pass_score`, by default `evaluate.pass_score`.

    Every scored answer counts, also those that were not stored. With `validation`, the prompts are validation's.
    """
    from .prompt_history import RunOutcomes, unsolved_prompts

    return unsolved_prompts(RunOutcomes(_find_root(workspace), task, validation), pass_score)
