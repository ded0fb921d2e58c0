"""The checks, in their order. Each returns what it found, or raises."""

import math
import tempfile
import time
import traceback
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..cluster.nodes import lost_nodes, survey_nodes
from ..cluster.session import connect
from ..config.files import Settings
from ..diagnostics.diagnosis import StageFailure
from ..errors import RlhfError, RunError, first_line
from ..models.remote_code import consent_to_code
from ..planner.measure.hardware import detect_node
from ..planner.plan import size_text
from ..rl.sync_check import SYNC_TOLERANCE, log_prob_gap
from ..runtime.events import Reporter
from ..storage.access import probe_store
from ..storage.checkpoints import Checkpoints
from ..storage.journal import FOLDER
from ..storage.runs import WorkspaceStore, open_store
from ..storage.store import TRANSFERS
from ..trajectories import Group, SamplingOptions, SamplingRequest
from ..workers import probes
from ..workers.remote import RemoteModel
from ..workers.remote_sampler import sampler_engine
from .planned_job import PlannedJob, planned_job, rate_text, time_text
from .tiny_job import TinyJob, rows, write_tiny_model

#: A silence after which a worker counts as stuck. Each check takes seconds.
STALL_SECONDS = 120.0
_WAYS = {"nccl": "NCCL", "ipc": "CUDA IPC", "gloo": "gloo", "store": "Ray's object store"}


@dataclass(frozen=True)
class CheckResult:
    name: str
    ok: bool
    seconds: float
    detail: str


class _Checks:
    def __init__(self, root: Path, settings: Settings, plans_job: bool, cleanup: ExitStack) -> None:
        self.root, self.settings, self.plans_job, self.cleanup = root, settings, plans_job, cleanup
        self.store = replace(open_store(root, settings.cluster), patience=0)
        self.place = WorkspaceStore(root, self.store).area("checks") / uuid.uuid4().hex[:12]
        self.job: PlannedJob | None = None
        self.running = ExitStack()

    def _meaning(self, what: str, size: str, rate: float) -> str:
        return time_text(f"{what} of {self.job.stage}", getattr(self.job, size), rate) if self.job else ""

    def _remove_files(self) -> None:
        with suppress(RunError, OSError):
            self.place.remove()

    def store_from_driver(self) -> str:
        probe_store(self.store)
        self.cleanup.callback(self._remove_files)
        return f"The driver can write, read and delete in {self.store.url}."

    def nodes(self) -> str:
        cluster = self.settings.cluster
        if cluster.ray_address == "local":
            self.machines = [detect_node()]
        else:
            with connect(cluster, 0):
                if lost := lost_nodes():
                    raise RunError(f"A node is dead, and none has joined since: {'; '.join(lost)}.")
                self.machines = list(survey_nodes(self.store, sampler_engine(cluster.roles.sampler) == "vllm").values())
        gpus, memory = (sum(getattr(node, what) for node in self.machines) for what in ("gpus", "memory"))
        return f"{len(self.machines)} can run a job, with {gpus} GPUs and {size_text(memory)} of host memory in all."

    def _plan_job(self) -> str:
        try:
            self.job = planned_job(self.root, self.settings, self.machines) if self.plans_job else None
        except RlhfError as error:
            return f" The job cannot be planned, so there are no estimates for it: {error}"
        return f" The layouts are those of {self.job.stage}." if self.job else " There is no job to copy layouts from."

    def _start(self) -> None:
        self.trial = TinyJob(self.root, self.settings, self.folder, self.job.roles if self.job else (), self.running)
        self.remotes = self.trial.start((self.place / "models").share(self.folder))
        self.policy: RemoteModel = self.remotes["policy"]
        self.checkpoints = Checkpoints(self.place / "checkpoints", self.settings.cluster, Reporter())
        self.running.callback(self.checkpoints.close)

    def workers(self) -> str:
        remark = self._plan_job()
        cluster = self.job.cluster if self.job else self.settings.cluster
        cluster = cluster.model_copy(update={"stall_seconds": cluster.stall_seconds or STALL_SECONDS})
        self.settings = replace(self.settings, cluster=cluster)
        self.folder = Path(self.cleanup.enter_context(tempfile.TemporaryDirectory(dir=self.root / FOLDER)))
        self.cleanup.enter_context(self.running)
        write_tiny_model(self.folder, cluster.roles.sampler.layout().tensor_parallel)
        self._start()
        counts = ", ".join(f"{name} {len(remote.ranks)}" for name, remote in self.remotes.items())
        return f"Started {counts}, in {self.trial.precision}.{remark}"

    def collectives(self) -> str:
        groups = [each.ranks for each in self.remotes.values() if isinstance(each, RemoteModel) and len(each.ranks) > 1]
        if not groups:
            return "Each model has one rank, so there are none."
        rate = min(min(group.call(f"{probes.__name__}:gather_rate").result()) for group in groups)
        nodes = len({slot.node for group in groups for slot in group.slots})
        found = f"{max(map(len, groups))} ranks on {nodes} node{'s' * (nodes > 1)} gather at {rate_text(rate)}."
        return found + self._meaning("each gathering of the model", "model_bytes", rate)

    def store_from_nodes(self) -> str:
        file_bytes, seconds = 2**26 if self.policy.ranks.slots[0].gpu else 2**22, {}
        for name, remote in self.remotes.items():
            size = file_bytes if name == "policy" else 2**10
            places = [(self.place / f"{name}-{rank}", size) for rank in range(len(remote.ranks))]
            seconds[name] = remote.ranks.each(f"{probes.__name__}:store_seconds", places, turn=False).result()
        total = len(self.policy.ranks) * TRANSFERS * file_bytes
        writing, reading = total / np.max(seconds["policy"], axis=0)
        found = f"The policy's ranks together write {rate_text(writing)} and read {rate_text(reading)}."
        found += self._meaning("writing a checkpoint", "checkpoint_bytes", writing)
        grace = self.settings.cluster.stop_grace_seconds
        if self.job and 2 * self.job.checkpoint_bytes / writing > grace:
            found += f" A stop may need two of those and a step, and stop_grace_seconds is only {grace:g}."
        return found

    def step(self) -> str:
        if not math.isfinite(loss := self.trial.step()):
            raise RunError(f"The loss is {loss}.")
        return f"The policy learnt under ZeRO {self.policy.spec.layout.zero_stage}, with a loss of {loss:.3f}."

    def save(self) -> str:
        self.checkpoints.offer(1, None, {"policy": self.policy}, is_last=True)
        began = time.monotonic()
        self.checkpoints.start_saving()
        pause = time.monotonic() - began
        self.unbroken = [self.trial.step() for _ in range(2)]
        self.checkpoints.finish()
        return f"Training paused for {pause:.2f} s, and the checkpoint became whole while it went on."

    def kill(self) -> str:
        try:
            self.policy.ranks.each(f"{probes.__name__}:die", [()], turn=False).result()
        except StageFailure as failure:
            if (failure.diagnosis.role, failure.diagnosis.rank) == ("policy", 0):
                return f"The death was noticed and explained: {failure.diagnosis.summary}"
            raise
        raise RunError("A rank was killed, and that went unnoticed.")

    def resume(self) -> str:
        self.running.close()
        self._start()
        if self.checkpoints.restore({"policy": self.policy})[0] != 1:
            raise RunError("The checkpoint that was just saved cannot be read.")
        gap = max(abs(self.trial.step() - loss) for loss in self.unbroken)
        if not gap <= SYNC_TOLERANCE[self.trial.precision]:
            raise RunError(f"The losses after the resume differ from the unbroken run's by {gap:.4f}.")
        return f"New workers went on from the checkpoint, and their losses differ by {gap:.1g} from the unbroken run's."

    def weight_sync(self) -> str:
        sampler = self.remotes["sampler"]
        sampler.load_weights(self.policy)  # this one also connects
        self.trial.step()
        began = time.monotonic()
        sampler.load_weights(self.policy)
        seconds, way = time.monotonic() - began, _WAYS[sampler.transport]
        prompts = [row.prompt for row in rows(2 * len(sampler.ranks))]
        samples = sampler.generate([SamplingRequest(prompt, [0]) for prompt in prompts], SamplingOptions(8, 1.0, []))
        groups = [Group(prompt, [drawn[0].tokens]) for prompt, drawn in zip(prompts, samples, strict=True)]
        gap = log_prob_gap(samples, self.policy.infer(groups).result())
        if not gap <= (limit := sampler.role.sync_tolerance or SYNC_TOLERANCE[self.trial.precision]):
            raise RunError(
                f"After a sync through {way}, the sampler is stale: its log-probs differ from the policy's by "
                f"{gap:.2g} a token, and sync_tolerance is {limit:g}."
            )
        found = f"Weights reached the {sampler.engine} sampler through {way} in {seconds:.2f} s"
        found += f", and its log-probs differ by {gap:.1g}."
        rate = self.trial.attempt.memory.disk.model_bytes / seconds
        estimate = self._meaning("a sync of the model", "model_bytes", rate)
        return found + (estimate and f"{estimate} That is an upper bound, since a tiny model's sync is mostly waiting.")


#: Each check's name, its method, and what to do when it fails.
CHECKS = [
    ("store", _Checks.store_from_driver, "Mend the setting `store`, or the way to it."),
    ("nodes", _Checks.nodes, "Check `ray_address`, and that every node is up and has joined with `ray start`."),
    ("workers", _Checks.workers, "Fit `roles` in cluster.yaml to the cluster, or end the job that holds it."),
    ("collectives", _Checks.collectives, "Open the ports between the nodes, and set NCCL_SOCKET_IFNAME."),
    ("store from each node", _Checks.store_from_nodes, "Give every node the store's credentials, or its mount."),
    ("step", _Checks.step, "Check the drivers, and that torch was built for these devices."),
    ("save", _Checks.save, "Check the store's free space and permissions."),
    ("kill", _Checks.kill, "Check that the driver reaches Ray's ports on every node."),
    ("resume", _Checks.resume, "Check that every node sees what the others write to the store."),
    ("weight sync", _Checks.weight_sync, "Try roles.sampler.sync: store, and then roles.sampler.engine: builtin."),
]


def run_checks(root: Path, settings: Settings, plans_job: bool) -> Iterator[CheckResult]:
    """Run the checks until one fails. With `plans_job`, the workspace's job gives the layouts and the estimates."""
    consent_to_code(settings.cluster.trust_remote_code)
    with ExitStack() as cleanup:
        checks = _Checks(root, settings, plans_job, cleanup)
        for name, run, remedy in CHECKS:
            began = time.monotonic()
            try:
                ok, detail = True, run(checks)
            except Exception as error:  # the libraries under test have errors of their own
                traceback.print_exc()
                ok, detail = False, f"{error if isinstance(error, RlhfError) else first_line(error)} {remedy}"
            yield CheckResult(name, ok, round(time.monotonic() - began, 2), detail)
            if not ok:
                return
