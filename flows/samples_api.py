"""The Python API behind `rlhf samples`. Imports are inside the functions, so that `import rlhf_flows` is quick."""

from pathlib import Path
from typing import Any, Literal

from .api_types import AnyPath
from .sample_types import NeverSolved, PromptHistory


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
