"""One attempt at a stage: its plan, its Ray session and its workers."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

from ..cluster.hardware import RayCluster, ThisMachine, await_scaling
from ..cluster.nodes import await_nodes, check_nodes
from ..cluster.session import connect
from ..cluster.turns import Hardware, Turn, name_job
from ..cluster.worker_set import WorkerSet
from ..config.cluster import Cluster
from ..config.files import Settings
from ..diagnostics.diagnosis import Diagnosis, gib_text
from ..errors import DoesNotFitError
from ..planner.measure.hardware import visible_devices
from ..planner.memory.usage import object_store_bytes
from ..planner.model_uses import StageModels, role_of
from ..planner.occupancy import NodeState, idle_specs, shares_of
from ..planner.plan import MemoryPlan, plan_stage, smaller_cluster
from ..planner.plan_tables import plan_text
from ..planner.pools import pool_sizes, require_room
from ..runtime.events import Reporter
from ..runtime.tickets import Grant
from ..runtime.timing import format_durations
from ..storage.journal import Journal
from ..storage.runs import open_store
from ..workers import device
from ..workers.remote import WorkerSpec, device_peak, learning_seconds, load_workers, open_groups
from ..workers.remote_sampler import sampler_engine


def _changed_roles(before: Cluster, after: Cluster) -> str:
    """List the settings of `roles` that differ, as they would be typed."""
    old_roles = before.roles.model_dump(mode="json")
    changes = []
    for role, settings in after.roles.model_dump(mode="json").items():
        for key, value in settings.items():
            if key != "workers" and value != old_roles[role][key]:
                changes.append(f"roles.{role}.{key}={value}")
    return ", ".join(changes)


class Attempt:
    """Plans a stage's memory, waits its turn, and starts its workers. All that it takes ends with `cleanup`.

    It waits in the queue for up to `patience` seconds.
    """

    def __init__(
        self,
        root: Path,
        models: StageModels,
        settings: Settings,
        report: Reporter,
        cleanup: ExitStack,
        patience: float = math.inf,
    ) -> None:
        self.root = root
        self.models = models
        self.settings = settings
        self.report = report
        self.cleanup = cleanup
        self.patience = patience
        self.uses = {use.name: use for use in models.under(settings.params)}
        self.worker_set: WorkerSet | None = None
        #: On an existing cluster: for each pool, the node of each of its devices.
        self.node_ids: dict[str, list[str]] | None = None
        #: For a private Ray: the UUIDs of the GPUs that are this job's.
        self.own_gpus: Sequence[str] = ()

    @property
    def notice(self) -> Diagnosis | None:
        """The diagnosis of a worker that was told to end, as by a scheduler that takes its node away."""
        if self.worker_set is None:
            return None
        return self.worker_set.stop_notice

    def plan(self, awaited_nodes: int = 0) -> MemoryPlan:
        """Plan memory and placement as if no other job ran, and wait until the hardware for that is this job's."""
        hardware = self._open_hardware(awaited_nodes)
        self.turn = Turn(hardware, name_job(self.models.name, self.root), self.report, self.patience)
        self.cleanup.callback(self.turn.leave)

        room: dict[int, Grant] | None = None
        while room is None:
            held_by_others = self.turn.measure()
            self._plan_for(self.turn.nodes, held_by_others)
            if not self.memory_plan.placement:
                return self.memory_plan
            room = self.turn.wait(shares_of(self.memory_plan.forecast, self.turn.nodes))

        if self.settings.cluster.ray_address == "local":
            self.own_gpus = room[0].gpus
        else:
            placement = self.memory_plan.placement
            self.node_ids = {pool: [room[index].node for index in devices] for pool, devices in placement.items()}
        return self.memory_plan

    def launch(self, specs: Mapping[str, WorkerSpec]) -> tuple[dict[str, Any], str]:
        """Start the workers and load their models. Returns the driver's handle on each, and the precision."""
        cluster = self.memory_plan.cluster
        self.report.emit("plan", text=plan_text(self.memory_plan))
        if cluster.ray_address == "local":
            self._start_private_ray()

        self.worker_set = WorkerSet(cluster, [role_of(name) for name in specs], self.node_ids, self.turn.say)
        self.cleanup.callback(self.worker_set.close)
        self.turn.end_wait()
        groups, fastest_precision = open_groups(self.worker_set, specs, self.report)

        precision: str = self.settings.params.precision
        if precision == "auto":
            precision = fastest_precision
        self.remotes = load_workers(groups, specs, precision, self.report)
        self.worker_set.watchdog.starting = False
        return self.remotes, precision

    def next_cluster(self, diagnosis: Diagnosis, has_saved: bool) -> Cluster | None:
        """Return the cluster settings for the next attempt, or None if trying again cannot help."""
        if diagnosis.cause == "error":
            return None
        if diagnosis.cause not in ("host_oom", "device_oom"):
            return self.settings.cluster

        used = self.memory_plan.cluster
        if diagnosis.cause == "host_oom" and has_saved and used.checkpoint_in_background:
            self.report.note("The next attempt holds no copy of a checkpoint: checkpoint_in_background=false.")
            return self.settings.cluster.model_copy(update={"checkpoint_in_background": False})

        role = role_of(diagnosis.role) if diagnosis.role else None
        memory: Literal["host", "device"] = "host" if diagnosis.cause == "host_oom" else "device"
        smaller = smaller_cluster(self.root, self.settings, self.models, used, memory, role, self.nodes)
        if smaller:
            changes = _changed_roles(used, smaller)
            self.report.note(f"The next attempt needs less memory: {changes}. Put that in cluster.yaml to keep it.")
        return smaller

    def report_seconds(self) -> None:
        """Say how each trained model's time was divided between its forward, backward and optimiser passes."""
        if self.worker_set is None:
            return
        for name, seconds in learning_seconds(self.remotes).items():
            if name == "policy" and self.uses[name].head == "scorer":  # a reward model learns in the policy's role
                name = "reward model"
            self.report.note(f"Time in the {name}'s steps: {format_durations(seconds)}.")

    def record_memory(self, journal: Journal, has_saved: bool) -> None:
        """Write and report the peak memory that was measured, beside what was planned."""
        if self.worker_set is None:
            return
        self.worker_set.look()
        planned_host_bytes = self.memory_plan.private_host_bytes
        if has_saved:
            planned_host_bytes += self.memory_plan.checkpoint_copy_bytes
        figures = {
            "planned_host_bytes": planned_host_bytes,
            "measured_host_bytes": max(node.peak_bytes for node in self.worker_set.nodes.values()),
            "planned_device_bytes": self.memory_plan.peak_device_bytes,
            "measured_device_bytes": max(0, device_peak(self.remotes) - self._gpu_bytes_of_other_programs()),
        }
        (journal.folder / "memory.json").write_text(json.dumps({"format": 1, **figures}, indent=2))

        for place in ("host", "device"):
            measured = figures[f"measured_{place}_bytes"]
            planned = figures[f"planned_{place}_bytes"]
            if measured:
                self.report.note(f"Peak {place} memory: {gib_text(measured)}, of {gib_text(planned)} planned.")

    def _open_hardware(self, awaited_nodes: int) -> Hardware:
        """Return this machine, or else join the existing cluster and give it time to get the nodes that it lacks."""
        cluster = self.settings.cluster
        if cluster.ray_address == "local" or not self.uses:
            return ThisMachine(device.gpu_count())  # GPUs that torch was not built for count as none

        self.cleanup.enter_context(connect(cluster, 0))
        await_nodes(awaited_nodes, cluster.node_wait_seconds, self.report)
        fewest_devices = sum(pool_sizes(cluster, map(role_of, self.uses)).values())
        await_scaling(fewest_devices, cluster.node_wait_seconds, self.report)

        store = open_store(self.root, cluster)
        uses_vllm = "sampler" in self.uses and sampler_engine(cluster.roles.sampler) == "vllm"
        return RayCluster(lambda: check_nodes(store, uses_vllm))

    def _plan_for(self, nodes: Sequence[NodeState], held_by_others: Sequence[Grant]) -> None:
        """Plan the stage. Refuse one that could never fit, and warn of one that barely does or leaves devices idle."""
        # `nodes` in cluster.yaml describes other hardware, for `rlhf plan`. A launch goes by what is there.
        self.nodes = idle_specs(nodes, held_by_others)
        plan = plan_stage(self.root, self.settings, self.models, self.nodes)
        self.memory_plan = plan

        # Too many workers is the better explanation, where memory is short as well.
        sizes = {pool: len(devices) for pool, devices in plan.placement.items()}
        if self.settings.cluster.ray_address == "local":
            require_room(sizes, device.gpu_count(), os.cpu_count() or 1)
        else:
            require_room(sizes, sum(len(node.gpus) for node in nodes), int(sum(node.cores for node in nodes)))

        if not plan.fits and self.settings.cluster.memory_check == "refuse":
            raise DoesNotFitError(plan.explain())
        if not plan.fits or plan.marginal:
            self.report.warn(plan.explain())
        elif not held_by_others:  # otherwise the GPUs that it leaves are not idle
            for note in plan.waste_notes:
                self.report.warn(note)

    def _start_private_ray(self) -> None:
        cluster = self.memory_plan.cluster
        forecast = self.memory_plan.forecast
        self.report.phase("starting Ray", 1, "steps")
        store_bytes = object_store_bytes(forecast.workload, cluster.roles.sampler, forecast.conditions)
        names = [gpu.name for gpu in visible_devices() if gpu.uuid in self.own_gpus]
        self.cleanup.enter_context(connect(cluster, len(names) or device.gpu_count(), store_bytes, names))
        self.report.advance()

    def _gpu_bytes_of_other_programs(self) -> int:
        """Return the GPU memory that was taken before the stage began, on the node where that was least."""
        taken = []
        for node in self.nodes:
            if node.gpus:
                available = node.available_gpu_memory or node.gpu_memory
                taken.append(node.gpu_memory - available)
        return min(taken, default=0)
