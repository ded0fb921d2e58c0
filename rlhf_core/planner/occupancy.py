"""Says what other jobs leave of each node, what the node would offer without them, and where a job has room.

A job is planned for idle nodes, so its layout and the verdict on it do not depend on who else is running.
"""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from ..config.hardware import NodeSpec
from ..runtime.host_memory import host_memory, memory_scope
from ..runtime.tickets import FolderBoard, Grant, Shortage, Ticket
from .measure.hardware import visible_devices
from .memory.overheads import RAY_KILLS_AT
from .search.forecast import Forecast

#: Readings of free memory waver by less than this share.
_JITTER = 0.01


@dataclass(frozen=True)
class NodeShare:
    """What a job needs on one node."""

    gpus: int = 0
    #: Without GPUs, a job's workers on a Ray cluster reserve all the cores of their node.
    cores: float = 0.0
    host_bytes: int = 0
    #: On each of its GPUs.
    gpu_bytes: int = 0


@dataclass(frozen=True)
class NodeState:
    """One node as it was measured."""

    id: str
    spec: NodeSpec
    #: The free bytes of each of its GPUs, by an id that all jobs agree on.
    gpus: Mapping[str, int] = field(default_factory=dict)
    #: The cores that jobs reserve. A machine whose jobs each start a private Ray has none, since they share its cores.
    cores: float = 0.0
    #: What Ray has given to programs that are not in the queue.
    outside_gpus: frozenset[str] = frozenset()
    outside_cores: float = 0.0

    @property
    def devices(self) -> frozenset[str]:
        """The ids of what jobs compete for here: its GPUs, or else the node itself if its cores are reserved."""
        if self.cores and not self.gpus:
            return frozenset([self.id])
        return frozenset(self.gpus)


def grants_of(tickets: Iterable[Ticket]) -> list[Grant]:
    """List all that these jobs hold."""
    return [grant for ticket in tickets for grant in ticket.grants]


class Occupancy:
    """One node, and what the jobs of the queue hold of it."""

    def __init__(self, node: NodeState, grants: Sequence[Grant]) -> None:
        self.node = node
        self.grants = [grant for grant in grants if grant.node == node.id]
        self.held_bytes = sum(grant.host_bytes for grant in self.grants)
        self.has_free_cores = not node.outside_cores and not any(grant.cores for grant in self.grants)

        # Jobs under different memory limits count as different nodes, and may still see the same GPUs.
        taken = node.outside_gpus.union(*(grant.gpus for grant in grants))
        self.free_gpus = {gpu: free for gpu, free in node.gpus.items() if gpu not in taken}

    @property
    def idle_spec(self) -> NodeSpec:
        """The node's hardware, with the memory that will be free once the other jobs have ended."""
        update = {"available_memory": self._idle_host_bytes(), "available_gpu_memory": self._idle_gpu_bytes()}
        return self.node.spec.model_copy(update=update)

    def shortage(self, share: NodeShare) -> Shortage | None:
        """Say what the node is short of for this share. Return None if it has room now."""
        if len(self.free_gpus) < share.gpus:
            return "devices"
        if share.cores and not (self.node.cores and self.has_free_cores):
            return "devices"
        if len(self._usable_gpus(share)) < share.gpus or self._free_host_bytes() < (1 - _JITTER) * share.host_bytes:
            return "memory"
        return None

    def grant(self, share: NodeShare) -> Grant:
        """Return the grant that gives a job this share of the node."""
        return Grant(
            node=self.node.id,
            gpus=tuple(self._usable_gpus(share)[: share.gpus]),
            cores=self.node.cores if share.cores else 0.0,
            host_bytes=share.host_bytes,
            idle_host_bytes=self._idle_host_bytes(),
            idle_gpu_bytes=self._idle_gpu_bytes(),
        )

    def _usable_gpus(self, share: NodeShare) -> list[str]:
        return [gpu for gpu, free in self.free_gpus.items() if max(1, free) >= (1 - _JITTER) * share.gpu_bytes]

    def _measured_host_bytes(self) -> int:
        spec = self.node.spec
        if spec.available_memory is None:
            return spec.memory
        return spec.available_memory

    def _idle_host_bytes(self) -> int:
        """Go by what the first of the running jobs found, unless more has gone since than they all may take."""
        total = self.node.spec.memory
        if self.node.outside_gpus or self.node.outside_cores:
            return total  # Ray does not say how much memory those programs take

        measured = self._measured_host_bytes()
        found_by_jobs = max((grant.idle_host_bytes for grant in self.grants), default=0)
        return max(measured, min(found_by_jobs, measured + self.held_bytes, total))

    def _idle_gpu_bytes(self) -> int | None:
        if self.free_gpus:
            return min(self.free_gpus.values())
        return min((grant.idle_gpu_bytes for grant in self.grants if grant.idle_gpu_bytes), default=None)

    def _free_host_bytes(self) -> float:
        """Count what a new job may take. A running job keeps its planned peak, whether or not it has reached it."""
        unpromised = self._idle_host_bytes() - self.held_bytes
        kept_free_by_ray = (1 - RAY_KILLS_AT) * self.node.spec.memory
        return max(1.0, min(self._measured_host_bytes(), unpromised) - kept_free_by_ray)


def idle_specs(nodes: Sequence[NodeState], grants: Sequence[Grant]) -> list[NodeSpec]:
    """Describe the nodes as they will be once the jobs that hold `grants` have ended."""
    return [Occupancy(node, grants).idle_spec for node in nodes]


def shares_of(forecast: Forecast, nodes: Sequence[NodeState]) -> dict[int, NodeShare]:
    """Return what a planned stage needs of each node that it uses, by the node's index in the plan."""
    peaks: dict[tuple[int, str], int] = {}
    for load in forecast.loads:
        site = load.site
        if site.is_vllm_share:
            continue
        used = load.used
        if site.place == "host" and forecast.saves_in_background:
            used += forecast.checkpoint_copy(site)
        # A stage that starts although it does not fit must not wait for more than there is.
        used = min(used, site.room)
        for index in site.nodes:
            peaks[index, site.place] = max(peaks.get((index, site.place), 0), int(used))

    devices = [index for indices in forecast.placement.values() for index in indices]
    shares = {}
    for index in sorted({index for index, _ in peaks}):
        host_bytes = peaks.get((index, "host"), 0)
        if index not in devices:
            shares[index] = NodeShare(host_bytes=host_bytes)
        elif nodes[index].gpus:
            shares[index] = NodeShare(devices.count(index), 0.0, host_bytes, peaks.get((index, "device"), 0))
        else:
            shares[index] = NodeShare(cores=nodes[index].cores, host_bytes=host_bytes)
    return shares


def find_room(
    shares: Mapping[int, NodeShare], nodes: Sequence[NodeState], grants: Sequence[Grant]
) -> dict[int, Grant] | Shortage:
    """Give each share a node of its own, or say what is short. The planned nodes are tried first."""
    occupancies = [Occupancy(node, grants) for node in nodes]
    shortages = {index: [node.shortage(share) for node in occupancies] for index, share in shares.items()}

    share_on_node = _match(shortages, tolerated=(None,))
    if share_on_node is not None:
        return {index: occupancies[node].grant(shares[index]) for node, index in share_on_node.items()}
    if _match(shortages, tolerated=(None, "memory")) is None:
        return "devices"
    return "memory"


def _match(
    shortages: Mapping[int, Sequence[Shortage | None]], tolerated: Sequence[Shortage | None]
) -> dict[int, int] | None:
    """Match shares to nodes by augmenting paths, and return each used node's share. None means that it cannot be."""
    share_on_node: dict[int, int] = {}

    def place(share: int, tried: set[int]) -> bool:
        options = [node for node, shortage in enumerate(shortages[share]) if shortage in tolerated]
        for node in sorted(options, key=lambda node: (node in share_on_node, node != share)):
            if node in tried:
                continue
            tried.add(node)
            if node not in share_on_node or place(share_on_node[node], tried):
                share_on_node[node] = share
                return True
        return False

    if all(place(share, set()) for share in shortages):
        return share_on_node
    return None


def measure_this_machine(gpu_limit: int | None = None) -> NodeState:
    """Measure the machine that this process runs on, with at most `gpu_limit` of its visible GPUs."""
    memory, available_memory = host_memory()
    gpus = visible_devices()[:gpu_limit]
    spec = NodeSpec(
        gpus=len(gpus),
        gpu_memory=min((gpu.total_bytes for gpu in gpus), default=0),
        memory=memory,
        available_memory=available_memory,
    )
    return NodeState(memory_scope(), spec, {gpu.uuid: gpu.free_bytes for gpu in gpus})


def left_by_hosts(node: NodeState, tickets: Iterable[Ticket]) -> NodeState:
    """Take the GPUs that `rlhf host` keeps out of a node. If it is on all of them, take out only its memory."""
    kept: Counter[str] = Counter()
    for ticket in tickets:
        kept.update(ticket.kept_gpus)

    gpus = {gpu: free for gpu, free in node.gpus.items() if gpu not in kept}
    if not gpus:
        gpus = {gpu: max(1, min(free, node.spec.gpu_memory - kept[gpu])) for gpu, free in node.gpus.items()}
    return replace(node, spec=node.spec.model_copy(update={"gpus": len(gpus)}), gpus=gpus)


def idle_machine() -> NodeSpec:
    """Describe this machine as it will be once the jobs that run on it now have ended."""
    tickets = FolderBoard().tickets()
    return Occupancy(left_by_hosts(measure_this_machine(), tickets), grants_of(tickets)).idle_spec
