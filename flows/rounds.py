"""The flow `dpo-round`: sample from the champion, train, evaluate, judge, commit, push and tag."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Annotated, Any

import httpx
from prefect import flow, get_client, task
from prefect.cache_policies import NO_CACHE
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import PrefectException
from prefect.states import Completed
from pydantic import Field

from rlhf_core.config.files import load_settings
from rlhf_core.config.params import Params
from rlhf_core.errors import InputError, RlhfError, RunError
from rlhf_core.rounds.gate import Check
from rlhf_core.rounds.history import SFT, Outcome, last_run, name_of, note_end_of_run, standing, tag_of
from rlhf_core.rounds.human_review import Waiting, awaited_verdict
from rlhf_core.rounds.prompts import require_held_out
from rlhf_core.runtime import fork_server
from rlhf_core.stages.table import SAMPLE_PAIRS
from rlhf_core.storage.journal import Journal
from rlhf_core.workspace.dvc import versioning
from rlhf_core.workspace.dvc.repository import stages_up_to
from rlhf_core.workspace.dvc.repro import CommandFailed
from rlhf_core.workspace.inputs.judgement_snapshots import take_in
from rlhf_core.workspace.labelling.pair_sampling import renew_batch
from rlhf_core.workspace.rounds import promotion, steps
from rlhf_core.workspace.rounds.user_checks import failed_check, finished_check, own_checks

from .artifacts import Artifacts
from .display import Lines
from .messages import current_run, log_line, publish_tables, reporting_failures, say, show_in_name, warn
from .pipeline import StageTasks, apply_settings, open_workspace, stage_task, upgrade_workspace
from .results import print_rounds
from .run_lock import SKIPPED, Skipped, own_turn
from .setting_overrides import changed_settings

#: The pauses before an upload is tried again.
UPLOAD_PAUSES = [2.0, 10.0, 30.0, 120.0]
#: Times that a round goes through its stages again because its inputs were edited meanwhile.
MAX_EDITS = 3
#: How many of a run's rounds its name has room for.
NAMED_ROUNDS = 3


class Stop(Exception):
    """Ends a series of rounds, when no further one makes sense until the user acts."""


class NeedsNewLine(Stop):
    """The SFT model has changed, so rounds can go on only with `--new-line`."""


def _name_run(done: list[Outcome], now: str | None = None) -> None:
    """Show the verdicts of the run's latest rounds, and what it is at `now`, in Prefect's list of runs."""
    parts = [f"{tag_of(outcome.number)} {'promoted' if outcome.promoted else 'rejected'}" for outcome in done]
    if now:
        parts.append(now)
    if len(parts) > NAMED_ROUNDS:
        parts = ["…", *parts[-NAMED_ROUNDS:]]
    show_in_name(", ".join(parts))


def _step(name: str, function: Callable[..., Any], *arguments: Any, pauses: list[float] | None = None) -> Any:
    def run() -> Any:
        try:
            return function(*arguments)
        except RunError as error:
            if pauses:
                warn(str(error))
            raise

    options: dict[str, Any] = {"retries": len(pauses), "retry_delay_seconds": pauses} if pauses else {}
    return task(name=name, task_run_name=name, cache_policy=NO_CACHE, persist_result=False, **options)(run)()


def _run_checks(root: Path, names: list[str], done: list[str]) -> list[Check]:
    """Run the user's own stages, and what they need. One that reads from a failed one is left out."""
    checks, failed = [], set[str]()
    for name, needs in stages_up_to(root, names).items() if names else ():
        if failed.intersection(needs):
            failed.add(name)
        elif name not in done:
            try:
                stage_task.with_options(name=name, task_run_name=name)(root, name, [name])
                checks += [finished_check(root, name)] if name in names else []
            except CommandFailed as error:
                if name not in names:
                    raise
                checks.append(failed_check(error))
                failed.add(name)
    return checks


def _judge(root: Path, params: Params, findings: list[Check]) -> Outcome | Waiting:
    """Run the gate. Having to wait is returned, since it is no failure of the task."""
    try:
        return promotion.judge_round(root, params, findings)
    except Waiting as waiting:
        return waiting


def _train_and_judge(root: Path, new_line: bool) -> Outcome | None:
    """Run a round's stages and its gate, and return the outcome.

    Returns None if inputs were edited meanwhile, since the commit would then not hold what the stages read.
    """
    settings = apply_settings(root)
    params = settings.params
    for warning in _step("check", steps.check_round, root, settings):
        warn(warning)
    if not new_line and (reason := steps.too_many_rejections(root, params)):
        raise Stop(reason)
    checks, raw_data = own_checks(root, params), versioning.raw_data_stamps(root)
    _step("add raw data", versioning.add_raw_data, root)
    stages = StageTasks(root, [f"evaluate_{params.rounds.candidate}"])
    stages.run("prepare")
    if versioning.raw_data_stamps(root) != raw_data:
        return None
    require_held_out(root)
    stages.run("sft")
    now = standing(root)
    if new_line and now.first < now.next_number:
        _step("start a new line", steps.choose_champion, root, SFT, True)
    if reason := steps.sft_has_changed(root):
        raise NeedsNewLine(reason)
    if reason := steps.too_few_prompts(root, params):
        raise Stop(reason)
    number = _step("begin", steps.begin_round, root, params)
    say(f"{tag_of(number)} starts from {name_of(standing(root).champion)}.")
    if "ppo" in stages.order:
        steps.require_start(root, params)
    stages.run()
    findings = _run_checks(root, checks, done=list(stages.order))
    # A retraction counts at once, so the candidate is trained again without those judgements.
    if load_settings(root).params != params or take_in(root, params, new=False):
        return None
    outcome = _step("gate", _judge, root, params, findings)
    if isinstance(outcome, Waiting):
        raise outcome
    # The verdict may rest on judgements that came while the round ran. Other new data belongs to the next round.
    if params.rounds.gate.people and versioning.raw_data_stamps(root) == raw_data:
        versioning.add_raw_data(root)
    return outcome


def _round(root: Path, new_line: bool, done: list[Outcome]) -> Outcome:
    """Run one round, or finish one that was cut short. `done` holds the earlier rounds of this run."""
    outcome = steps.unfinished_round(root)
    _name_run(done, tag_of(outcome.number if outcome else standing(root).next_number))
    if outcome:
        say(f"{tag_of(outcome.number)} was cut short after its commit, and is finished now.")
    else:
        outcome = next(filter(None, (_train_and_judge(root, new_line) for _ in range(MAX_EDITS))), None)
        if outcome is None:
            raise RunError("The settings or the raw data keep changing while the round runs. Run it again.")
        _step("commit", steps.commit_round, root, outcome)
    if versioning.has_remote(root):
        try:
            _step("push", steps.push_round, root, outcome, pauses=UPLOAD_PAUSES)
        except RunError as error:
            raise RunError(f"{error} The round is committed; the next `rlhf round` only uploads and tags it.") from None
    _step("tag", steps.tag_round, root, outcome)
    verdict = f"{tag_of(outcome.number)} is {outcome.verdict}"
    say(verdict)
    if count := sum(outcome.judgements.values()):
        say(f"{count:,} judgements are behind it, counting those that were held out to test its reward model.")
    for check in outcome.checks:
        if check.name == "people" and outcome.promoted:  # a rejection has already named it
            say(check.line)
    _name_run([*done, outcome])
    for warning in outcome.warnings:
        warn(warning)
    with Artifacts("round") as artifacts:
        lines = [*(check.line for check in outcome.checks), *(f"warning: {text}" for text in outcome.warnings)]
        artifacts.text("verdict", "\n".join([verdict, "", *lines]))
    if remote := load_settings(root).cluster.git_remote:
        _step("git push", steps.push_commits, root, remote, pauses=UPLOAD_PAUSES)
    return outcome


def _renew_pairs(root: Path) -> None:
    began = time.time()
    try:
        renew_batch(root, load_settings(root).params)
    except RlhfError as error:
        warn(f"The labelling page keeps its old pairs. {error}")
    # The job has shown its own progress on the terminal.
    log = Lines(SAMPLE_PAIRS.name, log_line)
    for event in Journal(root, SAMPLE_PAIRS.name).read():
        if event["time"] >= began:
            log(event)


def _pause_schedules(run: FlowRun) -> None:
    if run.deployment_id is None:
        return
    try:
        with get_client(sync_client=True) as client:
            for schedule in client.read_deployment_schedules(run.deployment_id):
                client.update_deployment_schedule(run.deployment_id, schedule.id, active=False)
                say("The schedule is paused. Turn it on in the UI, or give it to `rlhf serve` again.")
    except (httpx.HTTPError, PrefectException):
        warn("The schedule could not be paused. Its next run tries again.")


def came_due_during_a_round(root: Path, run: FlowRun) -> bool:
    return run.expected_start_time is not None and run.expected_start_time.timestamp() < last_run(root).ended


@flow(name="dpo-round", persist_result=False)
@reporting_failures
def dpo_round(
    workspace: str,
    rounds: Annotated[int, Field(ge=1)] = 1,
    settings: dict[str, Any] | None = None,
    new_line: bool = False,
) -> Any:
    """Run rounds of iterative DPO. Each is committed and tagged, whether or not it is promoted.

    Args:
        workspace: The workspace's folder.
        rounds: How many to run.
        settings: Values by dotted key, such as `dpo.beta`. They are written to the settings files first.
        new_line: Start again from the SFT model, as is needed after it has changed.
    """
    root = open_workspace(workspace, settings)
    run = current_run()
    done: list[Outcome] = []
    stop, waiting = None, None
    with ExitStack() as stack:
        try:
            stack.enter_context(own_turn(root))
            if run.auto_scheduled and came_due_during_a_round(root, run):
                raise Skipped
        except Skipped:
            return Completed(name="Skipped", message=SKIPPED)
        stack.callback(lambda: note_end_of_run(root, stop and str(stop)))
        stack.enter_context(fork_server.shared())
        upgrade_workspace(root)
        stack.enter_context(changed_settings(root, settings or {}))
        apply_settings(root)
        try:
            if new_line and steps.unfinished_round(root):
                _round(root, new_line=False, done=[])
            for index in range(rounds):
                done.append(_round(root, new_line and index == 0, done))
                _renew_pairs(root)
            if reason := steps.too_many_rejections(root, load_settings(root).params):
                raise Stop(reason)
        except Stop as error:
            stop = error
            _name_run(done, "rounds stopped")
        except Waiting:
            waiting = awaited_verdict(root)
            _name_run(done, f"{tag_of(standing(root).next_number)} waiting for people")
        publish_tables("round", lambda console: print_rounds(console, root))
    result = {"rounds": [outcome.model_dump(mode="json") for outcome in done], "stopped": None}
    if waiting:
        say(f"{waiting} The next run of a round gives the verdict.")
        return Completed(name="Waiting", message=waiting, data={**result, "waiting": waiting})
    if stop is None:
        return Completed(message=f"{tag_of(done[-1].number)} is {done[-1].verdict}", data=result)
    with Artifacts("round") as artifacts:
        artifacts.text("stopped", str(stop))
    _pause_schedules(run)
    if isinstance(stop, NeedsNewLine):
        raise InputError(str(stop))
    say(f"Rounds have stopped. {stop}")
    return Completed(name="Stopped", message=str(stop), data={**result, "stopped": str(stop)})
