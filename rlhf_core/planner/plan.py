"""The plan: whether a stage fits in memory and on disk, with which layouts, and what to change if it does not."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..config.cluster import Cluster
from ..config.files import Settings
from ..config.hardware import NodeSpec
from .causes import cause
from .disk import DiskPlan, plan_disk
from .measure.hardware import detect_node
from .memory.footprints import IDLE, MAPPED, STARTED, Place
from .memory.usage import MARGIN, OBJECT_STORE, STORED_ANSWERS, Item, Load, Site, itemise
from .model_uses import StageModels
from .notes import assumptions, waste
from .placement import Placement
from .search.forecast import Forecast, Scenario, forecast
from .search.gpu_allocation import idle_gpus, with_written_workers
from .search.layout_search import footprints_of
from .search.remedies import ALL_KEYS, Remedy, find_remedies, peak_bytes

#: After running out of memory, the shares of the planned peak that a new layout should stay under, tried in order.
CLEARLY_LOWER = (0.85, 0.95)


def size_text(size: float) -> str:
    if 0 < size < 2**20:
        return f"{size / 2**10:,.0f} KiB"
    return f"{size / 2**30:,.1f} GiB" if size >= 2**30 else f"{size / 2**20:,.0f} MiB"


def site_text(site: Site) -> str:
    first, count = site.nodes[0] + 1, len(site.nodes)
    nodes = f"node {first}" + f" and {count - 1} more like it" * (count > 1)
    if site.is_vllm_share:
        return "vLLM's share of a GPU (roles.sampler.memory_share)"
    return f"host memory on {nodes}" if site.place == "host" else f"a GPU ({', '.join(site.residents)}) on {nodes}"


@dataclass(frozen=True)
class MemoryPlan:
    stage: str
    forecast: Forecast
    disk: DiskPlan
    #: The GPUs that have no worker, and what to say of those that are idle or held back at any time.
    idle_gpus: int
    waste_notes: list[str]
    #: Searching takes longer than planning, so it waits until someone asks.
    search_remedies: Callable[[], list[Remedy]] = field(repr=False, compare=False)

    @property
    def fits_in_memory(self) -> bool:
        return self.forecast.share <= 1

    @property
    def fits(self) -> bool:
        return self.fits_in_memory and not self.disk.short

    @property
    def marginal(self) -> bool:
        return abs(self.forecast.share - 1) < MARGIN

    @property
    def limit(self) -> str | None:
        """The kind of memory that is exceeded most, else `disk` if that is, else None."""
        if self.forecast.tightest and not self.fits_in_memory:
            return self.forecast.tightest.site.place
        return "disk" if self.disk.short else None

    @property
    def phase(self) -> str:
        return self.forecast.tightest.phase if self.forecast.tightest else "none"

    @property
    def cluster(self) -> Cluster:
        """The cluster to launch with: no role in use has anything left on `auto`."""
        return self.forecast.cluster.model_copy(update={"checkpoint_in_background": self.forecast.saves_in_background})

    @property
    def roles(self) -> dict[str, Any]:
        """The settings of the stage's roles, with `auto` resolved."""
        return self.cluster.roles.model_dump(mode="json", include=set(self.forecast.choice))

    @property
    def checkpoint_bytes(self) -> int:
        return self.disk.checkpoint_bytes

    @property
    def disk_bytes(self) -> int:
        return self.disk.disk_bytes

    @property
    def checkpoint_copy_bytes(self) -> int:
        """The host memory that a save in the background takes on the fullest node, on top of the peak."""
        peak = self.forecast.peak("host")
        return round(self.forecast.checkpoint_copy(peak.site)) if peak and self.forecast.saves_in_background else 0

    @property
    def placement(self) -> Placement:
        """The node of each device of each pool, as an index into the planned nodes. The plan holds only for this."""
        return self.forecast.placement

    @property
    def peak_host_bytes(self) -> int:
        return peak_bytes([self.forecast], "host")

    @property
    def peak_device_bytes(self) -> int:
        return peak_bytes([self.forecast], "device")

    @property
    def private_host_bytes(self) -> int:
        """The host peak as the monitor measures it, which is without mapped weights and the object store."""
        peak = self.forecast.peak("host")
        shared = (MAPPED, OBJECT_STORE, STORED_ANSWERS)
        return sum(item.size for item in self.items_of(peak) if item.what not in shared) if peak else 0

    @functools.cached_property
    def remedies(self) -> list[Remedy]:
        return [] if self.fits_in_memory else self.search_remedies()

    @property
    def peaks(self) -> list[Load]:
        """The highest load of each node and device in each phase."""
        highest: dict[tuple[Site, str], Load] = {}
        for load in self.forecast.loads:
            key = load.site, load.phase
            highest[key] = max(highest.get(key, load), load, key=lambda each: each.used)
        return list(highest.values())

    @property
    def notes(self) -> list[str]:
        return [*assumptions(self.forecast), *self.waste_notes]

    def items_of(self, load: Load) -> list[Item]:
        return itemise(load, footprints_of(self.forecast.choice))

    def to_json(self) -> dict[str, Any]:
        """The plan as JSON. Items with one `site` and `phase` add up to that node's or GPU's peak in the phase."""
        sites = list(dict.fromkeys(load.site for load in self.forecast.loads))
        tightest = self.forecast.tightest
        return {
            "stage": self.stage,
            "fits": self.fits,
            "marginal": self.marginal,
            "limit": self.limit,
            "phase": self.phase,
            "role": self._largest_role(tightest) if tightest else None,
            "peak_host_bytes": self.peak_host_bytes,
            "peak_device_bytes": self.peak_device_bytes,
            "checkpoint_bytes": self.checkpoint_bytes,
            "checkpoint_copy_bytes": self.checkpoint_copy_bytes,
            "disk_bytes": self.disk_bytes,
            "sync": self.forecast.conditions.transport if self.forecast.workload.syncs else None,
            "roles": self.roles,
            "idle_gpus": self.idle_gpus,
            "sites": [
                {"memory": s.place, "nodes": list(s.nodes), "workers": dict(s.residents), "room_bytes": round(s.room)}
                for s in sites
            ],
            "items": [
                {
                    "site": sites.index(load.site),
                    "node": load.site.nodes[0],
                    "memory": load.site.place,
                    "phase": load.phase,
                    "role": item.role,
                    "what": item.what,
                    "bytes": item.size,
                }
                for load in self.peaks
                for item in self.items_of(load)
            ],
            "remedies": [remedy.to_json() for remedy in self.remedies],
            "notes": self.notes,
        }

    def _largest_role(self, load: Load) -> str:
        items = self.items_of(load)
        return max(load.site.residents, key=lambda r: sum(i.size for i in items if i.role == r), default="node")

    def verdict(self) -> str:
        """Say whether the stage fits, where memory is tightest, and what fills it."""
        load = self.forecast.tightest
        if load is None:
            return f"{self.stage} starts no workers."
        site = load.site
        gap = size_text(abs(load.used - site.room))
        outcome = "does not fit in memory" if not self.fits_in_memory else "barely fits" if self.marginal else "fits"
        if self.limit == "disk":
            outcome = "does not fit on disk, though it does in memory"
        room = size_text(site.room) + (f" of its {size_text(site.size)}" if site.room != site.size else "")
        largest = ", ".join(f"{item.what} ({item.role}) {size_text(item.size)}" for item in self.items_of(load)[:4])
        lines = [
            f"{self.stage} {outcome}. In the phase '{load.phase}' it needs {size_text(load.used)} of "
            f"{site_text(site)}, where it can have {room}: {gap} {'to spare' if self.fits_in_memory else 'too much'}.",
            f"Largest there: {largest}.",
        ]
        over = [each for each in self.peaks if each.share > 1]
        if over and over[0].phase != load.phase and not site.is_vllm_share:
            lines.append(f"It would first run out in the phase '{over[0].phase}'.")
        if other := max((x for x in over if x.site.place != site.place), key=lambda x: x.share, default=None):
            lines.append(
                f"It also needs {size_text(other.used)} of {site_text(other.site)}, "
                f"where it can have {size_text(other.site.room)}."
            )
        return "\n".join(lines)

    def writing(self) -> str:
        """Say what the stage writes, and where that does not fit."""
        lines = []
        if self.checkpoint_bytes:
            how = f"in the background, from {size_text(self.checkpoint_copy_bytes)} more of a node's host memory"
            how = how if self.checkpoint_copy_bytes else "while training waits"
            lines.append(f"A checkpoint has {size_text(self.checkpoint_bytes)}, and is written {how}.")
            remote = f", and {size_text(self.disk.remote_bytes)} on S3" * bool(self.disk.remote_bytes)
            lines.append(f"At its peak the stage takes {size_text(self.disk_bytes)} of disk{remote}.")
        if short := self.disk.short:
            lines.append(
                f"The disk of {short.folder} would fill: it needs {size_text(short.needed)}, and has "
                f"{size_text(short.room or 0)}. Free some with `rlhf clean`, move `store` to another disk or to S3, "
                "or train LoRA adapters, whose checkpoints are small."
            )
        return "\n".join(lines)

    def advice(self) -> str:
        lines = []
        if self.forecast.tightest and not self.fits_in_memory:
            if all(remedy.changes_result or remedy.changes_nodes for remedy in self.remedies):
                lines.append(cause(self.forecast, self.items_of(self.forecast.tightest)))
            lines.append("Each of these fits:" if self.remedies else "No change that was tried fits.")
        for remedy in self.remedies:
            remarks = " (changes the result)" * remedy.changes_result + " (marginal)" * remedy.marginal
            lines.append(f"  {remedy.summary}{remarks}: {remedy.arguments}")
        return "" if self.fits else "\n".join([*lines, "To start it anyway: --set memory_check=warn"])

    def explain(self) -> str:
        return "\n".join(filter(None, [self.verdict(), self.writing(), *self.notes, self.advice()]))


def _on(settings: Settings, nodes: Sequence[NodeSpec] | None) -> tuple[Settings, Sequence[NodeSpec]]:
    """Choose the machines to plan for. Those that are really there take the place of any that the settings describe."""
    if nodes:
        return replace(settings, cluster=settings.cluster.model_copy(update={"nodes": ()})), nodes
    return settings, settings.cluster.nodes or [detect_node()]


def plan_stages(
    root: Path, settings: Settings, stages: Sequence[StageModels], nodes: Sequence[NodeSpec] | None = None
) -> list[MemoryPlan]:
    """Plan each stage's memory. The plans share their remedies, each of which makes all the stages fit."""
    settings, machines = _on(settings, nodes)
    forecasts = {stage: forecast(root, settings, stage, machines) for stage in stages}
    remedies = functools.cache(functools.partial(find_remedies, root, settings, machines, forecasts))
    plans, earlier_bytes = [], 0
    for stage, each in forecasts.items():
        disk = plan_disk(root, stage.name, each, earlier_bytes, is_here=not settings.cluster.nodes)
        earlier_bytes += disk.model_bytes * (not (root / "models" / stage.name).exists())
        stays = stage.can_be_extended and settings.cluster.keep_last_checkpoint and disk.shares_store
        earlier_bytes += disk.checkpoint_bytes * (stays and not (root / "models" / stage.name).exists())
        idle = idle_gpus(each.cluster, each.workload, machines) if each.workload.models else 0
        waste_notes = list(waste(stage.name, each, settings.cluster, machines))
        plans.append(MemoryPlan(stage.name, each, disk, idle, waste_notes, remedies))
    return plans


def plan_stage(
    root: Path, settings: Settings, stage: StageModels, nodes: Sequence[NodeSpec] | None = None
) -> MemoryPlan:
    """Plan one stage's memory for `nodes`, else for the nodes in the settings, else for this machine as it is now."""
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
    """Find the fastest layouts that need clearly less `limit` memory than `failed`, where `role` ran out of it.

    The role that dies of a full host need not be the one that filled it, so `role` counts only on GPUs. There the
    phases in which it works have to shrink.
    """
    written = settings.cluster
    settings, machines = _on(replace(settings, cluster=failed), nodes)
    before = forecast(root, settings, stage, machines)
    scenario = Scenario(root, settings, stage, machines, ALL_KEYS)
    place = limit if before.peak(limit) else "host"
    names = {model.name for model in before.workload.models if model.role == role}

    def is_short(load: Load) -> bool:
        if load.site.place != place or load.site.is_vllm_share:
            return False
        if place == "host" or not names:
            return True
        # A smaller share for a sampler that sleeps meanwhile would do nothing for the role that ran out.
        return any(name in load.site.residents and load.states[name] not in (IDLE, STARTED) for name in names)

    peak = max((load.used for load in before.loads if is_short(load)), default=0)
    if not peak:
        return None
    # Elsewhere nothing may go over its room, or further over than it was.
    others = {p: max([1, *(1.001 * x.share for x in before.loads if x.site.place == p)]) for p in ("host", "device")}

    def ceiling(share: float, load: Load) -> float:
        allowed = others[load.site.place] * load.site.room
        return min(allowed, share * peak) if is_short(load) else allowed

    for share in CLEARLY_LOWER:
        if after := scenario.within(functools.partial(ceiling, share)):
            return with_written_workers(after.cluster, written)
    return None
