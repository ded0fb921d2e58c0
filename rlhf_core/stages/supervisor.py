"""The body of every stage command: check, plan, attempt, diagnose, resume, publish."""

import importlib
import json
import math
import os
import shutil
import time
import traceback
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from ..cluster.nodes import await_nodes, survey_nodes
from ..cluster.session import connect
from ..cluster.worker_set import WorkerSet
from ..config.cluster import Cluster
from ..config.files import Settings, load_settings
from ..config.round import load_round
from ..diagnostics import diagnosis
from ..diagnostics.diagnosis import Diagnosis, StageFailure, gib
from ..diagnostics.failures import record_failure, write_failure
from ..errors import DoesNotFitError, RlhfError, RunError, first_line
from ..models.remote_code import consent_to_code
from ..planner.hardware import detect_node
from ..planner.plan import MemoryPlan, plan_stage, smaller_cluster
from ..planner.plan_tables import plan_text
from ..planner.pools import require_room
from ..planner.uses import role_of
from ..runtime import heartbeat
from ..runtime.events import Reporter
from ..runtime.timing import in_words
from ..storage.access import probe_store
from ..storage.checkpoints import Checkpoints, checkpoint_place, open_store, prune_abandoned
from ..storage.journal import FOLDER, Journal
from ..storage.store import OUTAGE
from ..workers import device
from ..workers.remote import Spec, device_peak, learning_seconds, load_workers, open_groups, sampler_engine
from . import preflight
from .context import Context
from .inputs import essential_inputs, require_tracked_links
from .sources import Sources
from .table import STAGES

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


class Attempt:
    """One run of the stage's function, with the Ray session and the workers that it asks for."""

    def __init__(self, job: Job, settings: Settings, report: Reporter, cleanup: ExitStack) -> None:
        self.job, self.settings, self.report, self.cleanup = job, settings, report, cleanup
        self.stage, self.sources = STAGES[job.stage], Sources(job.root, settings.params)
        self.models = self.stage.planned(self.sources)
        self.uses = {use.name: use for use in self.models.under(settings.params)}
        self.worker_set: WorkerSet | None = None
        self.node_ids: dict[str, list[str]] | None = None

    def plan(self, awaited_nodes: int = 0) -> MemoryPlan:
        """Plan memory and placement: for this machine before Ray starts, or for an existing cluster once joined."""
        cluster, nodes = self.settings.cluster, {}
        if cluster.ray_address != "local" and self.uses:
            self.cleanup.enter_context(connect(cluster, 0))
            await_nodes(awaited_nodes, cluster.node_wait_seconds, self.report)
            uses_vllm = "sampler" in self.uses and sampler_engine(cluster.roles.sampler) == "vllm"
            nodes = survey_nodes(open_store(self.job.root, cluster), uses_vllm)
        # `nodes` in cluster.yaml describes other hardware, for `rlhf plan`. A launch goes by what is there.
        self.nodes = list(nodes.values()) or [detect_node()]
        self.memory = plan_stage(self.job.root, self.settings, self.models, self.nodes)
        placement, ids = self.memory.placement, list(nodes)
        if nodes:
            self.node_ids = {pool: [ids[index] for index in devices] for pool, devices in placement.items()}
        elif placement:  # too many workers is the better explanation, where memory is short as well
            sizes = {pool: len(devices) for pool, devices in placement.items()}
            require_room(sizes, device.gpu_count(), os.cpu_count() or 1)
        if not self.memory.fits and cluster.memory_check == "refuse":
            raise DoesNotFitError(self.memory.explain())
        if not self.memory.fits or self.memory.marginal:
            self.report.warn(self.memory.explain())
        return self.memory

    def launch(self, specs: Mapping[str, Spec]) -> tuple[dict[str, Any], str]:
        cluster = self.memory.cluster
        self.report.emit("plan", text=plan_text(self.memory))
        if cluster.ray_address == "local":
            self.report.phase("starting Ray", 1, "steps")
            self.cleanup.enter_context(connect(cluster, device.gpu_count()))
            self.report.advance()
        self.worker_set = WorkerSet(cluster, map(role_of, specs), self.node_ids)
        self.cleanup.callback(self.worker_set.close)
        groups, fastest = open_groups(self.worker_set, specs, self.report)
        precision = fastest if self.settings.params.precision == "auto" else self.settings.params.precision
        self.remotes = load_workers(groups, specs, precision, self.report)
        self.worker_set.watchdog.starting = False
        return self.remotes, precision

    def next_cluster(self, found: Diagnosis) -> Cluster | None:
        """Return the cluster settings for the next attempt, or None if trying again cannot help."""
        if found.cause == "error":
            return None
        if found.cause not in ("host_oom", "device_oom"):
            return self.settings.cluster
        used = self.memory.cluster
        role = role_of(found.role) if found.role else None
        limit: Literal["host", "device"] = "host" if found.cause == "host_oom" else "device"
        smaller = smaller_cluster(self.job.root, self.settings, self.models, used, limit, role, self.nodes)
        if smaller:
            before, after = (cluster.roles.model_dump(mode="json") for cluster in (used, smaller))
            changes = ", ".join(
                f"roles.{name}.{key}={value}"
                for name, keys in after.items()
                for key, value in keys.items()
                if value != before[name][key]
            )
            self.report.note(f"The next attempt needs less memory: {changes}. Put that in cluster.yaml to keep it.")
        return smaller

    def report_seconds(self) -> None:
        if self.worker_set:
            for name, seconds in learning_seconds(self.remotes).items():
                self.report.note(f"Time in the {name}'s steps: {in_words(seconds)}.")

    def record_memory(self, journal: Journal) -> None:
        if self.worker_set is None:
            return
        self.worker_set.look()
        others_hold = min(
            (n.gpu_memory - (n.available_gpu_memory or n.gpu_memory) for n in self.nodes if n.gpus), default=0
        )
        figures = {
            "planned_host_bytes": self.memory.private_host_bytes,
            "measured_host_bytes": max(node.peak_bytes for node in self.worker_set.nodes.values()),
            "planned_device_bytes": self.memory.peak_device_bytes,
            "measured_device_bytes": max(0, device_peak(self.remotes) - others_hold),
        }
        (journal.folder / "memory.json").write_text(json.dumps({"format": 1, **figures}, indent=2))
        for place in ("host", "device"):
            if measured := figures[f"measured_{place}_bytes"]:
                planned = figures[f"planned_{place}_bytes"]
                self.report.note(f"Peak {place} memory: {gib(measured)}, of {gib(planned)} planned.")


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


def _publish(job: Job) -> None:
    for output in job.outputs:
        target = job.root / output
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():
            shutil.rmtree(target)
        shutil.move(job.root / STAGING / output, target)


def _preflight(job: Job, settings: Settings, report: Reporter) -> None:
    report.phase("checking inputs", 1, "steps")
    stage, table = STAGES[job.stage], list(STAGES.values())
    planned = [each for each in table if each.name in (job.planned or ())]
    probe_store(open_store(job.root, settings.cluster))
    ahead = planned or table[table.index(stage) :]
    preflight.check_models(job.root, settings, ahead)
    certain = [] if job.stage == "prepare" else planned or [stage]
    if certain:
        preflight.check_data(job.root, settings.params, stage, certain)
    preflight.check_rewards(job.root, settings, ahead, certain, report.warn)
    report.advance()


def _run_with_restarts(job: Job, settings: Settings, report: Reporter, inputs: dict[str, Any]) -> Diagnosis | None:
    """Run the stage into the staging folder, restarting after failures. Returns the last failure it recovered from."""
    journal, staging = Journal(job.root, job.stage), job.root / STAGING
    run = importlib.import_module(f"{__package__}.{STAGES[job.stage].module}").run
    store = open_store(job.root, settings.cluster)
    place = checkpoint_place(store, job.stage, essential_inputs(job.stage, inputs, job.root))
    checkpoints = Checkpoints(place, settings.cluster, report)
    found, restarts_left, awaited_nodes = None, settings.cluster.max_restarts, 0
    while True:
        shutil.rmtree(staging, ignore_errors=True)
        with ExitStack() as cleanup:
            attempt = Attempt(job, settings, report, cleanup)
            cluster = attempt.plan(awaited_nodes).cluster
            context = Context(
                stage=job.stage,
                root=job.root,
                params=settings.params,
                cluster=cluster,
                round=load_round(job.root),
                sources=attempt.sources,
                uses=attempt.uses,
                report=report,
                store=store,
                checkpoints=checkpoints,
                staging=staging,
                launch=attempt.launch,
                inputs=inputs,
                cleanup=cleanup,
            )
            try:
                run(context)
                attempt.record_memory(journal)
                attempt.report_seconds()
                return found
            except StageFailure as failure:
                found = record_failure(journal, failure.diagnosis)
        report.emit("diagnosis", diagnosis=found.to_json())
        again = attempt.next_cluster(found) if restarts_left else None
        if again is None:
            raise StageFailure(found)
        report.warn(f"{found}\nStarting again from the last checkpoint.")
        awaited_nodes = len(attempt.nodes) if found.cause == "node_lost" else 0
        settings = replace(settings, cluster=again)
        restarts_left -= 1


def supervise(job: Job, report: Reporter) -> None:
    # The hashes come first: an edit after them is then noticed at the end, whenever the settings were read.
    inputs = job.input_hashes()
    settings = load_settings(job.root)
    consent_to_code(settings.cluster.trust_remote_code)
    require_tracked_links(job.root, job.stage, inputs, report.warn)
    _preflight(job, settings, report)
    try:
        with _telling_of_outages(report):
            found = _run_with_restarts(job, settings, report, inputs)
        if changed := [path for path, value in job.input_hashes().items() if inputs.get(path) != value]:
            raise RunError(
                f"{', '.join(changed)} changed while {job.stage} ran, so its result was not published: DVC would "
                "have labelled it with inputs that did not make it. Run again."
            )
        _publish(job)
    finally:
        shutil.rmtree(job.root / STAGING, ignore_errors=True)
    store = replace(open_store(job.root, settings.cluster), patience=0)
    try:
        checkpoint_place(store, job.stage, essential_inputs(job.stage, inputs, job.root)).remove()
        prune_abandoned(store, job.stage)
    except (RunError, OSError) as error:  # the result is published, and must not be lost over this
        report.warn(f"The stage's checkpoints were not removed: {error} `rlhf clean` does that.")
    if found:
        write_failure(job.root, replace(found, recovered=True))


def as_failure(error: Exception, journal: Journal, report: Reporter) -> RlhfError:
    """Convert any exception to an `RlhfError`. A failure while running is also recorded for `rlhf explain`."""
    if isinstance(error, StageFailure) or (isinstance(error, RlhfError) and not isinstance(error, RunError)):
        return error
    ours = isinstance(error, RunError)
    evidence = [] if ours else ["".join(traceback.format_exception(error)[-3:]).strip()]
    found = diagnosis.make("error", str(error) if ours else f"The stage failed: {first_line(error)}", evidence)
    found = record_failure(journal, diagnosis.with_disk_remedy(replace(found, role="driver")))
    report.emit("diagnosis", diagnosis=found.to_json())
    return error if isinstance(error, RunError) else StageFailure(found)
