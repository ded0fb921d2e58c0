"""The steps that all rounds share, whether they train their candidate or are given one."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from prefect import task
from prefect.cache_policies import NO_CACHE

from rlhf_core.config.params import Params
from rlhf_core.rounds.gate import Check
from rlhf_core.rounds.history import SFT, Outcome, read_standing
from rlhf_core.rounds.human_review import WaitingForReview
from rlhf_core.workspace.dvc.repository import stages_up_to
from rlhf_core.workspace.dvc.repro import CommandFailed
from rlhf_core.workspace.rounds import promotion, steps
from rlhf_core.workspace.rounds.given_candidate import GivenCandidate
from rlhf_core.workspace.rounds.user_checks import failed_check, finished_check

from .pipeline import stage_task


class StopRounds(Exception):
    """Ends a series of rounds, because no further round makes sense until the user acts."""


class NeedsNewLine(StopRounds):
    """The SFT model has changed, so rounds can go on only with `--new-line`."""


def run_task(name: str, function: Callable[..., Any], *arguments: Any, **task_options: Any) -> Any:
    """Call a function as a Prefect task, so that the UI shows it as a step of the round."""

    @task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False, **task_options)
    def run() -> Any:
        return function(*arguments)

    return run()


def settle_line(root: Path, new_line: bool) -> None:
    """Start a new line of rounds if that was asked for. Raises `NeedsNewLine` if the SFT model calls for one."""
    current = read_standing(root)
    line_has_rounds = current.first < current.next_number
    if new_line and line_has_rounds:
        run_task("start a new line", steps.choose_champion, root, SFT, True)

    reason = steps.sft_has_changed(root)
    if reason:
        raise NeedsNewLine(reason)


def run_in_workspace(root: Path, stage: str) -> Path:
    """Have DVC run one of the user's stages. Returns the folder that it ran in."""
    stage_task.with_options(name=stage, task_run_name=stage)(root, stage, [stage])
    return root


def run_user_checks(
    root: Path, check_stages: list[str], left_out: Collection[str], run: Callable[[Path, str], Path] = run_in_workspace
) -> list[Check]:
    """Run the user's own check stages and the stages that they need. One that needs a failed check is left out."""
    if not check_stages:
        return []

    checks = []
    failed: set[str] = set()
    for stage, needs in stages_up_to(root, check_stages).items():
        if failed.intersection(needs):
            failed.add(stage)
            continue
        if stage in left_out:
            continue

        try:
            folder = run(root, stage)
        except CommandFailed as error:
            if stage not in check_stages:
                raise
            checks.append(failed_check(error))
            failed.add(stage)
            continue
        if stage in check_stages:
            checks.append(finished_check(root, stage, folder))
    return checks


def run_gate(root: Path, params: Params, user_checks: list[Check], given: GivenCandidate | None = None) -> Outcome:
    """Run the promotion gate as a task. Raises `WaitingForReview` if people have yet to give their verdict."""

    def judge() -> Outcome | WaitingForReview:
        try:
            return promotion.judge_round(root, params, user_checks, given)
        except WaitingForReview as waiting:  # it is returned, since the task has not failed
            return waiting

    outcome = run_task("gate", judge)
    if isinstance(outcome, WaitingForReview):
        raise outcome
    return outcome
