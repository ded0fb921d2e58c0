"""The body of every stage command: check, plan, attempt, diagnose, resume, publish."""

import importlib
import math
import shutil
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..config.files import Settings, load_settings
from ..config.round import load_round
from ..diagnostics.diagnosis import Diagnosis, StageFailure
from ..diagnostics.failures import LAST_SAVE, mark_recovered, record_failure
from ..errors import RunError, first_line
from ..models.remote_code import consent_to_code
from ..runtime import heartbeat, signals
from ..runtime.events import Reporter
from ..stage_inputs.context import Context
from ..stage_inputs.model_locations import ModelLocations
from ..stages.table import JOBS
from ..storage.access import probe_store
from ..storage.checkpoints import Checkpoints, has_ended, keep_as_ended, steps_in
from ..storage.journal import FOLDER, Journal
from ..storage.runs import WorkspaceStore, open_store
from ..storage.store import OUTAGE, Store
from . import forced_runs, outputs, preflight
from .attempt import Attempt
from .unused_settings import require_effect

STAGING = f"{FOLDER}/staging"


@dataclass(frozen=True)
class Job:
    root: Path
    stage: str
    outputs: Sequence[str]
    #: Hashes the stage's inputs as they are at the time of the call.
    input_hashes: Callable[[], dict[str, Any]]
    #: The stages that are known to follow. None under plain DVC, which does not say.
    planned: Collection[str] | None
    #: Whether DVC has started the stage, and will record its outputs.
    is_under_dvc: bool = False
    #: Whether DVC was told to run it with `--force`.
    is_forced: bool = False


@contextmanager
def _telling_of_outages(report: Reporter) -> Iterator[None]:
    told = -math.inf

    def listen(activity: str | None) -> None:
        nonlocal told
        if activity == OUTAGE and time.monotonic() - told > 60:
            told = time.monotonic()
            report.warn("The store does not answer. The stage waits for it, for up to store_wait_seconds.")

    heartbeat.listeners.append(listen)
    try:
        yield
    finally:
        heartbeat.listeners.remove(listen)


def _preflight(job: Job, settings: Settings, report: Reporter) -> None:
    report.phase("checking inputs", 1, "steps")
    stage, table = JOBS[job.stage], list(JOBS.values())
    planned = [each for each in table if each.name in (job.planned or ())]
    require_effect(job.root, stage, settings.params, report)
    probe_store(open_store(job.root, settings.cluster))
    ahead = planned or table[table.index(stage) :]
    preflight.check_models(job.root, settings, ahead)
    certain = [] if job.stage == "prepare" else planned or [stage]
    if certain:
        preflight.check_data(job.root, settings.params, stage, certain)
    preflight.check_lengths(job.root, settings.params, planned or [stage], report.warn)
    preflight.try_environment(job.root, settings, certain)
    preflight.check_rewards(job.root, settings, ahead, certain, report.warn)
    report.advance()


def _save_last_step(checkpoints: Checkpoints, report: Reporter) -> None:
    """Save the last whole step of a stage that ends early, and say how that went."""
    try:
        if signals.state.is_overdue:
            raise KeyboardInterrupt
        if step := checkpoints.save_now():
            text = f"The state after step {step} was saved. The same command goes on from there."
            report.emit("note", text=text, about=LAST_SAVE)
    except KeyboardInterrupt:
        text = "A second Ctrl-C came, or stop_grace_seconds passed, before a save. The last checkpoint stays."
        report.emit("warning", text=text, about=LAST_SAVE)
    except Exception as error:  # why the stage ends matters more than this
        text = f"The last step could not be saved ({first_line(error)}). The last checkpoint stays."
        report.emit("warning", text=text, about=LAST_SAVE)


def _run_to_the_end(run: Callable[[Context], None], context: Context, attempt: Attempt) -> None:
    """Run the stage's function. However that ends, keep as much of its progress as can be kept."""
    checkpoints, report = context.checkpoints, context.report
    grace = context.cluster.stop_grace_seconds
    notice = "Told to stop, so the last step is being saved. Ctrl-C now leaves at once."
    try:
        with signals.grace(grace, lambda: report.note(notice)):
            try:
                run(context)
            except KeyboardInterrupt:
                _save_last_step(checkpoints, report)
                if attempt.worker_set and attempt.worker_set.told and not signals.state.received:
                    raise StageFailure(attempt.worker_set.told) from None
                raise
            except Exception as error:
                if not isinstance(error, StageFailure) or _spares_learners(error.diagnosis, context):
                    signals.begin_ending()
                    _save_last_step(checkpoints, report)
                raise
    except Exception as error:
        if signals.state.received:  # a scheduler's signal may have reached the workers too
            raise KeyboardInterrupt from error
        raise
    else:
        # The result is kept by now, so a worker that fails here costs only these figures.
        with suppress(RunError):
            checkpoints.finish()
            attempt.record_memory(Journal(context.root, context.stage), checkpoints.has_saved)
            attempt.report_seconds()
    finally:
        checkpoints.close()


def _spares_learners(found: Diagnosis, context: Context) -> bool:
    use = context.uses.get(found.role or "")
    return use is not None and not use.learns and found.cause not in ("node_lost", "host_oom")


def _require_unchanged(job: Job, inputs: dict[str, Any]) -> None:
    if changed := [path for path, value in job.input_hashes().items() if inputs.get(path) != value]:
        raise RunError(
            f"{', '.join(changed)} changed while {job.stage} ran, so its result was not published: DVC would "
            "have labelled it with inputs that did not make it. Run again."
        )


def _begin_run(job: Job, store: WorkspaceStore, inputs: dict[str, Any]) -> tuple[Store, bool]:
    """Label the folder for the run's checkpoints. Returns it, and whether a finished run is repeated on purpose."""
    place = store.place_for(job.stage, inputs)
    is_repeat = job.is_forced or outputs.locked_inputs(job.root, job.stage) == inputs
    if has_ended(place):
        is_repeat = True
        place.remove()
    if job.is_forced and not forced_runs.is_unfinished(job.root, job.stage, inputs):
        place.remove()  # what DVC cannot see, such as a reward service, may have changed since those steps
        forced_runs.begin(job.root, job.stage, inputs)
    store.label(place, inputs)
    return place, is_repeat


def _left_by_others(store: WorkspaceStore, stage: str, inputs: dict[str, Any]) -> list[Store]:
    """The checkpoints of this very run that another workspace has left unfinished, as a clone on a lost machine."""
    same = [run.place for run in store.runs(stage) if run.inputs == inputs and not run.is_own]
    return [step for place in same if not has_ended(place) for step in steps_in(place)]


def _run_with_restarts(job: Job, settings: Settings, report: Reporter, inputs: dict[str, Any]) -> None:
    """Run the stage into the staging folder, restarting after failures."""
    stage, journal, staging = JOBS[job.stage], Journal(job.root, job.stage), job.root / STAGING
    module = importlib.import_module(f"rlhf_core.stages.{stage.module}")
    store = WorkspaceStore(job.root, open_store(job.root, settings.cluster))
    place, is_repeat = _begin_run(job, store, inputs)
    others = [] if is_repeat else _left_by_others(store, job.stage, inputs)
    restarts_left, awaited_nodes = settings.cluster.max_restarts, 0

    def run(context: Context) -> None:
        module.run(context)
        _require_unchanged(job, inputs)
        with signals.deferred():
            outputs.keep(job.root, job.stage, staging, inputs)

    while True:
        shutil.rmtree(staging, ignore_errors=True)
        with ExitStack() as cleanup:
            sources = ModelLocations(job.root, settings.params)
            attempt = Attempt(job.root, stage.planned(sources), settings, report, cleanup)
            plan = attempt.plan(awaited_nodes)
            checkpoints = Checkpoints(place, plan.cluster, report, others)
            context = Context(
                stage=job.stage,
                root=job.root,
                params=settings.params,
                cluster=plan.cluster,
                round=load_round(job.root),
                sources=sources,
                uses=attempt.uses,
                transport=plan.forecast.conditions.transport,
                report=report,
                store=store,
                checkpoints=checkpoints,
                staging=staging,
                launch=attempt.launch,
                inputs=inputs,
                cleanup=cleanup,
                is_in_round=stage.in_round,
                is_repeat=is_repeat,
            )
            try:
                _run_to_the_end(run, context, attempt)
                return
            except StageFailure as failure:
                found = record_failure(journal, failure.diagnosis)
        report.emit("diagnosis", diagnosis=found.to_json())
        # A worker that was given notice has cost no work, and the loss of its node is yet to be paid for.
        restarts_left -= not (attempt.worker_set and attempt.worker_set.told)
        again = attempt.next_cluster(found, checkpoints.has_saved) if restarts_left >= 0 else None
        if again is None:
            raise StageFailure(found)
        report.warn(f"{found}\nStarting again from the last checkpoint.")
        awaited_nodes = len(attempt.nodes) if found.cause == "node_lost" else 0
        settings = replace(settings, cluster=again)


def _make_outputs(job: Job, settings: Settings, report: Reporter, inputs: dict[str, Any]) -> None:
    outputs.forget(job.root, job.stage)
    _preflight(job, settings, report)
    try:
        with _telling_of_outages(report):
            _run_with_restarts(job, settings, report, inputs)
    finally:
        shutil.rmtree(job.root / STAGING, ignore_errors=True)


def _remove_checkpoints(job: Job, settings: Settings, report: Reporter, inputs: dict[str, Any]) -> None:
    """Delete a finished stage's checkpoints, but for the last of a run that can be extended."""
    store = WorkspaceStore(job.root, replace(open_store(job.root, settings.cluster), patience=0))
    try:
        place = store.place_for(job.stage, inputs)
        if JOBS[job.stage].can_be_extended and settings.cluster.keep_last_checkpoint:
            keep_as_ended(place)
        else:
            place.remove()
        store.prune(job.stage, place)
    except (RunError, OSError) as error:  # the result is published, and must not be lost over this
        report.warn(f"The stage's checkpoints were not removed: {error} `rlhf clean` does that.")


def supervise(job: Job, report: Reporter) -> None:
    # The hashes come first: an edit after them is then noticed at the end, whenever the settings were read.
    inputs = job.input_hashes()
    settings = load_settings(job.root)
    consent_to_code(settings.cluster.trust_remote_code)
    outputs.forget_recorded(job.root)
    if job.is_under_dvc and outputs.is_finished(job.root, job.stage, inputs):
        report.note("It had finished when it was cut short, so its result is published again.")
    else:
        _make_outputs(job, settings, report, inputs)
    _require_unchanged(job, inputs)  # again, since ending the workers takes time
    outputs.publish(job.root, job.stage, job.outputs)
    forced_runs.end(job.root, job.stage)
    mark_recovered(job.root, job.stage)
    if not job.is_under_dvc:
        outputs.forget(job.root, job.stage)
    _remove_checkpoints(job, settings, report, inputs)
