"""Adding the workers' footprints up, for each node and device in each phase."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from ...config.cluster import Cluster, SamplerRole
from ...config.hardware import NodeSpec
from ..placement import Placement
from ..pools import pool_of
from ..workload import Workload
from . import overheads
from .driver_memory import SAMPLED, TEXT, call_size
from .footprints import BUILDING, IDLE, LOADING, PHASES, STARTED, SYNCING, Conditions, Footprint, MemoryPart, Place
from .sampler_memory import VLLM_LARGEST_BATCH

OBJECT_STORE = "object store"
ANSWERS = "answers in the driver"
STORED_ANSWERS = "answers in the object store"
#: A plan within this share of a limit, on either side, is marginal. `auto` stays clear of that if it can.
MARGIN = 0.1


@dataclass(frozen=True, eq=False)
class Site:
    """Host memory, or a GPU, on each of the nodes that are alike and hold the same workers."""

    place: Place
    nodes: tuple[int, ...]
    #: Workers of each model.
    residents: Mapping[str, int]
    #: Its total bytes, and those that a job may take.
    size: float
    room: float
    #: What belongs to no worker.
    fixed: tuple[MemoryPart, ...] = ()
    #: Not a whole GPU, but vLLM's share of one.
    is_vllm_share: bool = False
    #: vLLM has this GPU to itself, and fills its share on purpose.
    sizes_itself: bool = False


class Load(NamedTuple):
    site: Site
    phase: str
    #: Each model's key into its `Footprint.by_phase`: the current phase, `STARTED` or `IDLE`.
    states: Mapping[str, str]
    used: float

    @property
    def share(self) -> float:
        return self.used / self.site.room

    @property
    def tightness(self) -> float:
        """The share in use, or 0 if vLLM fills the GPU on purpose and still fits."""
        return 0.0 if self.site.sizes_itself and self.share <= 1 else self.share


@dataclass(frozen=True)
class Item:
    """The bytes that one role uses for one purpose, on a node or on one of its GPUs."""

    role: str
    what: str
    size: int


def _weights_in_store(workload: Workload, conditions: Conditions) -> int:
    """The pages of Ray's object store that weights pass through: a bucket, and the one before until Ray frees it."""
    if not conditions.sync_bucket or conditions.transport != "store":
        return 0
    shape = workload.models[0].shape
    return min(conditions.width * shape.elements, 2 * conditions.largest_bucket(shape))


def _driver(workload: Workload, role: SamplerRole) -> list[MemoryPart]:
    """The driver's process, with the sampled answers that it holds in its own memory and in the object store."""
    parts = [MemoryPart("driver", overheads.DRIVER, "host")]
    if sampler := workload.sampler:
        held, reads = sampler.held, sampler.reads
        private = held.answers * held.private_bytes
        shared = held.answers * held.shared_bytes
        if not held.is_whole_call:
            in_call = min(reads.groups * reads.answers, call_size(role, role.engine, reads.answer))
            private += in_call * TEXT
            shared += in_call * SAMPLED
        parts.append(MemoryPart(ANSWERS, reads.answer * private, "host"))
        parts.append(MemoryPart(STORED_ANSWERS, reads.answer * shared, "host"))
    return parts


def object_store_bytes(workload: Workload, role: SamplerRole, conditions: Conditions) -> int:
    """The room that Ray's object store needs on the driver's node, with this sampler."""
    answers = sum(part.size for part in _driver(workload, role) if part.what == STORED_ANSWERS)
    return _weights_in_store(workload, conditions) + round(answers)


def _services(workload: Workload, conditions: Conditions) -> list[MemoryPart]:
    weights = MemoryPart(OBJECT_STORE, _weights_in_store(workload, conditions), "host")
    return [MemoryPart("Ray and the monitor", overheads.RAY_NODE, "host"), weights]


class MemoryUsage:
    """Sorts a stage's workers into sites, and adds up their footprints into each site's load in each phase."""

    def __init__(
        self,
        workload: Workload,
        cluster: Cluster,
        nodes: Sequence[NodeSpec],
        placement: Placement,
        conditions: Conditions,
    ) -> None:
        self.placement = placement
        self.moments: list[tuple[str, dict[str, str]]] = []
        self.pools: dict[str, list[str]] = {}
        devices = {model.name: getattr(cluster.roles, model.role).devices for model in workload.models}
        for model in workload.models:
            self.pools.setdefault(pool_of(cluster, model.role), []).append(model.name)
        on_node: dict[int, Counter[str]] = {0: Counter()}
        on_gpu: dict[tuple[NodeSpec, tuple[str, ...]], dict[int, None]] = {}
        for pool, names in self.pools.items():
            for index, node in enumerate(placement[pool]):
                residents = tuple(name for name in names if index < devices[name])
                on_node.setdefault(node, Counter()).update(residents)
                on_gpu.setdefault((nodes[node], residents), {})[node] = None
        alike: dict[tuple[NodeSpec, frozenset[tuple[str, int]]], list[int]] = {}
        for node, counts in sorted(on_node.items()):
            alike.setdefault((nodes[node], frozenset(counts.items())), []).append(node)
        services = _services(workload, conditions)
        sampler = cluster.roles.sampler
        if sampler.batch_size == "auto" and conditions.on_gpu:  # the search has yet to choose
            sampler = sampler.model_copy(update={"batch_size": VLLM_LARGEST_BATCH})
        self.sites: list[Site] = []
        for (spec, _), same in alike.items():
            free = spec.memory if spec.available_memory is None else spec.available_memory
            room = max(1.0, free - (1 - overheads.RAY_KILLS_AT) * spec.memory)
            driver = _driver(workload, sampler) if 0 in same else []
            self.sites.append(Site("host", tuple(same), on_node[same[0]], spec.memory, room, (*services, *driver)))
        if not conditions.on_gpu:
            return
        for (spec, residents), holders in on_gpu.items():
            free = spec.gpu_memory if spec.available_gpu_memory is None else spec.available_gpu_memory
            site = Site("device", tuple(holders), dict.fromkeys(residents, 1), spec.gpu_memory, max(1, free))
            is_vllm = residents == ("sampler",) and cluster.roles.sampler.engine == "vllm"
            self.sites.append(replace(site, sizes_itself=is_vllm))

    def _moments(self, footprints: Mapping[str, Footprint]) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield phases with the models' states. Pools run in parallel; a pool's models take turns except in sync."""
        idle = dict.fromkeys(footprints, IDLE)
        started = {name: STARTED if STARTED in each.by_phase else IDLE for name, each in footprints.items()}
        for phase in PHASES:
            queues = [[n for n in names if phase in footprints[n].by_phase] for names in self.pools.values()]
            queues = [queue for queue in queues if queue]
            if phase == SYNCING and queues:
                yield phase, {**idle, **{name: phase for queue in queues for name in queue}}
                continue
            for turn in range(max(map(len, queues), default=0)):
                working = [queue[min(turn, len(queue) - 1)] for queue in queues]
                yield phase, {**(started if phase in (LOADING, BUILDING) else idle), **dict.fromkeys(working, phase)}

    def loads(self, footprints: Mapping[str, Footprint]) -> Iterator[Load]:
        # A model has work in the same phases under every layout.
        self.moments = self.moments or list(self._moments(footprints))
        for phase, states in self.moments:
            held = {name: footprints[name].by_phase[state] for name, state in states.items()}
            for site in self.sites:
                if site.place == "device":
                    used = sum(held[name].device for name in site.residents)
                else:
                    once: dict[str, float] = {}
                    used = sum(part.size for part in site.fixed)
                    for name, count in site.residents.items():
                        used += count * held[name].host
                        once.update(held[name].once)
                    used += sum(once.values())
                yield Load(site, phase, states, used)
        sampler = footprints.get("sampler")
        if sampler and sampler.vllm_needs > (1 - MARGIN) * sampler.vllm_gets:
            nodes = next(site.nodes for site in self.sites if "sampler" in site.residents)
            share = Site("device", nodes, {"sampler": 1}, sampler.vllm_gets, sampler.vllm_gets, is_vllm_share=True)
            yield Load(share, LOADING, {"sampler": LOADING}, sampler.vllm_needs)


def itemise(load: Load, footprints: Mapping[str, Footprint]) -> list[Item]:
    """The parts that a load is the sum of, largest first."""
    site = load.site
    if site.is_vllm_share:
        row = footprints["sampler"].vllm_row
        parts = {"weights and working memory": load.used - row, "one answer's cache": row}
        return sorted((Item("sampler", what, round(size)) for what, size in parts.items()), key=lambda item: -item.size)
    sizes: dict[tuple[str, str], float] = {("node", part.what): part.size for part in site.fixed}
    once: dict[str, tuple[str, MemoryPart]] = {}
    for name, count in site.residents.items():
        for part in footprints[name].by_phase[load.states[name]].parts:
            if part.place == site.place and part.key:
                once[part.key] = name, part
            elif part.place == site.place:
                sizes[name, part.what] = sizes.get((name, part.what), 0) + count * part.size
    for name, part in once.values():
        sizes[name, part.what] = sizes.get((name, part.what), 0) + part.size
    items = (Item(role, what, round(size)) for (role, what), size in sizes.items())
    return sorted((item for item in items if item.size), key=lambda item: -item.size)
