"""Plans stages: whether each fits in memory and on disk, with which layouts, and what to change if it does not."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..config.cluster import Cluster
from ..config.files import Settings
from ..config.hardware import NodeSpec
from .causes import explain_cause
from .disk import DiskPlan, plan_disk
from .memory.footprints import MAPPED_WEIGHTS, Place
from .memory.overheads import GIB, MIB
from .memory.usage import MARGIN, NODE, OBJECT_STORE, STORED_ANSWERS, Load, MemoryItem, Site, itemise
from .model_uses import StageModels
from .notes import assumption_notes, waste_notes
from .occupancy import idle_machine
from .placement import Placement
from .search.forecast import Forecast, peak_bytes
from .search.gpu_allocation import idle_gpus, with_written_workers
from .search.layout_search import footprints_of
from .search.remedies import Remedy, find_remedies
from .search.scenario import ALL_KEYS, Scenario, forecast_stage
from .search.smaller_layout import find_smaller_layout


def plan_stages(
    root: Path, settings: Settings, stages: Sequence[StageModels], nodes: Sequence[NodeSpec] | None = None
) -> list["MemoryPlan"]:
    """Plan each stage for `nodes`, else for the nodes in the settings, else for this machine without its other jobs.

    The plans share their remedies, each of which makes all the stages fit.
    """
    settings, machines = _choose_machines(settings, nodes)
    forecasts = {stage: forecast_stage(root, settings, stage, machines) for stage in stages}

    @functools.cache
    def search_remedies() -> list[Remedy]:
        return find_remedies(root, settings, machines, forecasts)

    plans = []
    earlier_bytes = 0
    for stage, forecast in forecasts.items():
        disk = plan_disk(root, stage.name, forecast, earlier_bytes, is_this_machine=not settings.cluster.nodes)
        earlier_bytes += _bytes_left_behind(root, settings.cluster, stage, disk)

        idle = idle_gpus(forecast.cluster, forecast.workload, machines) if forecast.workload.models else 0
        notes = waste_notes(stage.name, forecast, settings.cluster, machines)
        plans.append(MemoryPlan(stage.name, forecast, disk, idle, notes, search_remedies))
    return plans


def plan_stage(
    root: Path, settings: Settings, stage: StageModels, nodes: Sequence[NodeSpec] | None = None
) -> "MemoryPlan":
    """Plan one stage, as `plan_stages` does."""
    return plan_stages(root, settings, [stage], nodes)[0]


def smaller_cluster(
    root: Path,
    settings: Settings,
    stage: StageModels,
    failed: Cluster,
    limit: Place,
    role: str | None,
    nodes: Sequence[NodeSpec] | None = None,
) -> Cluster | None:
    """Return the cluster settings to try after `role` ran out of `limit` memory under `failed`.

    They have the fastest layouts that need clearly less of that memory. Return None if there are none.
    """
    failed_settings, machines = _choose_machines(replace(settings, cluster=failed), nodes)
    failed_forecast = forecast_stage(root, failed_settings, stage, machines)
    scenario = Scenario(root, failed_settings, stage, machines, free_keys=ALL_KEYS)

    smaller = find_smaller_layout(scenario, failed_forecast, limit, role)
    if smaller is None:
        return None
    return with_written_workers(smaller.cluster, settings.cluster)


def _choose_machines(settings: Settings, nodes: Sequence[NodeSpec] | None) -> tuple[Settings, Sequence[NodeSpec]]:
    """Return the settings and the machines to plan for. Nodes that really exist replace any that are described."""
    if nodes:
        cluster = settings.cluster.model_copy(update={"nodes": ()})
        return replace(settings, cluster=cluster), nodes
    return settings, settings.cluster.nodes or [idle_machine()]


def _bytes_left_behind(root: Path, cluster: Cluster, stage: StageModels, disk: DiskPlan) -> int:
    """Count what a stage will have added to the workspace's disk by the time that the next one runs."""
    has_run = (root / "models" / stage.name).exists()
    if has_run:
        return 0
    if stage.can_be_extended and cluster.keep_last_checkpoint and disk.shares_store:
        return disk.model_bytes + disk.checkpoint_bytes
    return disk.model_bytes


def size_text(size: float) -> str:
    """Write a number of bytes for a reader, such as `1.5 GiB` or `320 MiB`."""
    if size >= GIB:
        return f"{size / GIB:,.1f} GiB"
    if 0 < size < MIB:
        return f"{size / 2**10:,.0f} KiB"
    return f"{size / MIB:,.0f} MiB"


def site_text(site: Site) -> str:
    """Name a site for a reader, such as `host memory on node 1 and 3 more like it`."""
    if site.is_vllm_share:
        return "vLLM's share of a GPU (roles.sampler.memory_share)"

    nodes = f"node {site.nodes[0] + 1}"
    if len(site.nodes) > 1:
        nodes += f" and {len(site.nodes) - 1} more like it"

    if site.place == "host":
        return f"host memory on {nodes}"
    return f"a GPU ({', '.join(site.residents)}) on {nodes}"


@dataclass(frozen=True)
class MemoryPlan:
    """The plan of one stage. Launch with `cluster` and `placement` if it `fits`, and otherwise show `explain()`."""

    stage: str
    forecast: Forecast
    disk: DiskPlan
    #: The number of GPUs that have no worker.
    idle_gpus: int
    #: What to say of GPUs that are idle or held back at any time.
    waste_notes: list[str]
    #: Searching takes longer than planning, so it waits until someone asks for `remedies`.
    search_remedies: Callable[[], list[Remedy]] = field(repr=False, compare=False)

    # Whether the stage fits.

    @property
    def fits_in_memory(self) -> bool:
        """Whether no node and no GPU needs more memory than it has."""
        return self.forecast.fits

    @property
    def fits(self) -> bool:
        """Whether the stage fits both in memory and on disk."""
        return self.fits_in_memory and not self.disk.short_disk

    @property
    def marginal(self) -> bool:
        """Whether memory is so close to its limit, on either side, that the verdict could be wrong."""
        return abs(self.forecast.share - 1) < MARGIN

    @property
    def limit(self) -> str | None:
        """What runs out: `host` or `device`, whichever is exceeded most, or else `disk`. None if the stage fits."""
        if self.forecast.tightest and not self.fits_in_memory:
            return self.forecast.tightest.site.place
        if self.disk.short_disk:
            return "disk"
        return None

    @property
    def phase(self) -> str:
        """The phase in which memory is tightest."""
        return self.forecast.tightest.phase if self.forecast.tightest else "none"

    @functools.cached_property
    def remedies(self) -> list[Remedy]:
        """The changes of settings with which the job would fit in memory. There are none if it does."""
        if self.fits_in_memory:
            return []
        return self.search_remedies()

    # How to launch it.

    @property
    def cluster(self) -> Cluster:
        """The cluster to launch with, in which no role in use has anything left on `auto`."""
        return self.forecast.cluster.model_copy(update={"checkpoint_in_background": self.forecast.saves_in_background})

    @property
    def roles(self) -> dict[str, Any]:
        """The settings of the stage's roles as JSON, with `auto` resolved."""
        return self.forecast.cluster.roles.model_dump(mode="json", include=set(self.forecast.choice))

    @property
    def placement(self) -> Placement:
        """The node of each device of each pool, as an index into the planned nodes. The plan holds only for this."""
        return self.forecast.placement

    # How much it takes.

    @property
    def peak_host_bytes(self) -> int:
        """The most host memory that any node needs."""
        return peak_bytes([self.forecast], "host")

    @property
    def peak_device_bytes(self) -> int:
        """The most memory that any GPU needs."""
        return peak_bytes([self.forecast], "device")

    @property
    def private_host_bytes(self) -> int:
        """The host peak as the monitor measures it, which is without mapped weights and the object store."""
        peak = self.forecast.peak("host")
        if peak is None:
            return 0
        shared = (MAPPED_WEIGHTS, OBJECT_STORE, STORED_ANSWERS)
        return sum(item.size for item in self.items_of(peak) if item.what not in shared)

    @property
    def checkpoint_bytes(self) -> int:
        """The size of one checkpoint."""
        return self.disk.checkpoint_bytes

    @property
    def checkpoint_copy_bytes(self) -> int:
        """The host memory that a save in the background takes on the fullest node, on top of the peak."""
        peak = self.forecast.peak("host")
        if peak is None or not self.forecast.saves_in_background:
            return 0
        return round(self.forecast.checkpoint_copy(peak.site))

    @property
    def disk_bytes(self) -> int:
        """The most that the stage takes on local disks."""
        return self.disk.disk_bytes

    @property
    def peaks(self) -> list[Load]:
        """The highest load of each site in each phase."""
        highest: dict[tuple[Site, str], Load] = {}
        for load in self.forecast.loads:
            key = (load.site, load.phase)
            if key not in highest or load.used > highest[key].used:
                highest[key] = load
        return list(highest.values())

    @property
    def sites(self) -> list[Site]:
        """The host memories and GPUs that the stage uses."""
        return list(dict.fromkeys(load.site for load in self.forecast.loads))

    def items_of(self, load: Load) -> list[MemoryItem]:
        """List the items that one of the plan's loads is the sum of, largest first."""
        return itemise(load, footprints_of(self.forecast.choice))

    # The plan as JSON.

    def to_json(self) -> dict[str, Any]:
        """Return the plan as JSON. The items with one `site` and `phase` add up to that site's peak in the phase."""
        return {
            "stage": self.stage,
            "fits": self.fits,
            "marginal": self.marginal,
            "limit": self.limit,
            "phase": self.phase,
            "role": self._largest_role(),
            "peak_host_bytes": self.peak_host_bytes,
            "peak_device_bytes": self.peak_device_bytes,
            "checkpoint_bytes": self.checkpoint_bytes,
            "checkpoint_copy_bytes": self.checkpoint_copy_bytes,
            "disk_bytes": self.disk_bytes,
            "sync": self.forecast.conditions.transport if self.forecast.workload.syncs else None,
            "roles": self.roles,
            "idle_gpus": self.idle_gpus,
            "sites": [_site_json(site) for site in self.sites],
            "items": self._items_json(),
            "remedies": [remedy.to_json() for remedy in self.remedies],
            "notes": self.notes,
        }

    def _largest_role(self) -> str | None:
        """Name the model that takes the most memory where that is tightest."""
        load = self.forecast.tightest
        if load is None:
            return None
        items = self.items_of(load)

        def bytes_of(role: str) -> int:
            return sum(item.size for item in items if item.role == role)

        return max(load.site.residents, key=bytes_of, default=NODE)

    def _items_json(self) -> list[dict[str, Any]]:
        sites = self.sites
        rows = []
        for load in self.peaks:
            where = {
                "site": sites.index(load.site),
                "node": load.site.nodes[0],
                "memory": load.site.place,
                "phase": load.phase,
            }
            for item in self.items_of(load):
                rows.append({**where, "role": item.role, "what": item.what, "bytes": item.size})
        return rows

    # The plan in words.

    @property
    def notes(self) -> list[str]:
        """What the plan assumes, and where GPUs are wasted."""
        return [*assumption_notes(self.forecast), *self.waste_notes]

    def explain(self) -> str:
        """Say whether the stage fits, what it writes, and what to change if it does not fit."""
        return "\n".join([*self._memory_lines(), *self._disk_lines(), *self.notes, *self._advice_lines()])

    def _verdict(self) -> str:
        if not self.fits_in_memory:
            return "does not fit in memory"
        if self.disk.short_disk:
            return "does not fit on disk, though it does in memory"
        if self.marginal:
            return "barely fits"
        return "fits"

    def _memory_lines(self) -> list[str]:
        """Say whether the stage fits, where memory is tightest, and what fills it."""
        tightest = self.forecast.tightest
        if tightest is None:
            return [f"{self.stage} starts no workers."]
        site = tightest.site

        room = size_text(site.room)
        if site.room != site.size:
            room += f" of its {size_text(site.size)}"
        gap = size_text(abs(tightest.used - site.room))
        gap += " to spare" if self.fits_in_memory else " too much"
        largest_items = [f"{item.what} ({item.role}) {size_text(item.size)}" for item in self.items_of(tightest)[:4]]
        lines = [
            f"{self.stage} {self._verdict()}. In the phase '{tightest.phase}' it needs {size_text(tightest.used)} of "
            f"{site_text(site)}, where it can have {room}: {gap}.",
            f"Largest there: {', '.join(largest_items)}.",
        ]

        overfull = [load for load in self.peaks if load.share > 1]
        if overfull and overfull[0].phase != tightest.phase and not site.is_vllm_share:
            lines.append(f"It would first run out in the phase '{overfull[0].phase}'.")

        in_other_memory = [load for load in overfull if load.site.place != site.place]
        if in_other_memory:
            worst = max(in_other_memory, key=lambda load: load.share)
            lines.append(
                f"It also needs {size_text(worst.used)} of {site_text(worst.site)}, "
                f"where it can have {size_text(worst.site.room)}."
            )
        return lines

    def _disk_lines(self) -> list[str]:
        """Say what the stage writes, and where that does not fit."""
        lines = []
        if self.checkpoint_bytes:
            how = "while training waits"
            if self.checkpoint_copy_bytes:
                how = f"in the background, from {size_text(self.checkpoint_copy_bytes)} more of a node's host memory"
            lines.append(f"A checkpoint has {size_text(self.checkpoint_bytes)}, and is written {how}.")

            taken = f"{size_text(self.disk_bytes)} of disk"
            if self.disk.remote_bytes:
                taken += f", and {size_text(self.disk.remote_bytes)} on S3"
            lines.append(f"At its peak the stage takes {taken}.")

        disk = self.disk.short_disk
        if disk:
            lines.append(
                f"The disk of {disk.folder} would fill: it needs {size_text(disk.needed)}, and has "
                f"{size_text(disk.room or 0)}. Free some with `rlhf clean`, move `store` to another disk or to S3, "
                "or train LoRA adapters, whose checkpoints are small."
            )
        return lines

    def _advice_lines(self) -> list[str]:
        """Say what to change, if the stage does not fit."""
        if self.fits:
            return []

        lines = []
        if self.forecast.tightest and not self.fits_in_memory:
            has_free_remedy = any(not remedy.changes_result and not remedy.changes_nodes for remedy in self.remedies)
            if not has_free_remedy:
                lines.append(explain_cause(self.forecast, self.items_of(self.forecast.tightest)))
            lines.append("Each of these fits:" if self.remedies else "No change that was tried fits.")
            lines += [_remedy_line(remedy) for remedy in self.remedies]
        lines.append("To start it anyway: --set memory_check=warn")
        return lines


def _site_json(site: Site) -> dict[str, Any]:
    return {
        "memory": site.place,
        "nodes": list(site.nodes),
        "workers": dict(site.residents),
        "room_bytes": round(site.room),
    }


def _remedy_line(remedy: Remedy) -> str:
    summary = remedy.summary
    if remedy.changes_result:
        summary += " (changes the result)"
    if remedy.marginal:
        summary += " (marginal)"
    return f"  {summary}: {remedy.arguments}"
