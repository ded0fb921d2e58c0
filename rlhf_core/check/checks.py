"""The checks of `rlhf check`. `CHECKS`, at the end, lists them in their order."""

import math
import tempfile
import time
import traceback
import uuid
from collections.abc import Callable, Iterator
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
from ..planner.occupancy import idle_machine
from ..planner.plan import size_text
from ..rl.weight_sync import SYNC_TOLERANCE, log_prob_gap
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
from .planned_job import PlannedJob, plan_job
from .tiny_job import TinyJob, random_groups, write_tiny_model

#: A silence after which a worker counts as stuck. Each check takes seconds.
STALL_SECONDS = 120.0
_TRANSPORT_NAMES = {"nccl": "NCCL", "ipc": "CUDA IPC", "gloo": "gloo", "store": "Ray's object store"}


@dataclass(frozen=True)
class CheckResult:
    """The outcome of one check."""

    name: str
    ok: bool
    seconds: float
    #: What it measured or, if it failed, the error and what to do about it.
    detail: str


def run_checks(root: Path, settings: Settings, plans_job: bool) -> Iterator[CheckResult]:
    """Run the checks until one fails. With `plans_job`, the workspace's job gives the layouts and the estimates."""
    consent_to_code(settings.cluster.trust_remote_code)
    with ExitStack() as cleanup:
        checker = _ClusterChecker(root, settings, plans_job, cleanup)
        for check in CHECKS:
            began = time.monotonic()
            try:
                detail = check.run(checker)
                ok = True
            except Exception as error:  # the libraries under test have errors of their own
                traceback.print_exc()
                message = str(error) if isinstance(error, RlhfError) else first_line(error)
                detail = f"{message} {check.remedy}"
                ok = False

            yield CheckResult(check.name, ok, round(time.monotonic() - began, 2), detail)
            if not ok:
                return


def _rate_text(bytes_per_second: float) -> str:
    return f"{size_text(bytes_per_second)}/s"


class _ClusterChecker:
    """Has a method for each check, which returns what it measured or raises. Later checks build on earlier ones."""

    def __init__(self, root: Path, settings: Settings, plans_job: bool, cleanup: ExitStack) -> None:
        self.root = root
        self.settings = settings
        self.plans_job = plans_job
        self.cleanup = cleanup

        self.store = replace(open_store(root, settings.cluster), patience=0)
        #: The folder of the store that holds this run's files.
        self.scratch = WorkspaceStore(root, self.store).area("checks") / uuid.uuid4().hex[:12]
        self.real_job: PlannedJob | None = None
        #: Closing it ends the tiny job's workers.
        self.running = ExitStack()

    def store_from_driver(self) -> str:
        """Check that this process can use the store."""
        probe_store(self.store)
        self.cleanup.callback(self._remove_files)
        return f"The driver can write, read and delete in {self.store.url}."

    def _remove_files(self) -> None:
        with suppress(RunError, OSError):
            self.scratch.remove()

    def nodes(self) -> str:
        """Check that every node is alive and can run a job."""
        cluster = self.settings.cluster
        if cluster.ray_address == "local":
            self.machines = [idle_machine()]
        else:
            with connect(cluster, 0):
                lost = lost_nodes()
                if lost:
                    raise RunError(f"A node is dead, and none has joined since: {'; '.join(lost)}.")
                uses_vllm = sampler_engine(cluster.roles.sampler) == "vllm"
                self.machines = list(survey_nodes(self.store, uses_vllm).values())

        gpus = sum(node.gpus for node in self.machines)
        memory = sum(node.memory for node in self.machines)
        return f"{len(self.machines)} can run a job, with {gpus} GPUs and {size_text(memory)} of host memory in all."

    def workers(self) -> str:
        """Start the tiny job's workers, with the real job's layouts if there is one."""
        about_layouts = self._plan_real_job()
        cluster = self.real_job.cluster if self.real_job else self.settings.cluster
        cluster = cluster.model_copy(update={"stall_seconds": cluster.stall_seconds or STALL_SECONDS})
        self.settings = replace(self.settings, cluster=cluster)

        temporary_folder = tempfile.TemporaryDirectory(dir=self.root / FOLDER)
        self.model_folder = Path(self.cleanup.enter_context(temporary_folder))
        self.cleanup.enter_context(self.running)
        write_tiny_model(self.model_folder, cluster.roles.sampler.layout().tensor_parallel)
        self._start_tiny_job()

        counts = ", ".join(f"{name} {len(remote.ranks)}" for name, remote in self.remotes.items())
        return f"Started {counts}, in {self.tiny_job.precision}. {about_layouts}"

    def _plan_real_job(self) -> str:
        """Plan the workspace's job if there is one, and say where the check's layouts come from."""
        if self.plans_job:
            try:
                self.real_job = plan_job(self.root, self.settings, self.machines)
            except RlhfError as error:
                return f"The job cannot be planned, so there are no estimates for it: {error}"
        if self.real_job is None:
            return "There is no job to copy layouts from."
        return f"The layouts are those of {self.real_job.stage}."

    def _start_tiny_job(self) -> None:
        roles = self.real_job.roles if self.real_job else ()
        self.tiny_job = TinyJob(self.root, self.settings, self.model_folder, roles, self.running)
        model_files = (self.scratch / "models").share(self.model_folder)
        self.remotes = self.tiny_job.start(model_files)
        self.policy: RemoteModel = self.remotes["policy"]

        self.checkpoints = Checkpoints(self.scratch / "checkpoints", self.settings.cluster, Reporter())
        self.running.callback(self.checkpoints.close)

    def collectives(self) -> str:
        """Measure how fast the ranks of each model gather a tensor."""
        models = [remote for remote in self.remotes.values() if isinstance(remote, RemoteModel)]
        groups = [model.ranks for model in models if len(model.ranks) > 1]
        if not groups:
            return "Each model has one rank, so there are none."

        rates = []
        nodes: set[str] = set()
        for group in groups:
            rates += group.call(f"{probes.__name__}:gather_rate").result()
            nodes.update(slot.node for slot in group.slots)
        rate = min(rates)

        ranks = max(len(group) for group in groups)
        noun = "nodes" if len(nodes) > 1 else "node"
        sentences = [f"{ranks} ranks on {len(nodes)} {noun} gather at {_rate_text(rate)}."]
        if self.real_job:
            model_bytes = self.real_job.model_bytes
            sentences.append(self.real_job.time_estimate("each gathering of the model", model_bytes, rate))
        return " ".join(sentences)

    def store_from_nodes(self) -> str:
        """Check that every worker can use the store, and measure how fast the policy's ranks write and read."""
        has_gpu = self.policy.ranks.slots[0].gpu
        policy_file_bytes = 2**26 if has_gpu else 2**22

        seconds = {}
        for name, remote in self.remotes.items():
            file_bytes = policy_file_bytes if name == "policy" else 2**10
            arguments = [(self.scratch / f"{name}-{rank}", file_bytes) for rank in range(len(remote.ranks))]
            seconds[name] = remote.ranks.each(f"{probes.__name__}:store_seconds", arguments, turn=False).result()

        total_bytes = len(self.policy.ranks) * TRANSFERS * policy_file_bytes
        slowest_write, slowest_read = np.max(seconds["policy"], axis=0)
        write_rate = total_bytes / slowest_write
        read_rate = total_bytes / slowest_read
        sentences = [f"The policy's ranks together write {_rate_text(write_rate)} and read {_rate_text(read_rate)}."]

        if self.real_job:
            checkpoint_bytes = self.real_job.checkpoint_bytes
            sentences.append(self.real_job.time_estimate("writing a checkpoint", checkpoint_bytes, write_rate))
            grace = self.settings.cluster.stop_grace_seconds
            if 2 * checkpoint_bytes / write_rate > grace:
                sentences.append(f"A stop may need two of those and a step, and stop_grace_seconds is only {grace:g}.")
        return " ".join(sentences)

    def step(self) -> str:
        """Check that the policy can take an optimiser step."""
        loss = self.tiny_job.step()
        if not math.isfinite(loss):
            raise RunError(f"The loss is {loss}.")
        return f"The policy learnt under ZeRO {self.policy.spec.layout.zero_stage}, with a loss of {loss:.3f}."

    def save(self) -> str:
        """Save a checkpoint while training goes on, and keep the losses that the resumed run has to repeat."""
        self.checkpoints.offer(1, None, {"policy": self.policy}, is_last=True)
        began = time.monotonic()
        self.checkpoints.start_saving()
        pause = time.monotonic() - began

        self.unbroken_losses = [self.tiny_job.step() for _ in range(2)]
        self.checkpoints.finish()
        return f"Training paused for {pause:.2f} s, and the checkpoint became whole while it went on."

    def kill(self) -> str:
        """Kill the policy's first rank, and check that the diagnosis names it."""
        try:
            self.policy.ranks.each(f"{probes.__name__}:die", [()], turn=False).result()
        except StageFailure as failure:
            diagnosis = failure.diagnosis
            if diagnosis.role == "policy" and diagnosis.rank == 0:
                return f"The death was noticed and explained: {diagnosis.summary}"
            raise
        raise RunError("A rank was killed, and that went unnoticed.")

    def resume(self) -> str:
        """Start new workers from the checkpoint, and check that they repeat the unbroken run's losses."""
        self.running.close()
        self._start_tiny_job()
        restored_step = self.checkpoints.restore({"policy": self.policy})[0]
        if restored_step != 1:
            raise RunError("The checkpoint that was just saved cannot be read.")

        gap = max(abs(self.tiny_job.step() - loss) for loss in self.unbroken_losses)
        if math.isnan(gap) or gap > SYNC_TOLERANCE[self.tiny_job.precision]:
            raise RunError(f"The losses after the resume differ from the unbroken run's by {gap:.4f}.")
        return f"New workers went on from the checkpoint, and their losses differ by {gap:.1g} from the unbroken run's."

    def weight_sync(self) -> str:
        """Time a weight sync, and check that the sampler then agrees with the policy."""
        sampler = self.remotes["sampler"]
        sampler.load_weights(self.policy)  # the first sync also connects, so it is not timed
        self.tiny_job.step()
        began = time.monotonic()
        sampler.load_weights(self.policy)
        seconds = time.monotonic() - began

        transport = _TRANSPORT_NAMES[sampler.transport]
        gap = self._sampler_gap()
        tolerance = sampler.role.sync_tolerance or SYNC_TOLERANCE[self.tiny_job.precision]
        if math.isnan(gap) or gap > tolerance:
            raise RunError(
                f"After a sync through {transport}, the sampler is stale: its log-probs differ from the policy's by "
                f"{gap:.2g} a token, and sync_tolerance is {tolerance:g}."
            )

        sentences = [
            f"Weights reached the {sampler.engine} sampler through {transport} in {seconds:.2f} s, "
            f"and its log-probs differ by {gap:.1g}."
        ]
        if self.real_job:
            rate = self.tiny_job.attempt.memory_plan.disk.model_bytes / seconds
            sentences.append(self.real_job.time_estimate("a sync of the model", self.real_job.model_bytes, rate))
            sentences.append("That is an upper bound, since a tiny model's sync is mostly waiting.")
        return " ".join(sentences)

    def _sampler_gap(self) -> float:
        """Sample a few answers, and return by how much the sampler's log-probs differ from the policy's."""
        sampler = self.remotes["sampler"]
        prompts = [group.prompt for group in random_groups(2 * len(sampler.ranks))]
        requests = [SamplingRequest(prompt, [0]) for prompt in prompts]
        samples = sampler.generate(requests, SamplingOptions(8, 1.0, []))

        groups = [Group(prompt, [answers[0].tokens]) for prompt, answers in zip(prompts, samples, strict=True)]
        return log_prob_gap(samples, self.policy.infer(groups).result())


@dataclass(frozen=True)
class ClusterCheck:
    """One check of `rlhf check`."""

    name: str
    run: Callable[[_ClusterChecker], str]
    #: What to do when it fails.
    remedy: str


CHECKS = [
    ClusterCheck(
        "store",
        _ClusterChecker.store_from_driver,
        remedy="Mend the setting `store`, or the way to it.",
    ),
    ClusterCheck(
        "nodes",
        _ClusterChecker.nodes,
        remedy="Check `ray_address`, and that every node is up and has joined with `ray start`.",
    ),
    ClusterCheck(
        "workers",
        _ClusterChecker.workers,
        remedy="Fit `roles` in cluster.yaml to the cluster, or end the job that holds it.",
    ),
    ClusterCheck(
        "collectives",
        _ClusterChecker.collectives,
        remedy="Open the ports between the nodes, and set NCCL_SOCKET_IFNAME.",
    ),
    ClusterCheck(
        "store from each node",
        _ClusterChecker.store_from_nodes,
        remedy="Give every node the store's credentials, or its mount.",
    ),
    ClusterCheck(
        "step",
        _ClusterChecker.step,
        remedy="Check the drivers, and that torch was built for these devices.",
    ),
    ClusterCheck(
        "save",
        _ClusterChecker.save,
        remedy="Check the store's free space and permissions.",
    ),
    ClusterCheck(
        "kill",
        _ClusterChecker.kill,
        remedy="Check that the driver reaches Ray's ports on every node.",
    ),
    ClusterCheck(
        "resume",
        _ClusterChecker.resume,
        remedy="Check that every node sees what the others write to the store.",
    ),
    ClusterCheck(
        "weight sync",
        _ClusterChecker.weight_sync,
        remedy="Try roles.sampler.sync: store, and then roles.sampler.engine: builtin.",
    ),
]
