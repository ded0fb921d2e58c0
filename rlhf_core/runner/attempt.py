"""One attempt at a stage: its plan, its Ray session and its workers."""

import json
import os
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

from ..cluster.nodes import await_nodes, survey_nodes
from ..cluster.session import connect
from ..cluster.worker_set import WorkerSet
from ..config.cluster import Cluster
from ..config.files import Settings
from ..config.hardware import NodeSpec
from ..diagnostics.diagnosis import Diagnosis, gib
from ..errors import DoesNotFitError
from ..planner.measure.hardware import detect_node
from ..planner.memory.usage import object_store_bytes
from ..planner.model_uses import StageModels, role_of
from ..planner.plan import MemoryPlan, plan_stage, smaller_cluster
from ..planner.plan_tables import plan_text
from ..planner.pools import require_room
from ..runtime.events import Reporter
from ..runtime.timing import in_words
from ..storage.journal import Journal
from ..storage.runs import open_store
from ..workers import device
from ..workers.remote import Spec, device_peak, learning_seconds, load_workers, open_groups
from ..workers.remote_sampler import sampler_engine


def _this_node() -> NodeSpec:
    """Describe this machine. GPUs that torch was not built for count as none."""
    node = detect_node()
    return node.model_copy(update={"gpus": min(node.gpus, device.gpu_count())})


class Attempt:
    def __init__(
        self, root: Path, models: StageModels, settings: Settings, report: Reporter, cleanup: ExitStack
    ) -> None:
        self.root, self.models, self.settings, self.report, self.cleanup = root, models, settings, report, cleanup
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
            nodes = survey_nodes(open_store(self.root, cluster), uses_vllm)
        # `nodes` in cluster.yaml describes other hardware, for `rlhf plan`. A launch goes by what is there.
        self.nodes = list(nodes.values()) or [_this_node()]
        self.memory = plan_stage(self.root, self.settings, self.models, self.nodes)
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
        else:
            for note in self.memory.waste_notes:
                self.report.warn(note)
        return self.memory

    def launch(self, specs: Mapping[str, Spec]) -> tuple[dict[str, Any], str]:
        cluster = self.memory.cluster
        self.report.emit("plan", text=plan_text(self.memory))
        if cluster.ray_address == "local":
            self.report.phase("starting Ray", 1, "steps")
            forecast = self.memory.forecast
            store_bytes = object_store_bytes(forecast.workload, cluster.roles.sampler, forecast.conditions)
            self.cleanup.enter_context(connect(cluster, device.gpu_count(), store_bytes))
            self.report.advance()
        self.worker_set = WorkerSet(cluster, map(role_of, specs), self.node_ids)
        self.cleanup.callback(self.worker_set.close)
        groups, fastest = open_groups(self.worker_set, specs, self.report)
        precision = fastest if self.settings.params.precision == "auto" else self.settings.params.precision
        self.remotes = load_workers(groups, specs, precision, self.report)
        self.worker_set.watchdog.starting = False
        return self.remotes, precision

    def next_cluster(self, found: Diagnosis, has_saved: bool) -> Cluster | None:
        """Return the cluster settings for the next attempt, or None if trying again cannot help."""
        if found.cause == "error":
            return None
        if found.cause not in ("host_oom", "device_oom"):
            return self.settings.cluster
        used = self.memory.cluster
        if found.cause == "host_oom" and has_saved and used.checkpoint_in_background:
            self.report.note("The next attempt holds no copy of a checkpoint: checkpoint_in_background=false.")
            return self.settings.cluster.model_copy(update={"checkpoint_in_background": False})
        role = role_of(found.role) if found.role else None
        limit: Literal["host", "device"] = "host" if found.cause == "host_oom" else "device"
        smaller = smaller_cluster(self.root, self.settings, self.models, used, limit, role, self.nodes)
        if smaller:
            before, after = (cluster.roles.model_dump(mode="json") for cluster in (used, smaller))
            changes = ", ".join(
                f"roles.{name}.{key}={value}"
                for name, keys in after.items()
                for key, value in keys.items()
                if value != before[name][key] and key != "workers"
            )
            self.report.note(f"The next attempt needs less memory: {changes}. Put that in cluster.yaml to keep it.")
        return smaller

    def report_seconds(self) -> None:
        if self.worker_set:
            for name, seconds in learning_seconds(self.remotes).items():
                self.report.note(f"Time in the {name}'s steps: {in_words(seconds)}.")

    def record_memory(self, journal: Journal, has_saved: bool) -> None:
        if self.worker_set is None:
            return
        self.worker_set.look()
        others_hold = min(
            (n.gpu_memory - (n.available_gpu_memory or n.gpu_memory) for n in self.nodes if n.gpus), default=0
        )
        figures = {
            "planned_host_bytes": self.memory.private_host_bytes + has_saved * self.memory.checkpoint_copy_bytes,
            "measured_host_bytes": max(node.peak_bytes for node in self.worker_set.nodes.values()),
            "planned_device_bytes": self.memory.peak_device_bytes,
            "measured_device_bytes": max(0, device_peak(self.remotes) - others_hold),
        }
        (journal.folder / "memory.json").write_text(json.dumps({"format": 1, **figures}, indent=2))
        for place in ("host", "device"):
            if measured := figures[f"measured_{place}_bytes"]:
                planned = figures[f"planned_{place}_bytes"]
                self.report.note(f"Peak {place} memory: {gib(measured)}, of {gib(planned)} planned.")
