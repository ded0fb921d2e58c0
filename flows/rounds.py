"""The flow `dpo-round`. A round trains a candidate, puts it to the promotion gate, and is committed and tagged."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any

import httpx
from prefect import flow, get_client
from prefect.client.schemas.objects import FlowRun
from prefect.exceptions import PrefectException
from prefect.states import Completed
from pydantic import Field

from rlhf_core.config.files import Settings, load_settings
from rlhf_core.errors import InputError, RlhfError, RunError
from rlhf_core.rounds.history import Outcome, last_run, name_of, note_end_of_run, read_standing, tag_of
from rlhf_core.rounds.human_review import WaitingForReview, awaited_verdict
from rlhf_core.rounds.prompts import require_held_out
from rlhf_core.runtime import fork_server
from rlhf_core.stages.table import SAMPLE_PAIRS
from rlhf_core.storage.journal import Journal
from rlhf_core.workspace.dvc import versioning
from rlhf_core.workspace.inputs.judgement_snapshots import update_snapshots
from rlhf_core.workspace.labelling.pair_sampling import renew_batch
from rlhf_core.workspace.rounds import steps
from rlhf_core.workspace.rounds.given_candidate import forget_candidate, pending_candidate
from rlhf_core.workspace.rounds.recorded_prompts import choose_recorded_prompts
from rlhf_core.workspace.rounds.user_checks import user_check_stages

from .artifacts import Artifacts
from .display import LogLines
from .given_round import judge_given_model
from .messages import current_run, log_line, publish_tables, reporting_failures, say, show_in_name, warn
from .pipeline import StageTasks, apply_settings, open_workspace, upgrade_workspace
from .results import print_rounds
from .round_tasks import NeedsNewLine, StopRounds, run_gate, run_task, run_user_checks, settle_line
from .run_lock import SKIPPED, Skipped, hold_workspace
from .setting_overrides import changed_settings

#: The seconds to wait before each retry of an upload.
UPLOAD_PAUSES = [2.0, 10.0, 30.0, 120.0]
#: How many times a round goes through its stages, if its inputs keep being edited meanwhile.
MAX_ATTEMPTS = 3
#: How many rounds are listed in a run's name.
NAMED_ROUNDS = 3


@dataclass
class _Series:
    """The rounds that one run has finished, and why it ended early if it did."""

    outcomes: list[Outcome] = field(default_factory=list)
    stop: StopRounds | None = None
    #: What the promotion gate is waiting for.
    waiting: str | None = None


@flow(name="dpo-round", persist_result=False)
@reporting_failures
def dpo_round(
    workspace: str,
    rounds: Annotated[int, Field(ge=1)] = 1,
    settings: dict[str, Any] | None = None,
    new_line: bool = False,
    candidate: str | None = None,
) -> Any:
    """Run rounds of iterative DPO. Each is committed and tagged, whether or not it is promoted.

    Args:
        workspace: The workspace's folder.
        rounds: How many to run.
        settings: Values by dotted key, such as `dpo.beta`. They are written to the settings files first.
        new_line: Start again from the SFT model, as is needed after it has changed.
        candidate: A model that the first round puts to the gate as it is, in place of training one.
    """
    root = open_workspace(workspace, settings)
    run = current_run()
    series = _Series()

    with ExitStack() as stack:
        try:
            stack.enter_context(hold_workspace(root))
        except Skipped:
            return Completed(name="Skipped", message=SKIPPED)
        if run.auto_scheduled and _came_due_during_a_round(root, run):
            return Completed(name="Skipped", message=SKIPPED)

        stack.callback(_note_end, root, series)
        stack.enter_context(fork_server.shared())
        upgrade_workspace(root)
        stack.enter_context(changed_settings(root, settings or {}))
        if candidate is None and pending_candidate(root) is None:  # a given model's round takes in no judgements
            apply_settings(root)

        _run_series(root, series, rounds, new_line, candidate)
        publish_tables("round", lambda console: print_rounds(console, root))

    return _final_state(run, series)


def _came_due_during_a_round(root: Path, run: FlowRun) -> bool:
    if run.expected_start_time is None:
        return False
    return run.expected_start_time.timestamp() < last_run(root).ended


def _note_end(root: Path, series: _Series) -> None:
    reason = str(series.stop) if series.stop else None
    note_end_of_run(root, reason)


def _run_series(root: Path, series: _Series, count: int, new_line: bool, candidate: str | None) -> None:
    """Run up to `count` rounds, and record in `series` how they went."""
    try:
        unfinished = steps.unfinished_round(root)
        if unfinished:
            is_other_model = candidate is not None and unfinished.given != candidate
            if new_line or is_other_model:  # it is not the round that was asked for, so it is finished first
                _run_round(root, new_line=False, candidate=None, earlier=[])

        for _ in range(count):
            series.outcomes.append(_run_round(root, new_line, candidate, series.outcomes))
            _renew_pairs(root)
            new_line = False
            candidate = None

        reason = steps.too_many_rejections(root, load_settings(root).params)
        if reason and not series.outcomes[-1].given:
            raise StopRounds(reason)
    except StopRounds as stop:
        series.stop = stop
        _name_run(series.outcomes, "rounds stopped")
    except WaitingForReview:
        series.waiting = awaited_verdict(root)
        _name_run(series.outcomes, f"{tag_of(read_standing(root).next_number)} waiting for people")


def _run_round(root: Path, new_line: bool, candidate: str | None, earlier: list[Outcome]) -> Outcome:
    """Run one round, or finish one that was cut short. `earlier` holds this run's earlier rounds."""
    outcome = steps.unfinished_round(root)
    if outcome:
        _name_run(earlier, tag_of(outcome.number))
        say(f"{tag_of(outcome.number)} was cut short after its commit, and is finished now.")
    else:
        _name_run(earlier, tag_of(read_standing(root).next_number))
        outcome = _judge_until_inputs_hold(root, new_line, candidate)
        run_task("commit", steps.commit_round, root, outcome)

    if versioning.has_remote(root):
        try:
            _run_upload("push", steps.push_round, root, outcome)
        except RunError as error:
            raise RunError(f"{error} The round is committed; the next `rlhf round` only uploads and tags it.") from None
    run_task("tag", steps.tag_round, root, outcome)
    _announce(outcome, earlier)

    git_remote = load_settings(root).cluster.git_remote
    if git_remote:
        _run_upload("git push", steps.push_commits, root, git_remote)
    return outcome


def _judge_until_inputs_hold(root: Path, new_line: bool, candidate: str | None) -> Outcome:
    """Judge the given candidate, or train and judge one. Start over if the inputs were edited meanwhile."""
    if new_line:  # a model that was given earlier belongs to the old line
        forget_candidate(root)
    for _ in range(MAX_ATTEMPTS):
        if candidate is not None or pending_candidate(root):
            outcome = judge_given_model(root, candidate, new_line)
        else:
            outcome = _train_and_judge(root, new_line)
        if outcome:
            return outcome
    raise RunError("The settings or the raw data keep changing while the round runs. Run it again.")


def _train_and_judge(root: Path, new_line: bool) -> Outcome | None:
    """Run a round's stages and its promotion gate, and return the outcome.

    Returns None if inputs were edited meanwhile, since the commit would then not hold what the stages read.
    """
    settings = apply_settings(root)
    params = settings.params
    for warning in run_task("check", steps.check_round, root, settings):
        warn(warning)
    if not new_line:
        reason = steps.too_many_rejections(root, params)
        if reason:
            raise StopRounds(reason)
    check_stages = user_check_stages(root, params)

    # Version the raw data, and prepare it.
    raw_data_stamps = versioning.raw_data_stamps(root)
    run_task("add raw data", versioning.add_raw_data, root)
    stages = StageTasks(root, [f"evaluate_{params.rounds.candidate}"])
    stages.run("prepare")
    if versioning.raw_data_stamps(root) != raw_data_stamps:
        return None
    require_held_out(root)

    # Train and evaluate the candidate.
    stages.run("sft")
    _begin_round(root, settings, new_line)
    if "ppo" in stages.order:
        steps.require_start(root, params)
    stages.run()
    user_checks = run_user_checks(root, check_stages, left_out=stages.order)

    # A retraction counts at once, so the candidate is trained again without those judgements.
    if load_settings(root).params != params or update_snapshots(root, params, new=False):
        return None

    outcome = run_gate(root, params, user_checks)

    # The verdict may rest on judgements that came while the round ran. Other new data belongs to the next round.
    if params.rounds.gate.people and versioning.raw_data_stamps(root) == raw_data_stamps:
        versioning.add_raw_data(root)
    return outcome


def _begin_round(root: Path, settings: Settings, new_line: bool) -> None:
    """Point the stages at the next round. Raises `StopRounds` if the SFT model or the prompts do not allow one."""
    params = settings.params
    settle_line(root, new_line)
    recorded = choose_recorded_prompts(root, settings, say, warn)
    reason = steps.too_few_prompts(root, params, recorded)
    if reason:
        raise StopRounds(reason)

    number = run_task("begin", steps.begin_round, root, params, recorded)
    say(f"{tag_of(number)} starts from {name_of(read_standing(root).champion)}.")


def _announce(outcome: Outcome, earlier: list[Outcome]) -> None:
    """Report a round's verdict: on the terminal, in the run's name and as an artifact."""
    verdict = f"{tag_of(outcome.number)} is {outcome.verdict}"
    say(verdict)

    judgements = sum(outcome.judgements.values())
    if judgements:
        say(f"{judgements:,} judgements are behind it, counting those that were held out to test its reward model.")
    for check in outcome.checks:
        if check.name == "people" and outcome.promoted:  # the verdict of a rejection has already named it
            say(check.line)

    _name_run([*earlier, outcome])
    for warning in outcome.warnings:
        warn(warning)

    lines = [verdict, ""]
    lines += [check.line for check in outcome.checks]
    lines += [f"warning: {warning}" for warning in outcome.warnings]
    with Artifacts("round") as artifacts:
        artifacts.text("verdict", "\n".join(lines))


def _renew_pairs(root: Path) -> None:
    """Sample new pairs for the labelling page, if they are due. A failure is only a warning."""
    began = time.time()
    try:
        renew_batch(root, load_settings(root).params)
    except RlhfError as error:
        warn(f"The labelling page keeps its old pairs. {error}")

    # The job has shown its own progress on the terminal, so only the run's log still lacks it.
    log = LogLines(SAMPLE_PAIRS.name, log_line)
    for event in Journal(root, SAMPLE_PAIRS.name).read():
        if event["time"] >= began:
            log(event)


def _final_state(run: FlowRun, series: _Series) -> Any:
    """Return the state that the flow run ends in. If the rounds have stopped, pause their schedule too."""
    result = {"rounds": [outcome.model_dump(mode="json") for outcome in series.outcomes], "stopped": None}
    if series.waiting:
        say(f"{series.waiting} The next run of a round gives the verdict.")
        return Completed(name="Waiting", message=series.waiting, data={**result, "waiting": series.waiting})
    if series.stop is None:
        last = series.outcomes[-1]
        return Completed(message=f"{tag_of(last.number)} is {last.verdict}", data=result)

    reason = str(series.stop)
    with Artifacts("round") as artifacts:
        artifacts.text("stopped", reason)
    _pause_schedules(run)
    if isinstance(series.stop, NeedsNewLine):
        raise InputError(reason)
    say(f"Rounds have stopped. {reason}")
    return Completed(name="Stopped", message=reason, data={**result, "stopped": reason})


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


def _name_run(outcomes: list[Outcome], activity: str | None = None) -> None:
    """Show the verdicts of the run's latest rounds, and what it is doing now, in Prefect's list of runs."""
    parts = []
    for outcome in outcomes:
        verdict = "promoted" if outcome.promoted else "rejected"
        parts.append(f"{tag_of(outcome.number)} {verdict}")
    if activity:
        parts.append(activity)

    if len(parts) > NAMED_ROUNDS:
        parts = ["…", *parts[-NAMED_ROUNDS:]]
    show_in_name(", ".join(parts))


def _run_upload(name: str, function: Callable[..., Any], *arguments: Any) -> None:
    """Call a function as a Prefect task that is retried, with a warning for each failure."""

    def upload() -> None:
        try:
            function(*arguments)
        except RunError as error:
            warn(str(error))
            raise

    run_task(name, upload, retries=len(UPLOAD_PAUSES), retry_delay_seconds=UPLOAD_PAUSES)
