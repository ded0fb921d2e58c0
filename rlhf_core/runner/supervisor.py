"""The body of every stage command: check the inputs, run the stage, restart it after a failure, and publish."""

import importlib
import math
import shutil
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from ..config.files import Settings
from ..diagnostics.diagnosis import StageFailure
from ..diagnostics.failures import mark_recovered, record_failure
from ..errors import RunError
from ..models.remote_code import consent_to_code
from ..runtime import heartbeat, signals
from ..runtime.events import Reporter
from ..stage_inputs.context import Context
from ..stage_inputs.model_locations import ModelLocations
from ..storage.checkpoints import Checkpoints
from ..storage.journal import FOLDER, Journal
from ..storage.store import OUTAGE
from . import forced_runs, outputs
from .attempt import Attempt
from .job import Inputs, Job
from .preflight import check_inputs
from .run_folder import RunFolder, open_run_folder, remove_checkpoints
from .stopping import saving_on_early_end

#: A stage writes its outputs here. They move into place only once all of them are whole.
STAGING = f"{FOLDER}/staging"
#: The least time between two warnings that the store does not answer.
OUTAGE_WARNING_SECONDS = 60


def supervise(job: Job, report: Reporter) -> None:
    """Run a stage, and put its outputs in place."""
    # The hashes come first. An edit after them is then noticed at the end, whenever the settings were read.
    inputs = job.input_hashes()
    settings = job.settings()
    consent_to_code(settings.cluster.trust_remote_code)

    outputs.forget_recorded(job.home)
    if job.is_under_dvc and outputs.is_finished(job.home, job.stage, inputs):
        report.note("It had finished when it was cut short, so its result is published again.")
    else:
        outputs.forget(job.home, job.stage)
        check_inputs(job, settings, report)
        try:
            with _warning_of_outages(report):
                _run_with_restarts(job, settings, report, inputs)
        finally:
            shutil.rmtree(job.home / STAGING, ignore_errors=True)

    _require_unchanged_inputs(job, inputs)  # again, since ending the workers takes time
    outputs.publish(job.home, job.stage, job.outputs)
    forced_runs.end(job.home, job.stage)
    mark_recovered(job.home, job.stage)
    if not job.is_under_dvc:
        outputs.forget(job.home, job.stage)
    remove_checkpoints(job, settings, report, inputs)


def _run_with_restarts(job: Job, settings: Settings, report: Reporter, inputs: Inputs) -> None:
    """Attempt the stage until it finishes, or until another attempt cannot help or is not allowed."""
    run_folder = open_run_folder(job, settings, inputs)
    restarts_left = settings.cluster.max_restarts
    awaited_nodes = 0

    while True:
        shutil.rmtree(job.home / STAGING, ignore_errors=True)
        with ExitStack() as cleanup:
            locations = job.locations(settings.params)
            attempt = Attempt(job.root, job.definition.planned(locations), settings, report, cleanup)
            attempt.plan(awaited_nodes)
            context = _context(job, inputs, locations, run_folder, attempt)
            try:
                _run_once(job, inputs, context, attempt)
                return
            except StageFailure as failure:
                diagnosis = record_failure(Journal(job.home, job.stage), failure.diagnosis)
        report.emit("diagnosis", diagnosis=diagnosis.to_json())

        # A worker that was given notice has cost no work, so that restart is free.
        if attempt.notice is None:
            restarts_left -= 1
        if restarts_left < 0:
            raise StageFailure(diagnosis)
        cluster = attempt.next_cluster(diagnosis, context.checkpoints.has_saved)
        if cluster is None:
            raise StageFailure(diagnosis)

        report.warn(f"{diagnosis}\nStarting again from the last checkpoint.")
        awaited_nodes = len(attempt.nodes) if diagnosis.cause == "node_lost" else 0
        settings = replace(settings, cluster=cluster)


def _context(job: Job, inputs: Inputs, locations: ModelLocations, run_folder: RunFolder, attempt: Attempt) -> Context:
    plan = attempt.memory_plan
    return Context(
        stage=job.stage,
        root=job.root,
        params=attempt.settings.params,
        cluster=plan.cluster,
        round=job.round(),
        locations=locations,
        uses=attempt.uses,
        transport=plan.forecast.conditions.transport,
        report=attempt.report,
        store=run_folder.store,
        checkpoints=Checkpoints(run_folder.place, plan.cluster, attempt.report, run_folder.left_by_others),
        staging=job.home / STAGING,
        launch=attempt.launch,
        inputs=inputs,
        cleanup=attempt.cleanup,
        is_in_round=job.definition.in_round,
        is_repeat=run_folder.is_repeat,
    )


def _run_once(job: Job, inputs: Inputs, context: Context, attempt: Attempt) -> None:
    """Call the stage's `run`, and keep its outputs."""
    module = importlib.import_module(f"rlhf_core.stages.{job.definition.module}")
    try:
        with saving_on_early_end(context, attempt):
            module.run(context)
            _require_unchanged_inputs(job, inputs)
            with signals.deferred():
                outputs.keep(job.home, job.stage, context.staging, inputs)

        # The result is kept by now, so a worker that fails here costs only these figures.
        with suppress(RunError):
            context.checkpoints.finish()
            attempt.record_memory(Journal(job.home, job.stage), context.checkpoints.has_saved)
            attempt.report_seconds()
    finally:
        context.checkpoints.close()


def _require_unchanged_inputs(job: Job, inputs: Inputs) -> None:
    changed = [path for path, value in job.input_hashes().items() if inputs.get(path) != value]
    if changed:
        raise RunError(
            f"{', '.join(changed)} changed while {job.stage} ran, so its result was not published: DVC would "
            "have labelled it with inputs that did not make it. Run again."
        )


@contextmanager
def _warning_of_outages(report: Reporter) -> Iterator[None]:
    """Warn the user, inside the block, whenever the stage is waiting for the store."""
    last_warning = -math.inf

    def listen(activity: str | None) -> None:
        nonlocal last_warning
        if activity == OUTAGE and time.monotonic() - last_warning > OUTAGE_WARNING_SECONDS:
            last_warning = time.monotonic()
            report.warn("The store does not answer. The stage waits for it, for up to store_wait_seconds.")

    heartbeat.listeners.append(listen)
    try:
        yield
    finally:
        heartbeat.listeners.remove(listen)
