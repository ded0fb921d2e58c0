"""Adds the workers' footprints up, for each node and each GPU in each phase."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ...config.cluster import Cluster, SamplerRole
from ...config.hardware import NodeSpec
from ..placement import Placement
from ..pools import pool_of
from ..workload import PlannedModel, Workload
from . import overheads
from .driver_memory import SAMPLED_TOKEN_BYTES, TEXT_BYTES, call_size
from .footprints import (
    BUILDING,
    IDLE,
    LOADING,
    PHASES,
    STARTED,
    SYNCING,
    Conditions,
    Footprint,
    MemoryPart,
    PhaseMemory,
    Place,
    total_size,
)
from .sampler_memory import VLLM_LARGEST_BATCH

# The labels of the items that other code looks for.
OBJECT_STORE = "object store"
ANSWERS = "answers in the driver"
STORED_ANSWERS = "answers in the object store"
ANSWER_CACHE = "one answer's cache"
#: The role of the items that belong to no worker.
NODE = "node"

#: A plan within this share of a limit, on either side, is marginal. `auto` stays clear of that if it can.
MARGIN = 0.1

#: By the model's name.
Footprints = Mapping[str, Footprint]


@dataclass(frozen=True, eq=False)
class Site:
    """A memory that can fill up: a node's host memory, or one GPU.

    One site stands for all the nodes that have the same hardware and hold the same workers.
    """

    place: Place
    nodes: tuple[int, ...]
    #: The number of workers of each model.
    residents: Mapping[str, int]
    #: Its total bytes.
    size: float
    #: The bytes that a job may take.
    room: float
    #: What belongs to no worker.
    node_parts: tuple[MemoryPart, ...] = ()
    #: Whether it is not a whole GPU, but vLLM's share of one.
    is_vllm_share: bool = False
    #: Whether vLLM has this GPU to itself, and so fills its share on purpose.
    is_filled_on_purpose: bool = False


class Load(NamedTuple):
    """The bytes that a site holds at one moment of a phase."""

    site: Site
    phase: str
    #: Each model's key into its `Footprint.by_phase`: the current phase, `STARTED` or `IDLE`.
    states: Mapping[str, str]
    used: float

    @property
    def share(self) -> float:
        """The share of the site's room that is used. Above 1 it does not fit."""
        return self.used / self.site.room

    @property
    def tightness(self) -> float:
        """The same share, or 0 if vLLM fills the GPU on purpose and still fits."""
        if self.site.is_filled_on_purpose and self.share <= 1:
            return 0.0
        return self.share


@dataclass(frozen=True)
class MemoryItem:
    """The bytes that one role uses for one purpose, on a node or on one of its GPUs."""

    role: str
    what: str
    size: int


class _OccupiedDevice(NamedTuple):
    """A GPU or a CPU worker's slot: the index of its node, and the models that have a worker on it."""

    node: int
    residents: tuple[str, ...]


class MemoryUsage:
    """Sorts a stage's workers into sites under one placement, and adds up their footprints at each site."""

    def __init__(
        self,
        workload: Workload,
        cluster: Cluster,
        nodes: Sequence[NodeSpec],
        placement: Placement,
        conditions: Conditions,
    ) -> None:
        self.placement = placement

        #: The names of the models in each pool.
        self.pools: dict[str, list[str]] = {}
        for model in workload.models:
            self.pools.setdefault(pool_of(cluster, model.role), []).append(model.name)

        devices = self._count_devices(workload, cluster)
        self.sites = _host_sites(devices, workload, cluster, nodes, conditions)
        if conditions.on_gpu:
            self.sites += _gpu_sites(devices, cluster, nodes)

        self._moments: list[tuple[str, dict[str, str]]] = []

    def _count_devices(self, workload: Workload, cluster: Cluster) -> Counter[_OccupiedDevice]:
        """Count the devices of all pools, by their node and the models that have a worker on them."""
        device_counts = {model.name: getattr(cluster.roles, model.role).devices for model in workload.models}
        devices: Counter[_OccupiedDevice] = Counter()
        for pool, names in self.pools.items():
            for rank, node in enumerate(self.placement[pool]):
                residents = tuple(name for name in names if rank < device_counts[name])
                devices[_OccupiedDevice(node, residents)] += 1
        return devices

    def loads(self, footprints: Footprints) -> Iterator[Load]:
        """Yield the load of each site at each moment of the stage."""
        if not self._moments:  # a model has work in the same phases under every layout
            self._moments = list(self._list_moments(footprints))

        for phase, states in self._moments:
            held = {name: footprints[name].by_phase[state] for name, state in states.items()}
            for site in self.sites:
                yield Load(site, phase, states, _used_bytes(site, held))

        # vLLM also has to fit into its own share of a GPU, which is worth a site only where that is close.
        sampler = footprints.get("sampler")
        if sampler and sampler.vllm_needs > (1 - MARGIN) * sampler.vllm_gets:
            nodes = next(site.nodes for site in self.sites if "sampler" in site.residents)
            share = Site("device", nodes, {"sampler": 1}, sampler.vllm_gets, sampler.vllm_gets, is_vllm_share=True)
            yield Load(share, LOADING, {"sampler": LOADING}, sampler.vllm_needs)

    def _list_moments(self, footprints: Footprints) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield each moment of the stage as its phase and the state of each model."""
        for phase in PHASES:
            for working in self._turns(phase, footprints):
                states = {}
                for name, footprint in footprints.items():
                    if name in working:
                        states[name] = phase
                    elif phase in (LOADING, BUILDING) and STARTED in footprint.by_phase:
                        states[name] = STARTED
                    else:
                        states[name] = IDLE
                yield phase, states

    def _turns(self, phase: str, footprints: Footprints) -> list[list[str]]:
        """List the groups of models that work at the same time in a phase.

        Pools work in parallel, and the models of one pool take turns. In a weight sync, all work together.
        """
        queues = []
        for names in self.pools.values():
            queue = [name for name in names if phase in footprints[name].by_phase]
            if queue:
                queues.append(queue)
        if not queues:
            return []
        if phase == SYNCING:
            return [list(itertools.chain.from_iterable(queues))]

        turns = []
        for turn in range(max(len(queue) for queue in queues)):
            # A pool with fewer models than turns stays on its last one.
            turns.append([queue[min(turn, len(queue) - 1)] for queue in queues])
        return turns


def _used_bytes(site: Site, held: Mapping[str, PhaseMemory]) -> float:
    """Add up what a site's residents hold."""
    if site.place == "device":
        return sum([held[name].device for name in site.residents])

    used = total_size(site.node_parts)
    shared: dict[str, float] = {}
    for name, workers in site.residents.items():
        used += workers * held[name].host
        shared.update(held[name].shared)
    return used + sum(shared.values())


def _host_sites(
    devices: Counter[_OccupiedDevice],
    workload: Workload,
    cluster: Cluster,
    nodes: Sequence[NodeSpec],
    conditions: Conditions,
) -> list[Site]:
    """Make a site for the host memory of each set of nodes that are alike and hold the same workers."""
    # The first node has the driver, even if it has no worker.
    workers_on_node: dict[int, Counter[str]] = defaultdict(Counter, {0: Counter()})
    for device, count in devices.items():
        for name in device.residents:
            workers_on_node[device.node][name] += count

    alike_nodes = defaultdict(list)
    for node, workers in sorted(workers_on_node.items()):
        alike_nodes[nodes[node], frozenset(workers.items())].append(node)

    services = [
        MemoryPart("Ray and the monitor", overheads.RAY_NODE, "host"),
        MemoryPart(OBJECT_STORE, _weights_in_object_store(workload, conditions), "host"),
    ]
    sampler = cluster.roles.sampler
    if sampler.batch_size == "auto" and conditions.on_gpu:  # the search has yet to choose
        sampler = sampler.model_copy(update={"batch_size": VLLM_LARGEST_BATCH})

    sites = []
    for (spec, _), indices in alike_nodes.items():
        free = spec.memory if spec.available_memory is None else spec.available_memory
        kept_free_by_ray = (1 - overheads.RAY_KILLS_AT) * spec.memory
        room = max(1.0, free - kept_free_by_ray)

        node_parts = list(services)
        if 0 in indices:
            node_parts += _driver_parts(workload, sampler)
        sites.append(Site("host", tuple(indices), workers_on_node[indices[0]], spec.memory, room, tuple(node_parts)))
    return sites


def _gpu_sites(devices: Counter[_OccupiedDevice], cluster: Cluster, nodes: Sequence[NodeSpec]) -> list[Site]:
    """Make a site for each set of GPUs that are alike and hold the same models."""
    nodes_of_alike_gpus = defaultdict(list)
    for device in devices:
        nodes_of_alike_gpus[nodes[device.node], device.residents].append(device.node)

    sites = []
    for (spec, residents), indices in nodes_of_alike_gpus.items():
        free = spec.gpu_memory if spec.available_gpu_memory is None else spec.available_gpu_memory
        site = Site(
            "device",
            tuple(indices),
            dict.fromkeys(residents, 1),
            size=spec.gpu_memory,
            room=max(1, free),
            is_filled_on_purpose=residents == ("sampler",) and cluster.roles.sampler.engine == "vllm",
        )
        sites.append(site)
    return sites


def _weights_in_object_store(workload: Workload, conditions: Conditions) -> int:
    """Count the bytes of Ray's object store that a sync uses: a bucket, and the one before it until Ray frees that."""
    if not conditions.sync_bucket or conditions.transport != "store":
        return 0
    shape = workload.models[0].shape
    return min(conditions.model_bytes(shape), 2 * conditions.largest_bucket(shape))


def _answer_bytes(sampler: PlannedModel, role: SamplerRole) -> tuple[float, float]:
    """Return the bytes of sampled answers in the driver's own memory, and those in the object store."""
    held = sampler.held
    batch = sampler.reads
    private_per_position = held.answers * held.private_bytes
    shared_per_position = held.answers * held.shared_bytes

    if not held.includes_current_call:
        in_call = min(batch.groups * batch.answers, call_size(role, role.engine, batch.longest_answer))
        private_per_position += in_call * TEXT_BYTES
        shared_per_position += in_call * SAMPLED_TOKEN_BYTES

    return batch.longest_answer * private_per_position, batch.longest_answer * shared_per_position


def _driver_parts(workload: Workload, role: SamplerRole) -> list[MemoryPart]:
    """Return the driver's process, and the sampled answers that it holds."""
    parts = [MemoryPart("driver", overheads.DRIVER, "host")]
    if workload.sampler:
        private, shared = _answer_bytes(workload.sampler, role)
        parts.append(MemoryPart(ANSWERS, private, "host"))
        parts.append(MemoryPart(STORED_ANSWERS, shared, "host"))
    return parts


def object_store_bytes(workload: Workload, role: SamplerRole, conditions: Conditions) -> int:
    """Return the room that Ray's object store needs on the driver's node, given the sampler's settings."""
    size = _weights_in_object_store(workload, conditions)
    if workload.sampler:
        _, answers = _answer_bytes(workload.sampler, role)
        size += round(answers)
    return size


def itemise(load: Load, footprints: Footprints) -> list[MemoryItem]:
    """List the items that a load is the sum of, largest first."""
    if load.site.is_vllm_share:
        answer_cache = footprints["sampler"].vllm_answer_cache
        items = [
            MemoryItem("sampler", "weights and working memory", round(load.used - answer_cache)),
            MemoryItem("sampler", ANSWER_CACHE, round(answer_cache)),
        ]
    else:
        items = _site_items(load, footprints)
    return sorted(items, key=lambda item: -item.size)


def _site_items(load: Load, footprints: Footprints) -> list[MemoryItem]:
    """Sum the parts at a node or a GPU by role and purpose."""
    site = load.site
    sizes: dict[tuple[str, str], float] = defaultdict(int)
    for part in site.node_parts:
        sizes[NODE, part.what] = part.size

    shared_parts: dict[str, tuple[str, MemoryPart]] = {}
    for name, workers in site.residents.items():
        for part in footprints[name].by_phase[load.states[name]].parts:
            if part.place != site.place:
                continue
            if part.shared_key:
                shared_parts[part.shared_key] = (name, part)
            else:
                sizes[name, part.what] += workers * part.size
    for name, part in shared_parts.values():
        sizes[name, part.what] += part.size

    items = [MemoryItem(role, what, round(size)) for (role, what), size in sizes.items()]
    return [item for item in items if item.size]
