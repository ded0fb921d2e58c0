"""The two kinds of hardware that jobs queue for: this machine, and an existing Ray cluster."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup, placement_group

from ..config.hardware import NodeSpec
from ..planner.occupancy import NodeShare, NodeState, left_by_hosts, measure_this_machine
from ..runtime.events import Reporter
from ..runtime.patches import ray_internals
from ..runtime.tickets import Board, FolderBoard, Grant, Ticket, parse_ticket
from .nodes import measure_nodes, working_nodes

#: The part of Ray's key-value store that holds the tickets.
NAMESPACE = "rlhf-queue"
#: The least time between two measurements of a cluster's memory, each of which starts a task on every node.
MEASURE_SECONDS = 5.0
#: How long Ray's figures of free resources take to show that a placement group has gone.
REFRESH_SECONDS = 5.0


class ThisMachine:
    """A machine on which each job starts a private Ray. Jobs divide its GPUs and memory, and share its cores."""

    def __init__(self, usable_gpus: int | None = None) -> None:
        self.board: Board = FolderBoard()
        self.usable_gpus = usable_gpus

    def measure(self, grants: Sequence[Grant]) -> list[NodeState]:
        """Measure the machine, without what `rlhf host` keeps of it."""
        return [left_by_hosts(measure_this_machine(self.usable_gpus), self.board.tickets())]

    def ask_for(self, shares: Sequence[NodeShare]) -> None:
        """Do nothing, because a machine cannot grow."""


class RayBoard:
    """The board of a Ray cluster, in its head's key-value store. A ticket lives as long as its driver's Ray job."""

    def post(self, ticket: Ticket) -> None:
        """Add or replace one of this process's tickets."""
        ray_internals.store_value(NAMESPACE, self._key(ticket), ticket.model_dump_json().encode())

    def remove(self, ticket: Ticket) -> None:
        """Take one of this process's tickets down. If the cluster is gone, so is the ticket."""
        with suppress(RayError):
            ray_internals.delete_value(NAMESPACE, self._key(ticket))

    def tickets(self) -> list[Ticket]:
        """Return the tickets of all living jobs, and delete those of dead ones."""
        stored = ray_internals.stored_values(NAMESPACE)
        living_jobs = ray_internals.living_jobs()  # second, so that it has every job that has posted

        tickets = []
        for key, value in stored.items():
            if key.partition("/")[0] in living_jobs:
                tickets.append(parse_ticket(value))
            else:
                ray_internals.delete_value(NAMESPACE, key)
        return [ticket for ticket in tickets if ticket]

    @staticmethod
    def _key(ticket: Ticket) -> str:
        return f"{ray.get_runtime_context().get_job_id()}/{ticket.id}"


class RayCluster:
    """The Ray cluster that this process has joined. `check_nodes` raises if a node cannot run the job."""

    def __init__(self, check_nodes: Callable[[], object]) -> None:
        self.board: Board = RayBoard()
        self.check_nodes = check_nodes
        self._measured: dict[str, NodeState] = {}
        self._measured_at = 0.0
        #: A placement group that only shows an autoscaler what is missing.
        self._request: PlacementGroup | None = None
        self._next_request_at = 0.0

    def measure(self, grants: Sequence[Grant]) -> list[NodeState]:
        """Measure the nodes, and find what Ray has given to programs other than the jobs that hold `grants`."""
        # Once the request is placed, it holds the very devices that this job is waiting for.
        if self._request and ray.util.placement_group_table(self._request)["state"] == "CREATED":
            self._withdraw_request()

        nodes = working_nodes()
        has_new_nodes = not nodes or any(node["NodeID"] not in self._measured for node in nodes)
        if has_new_nodes:
            self.check_nodes()
        if has_new_nodes or time.monotonic() - self._measured_at >= MEASURE_SECONDS:
            self._measured = measure_nodes(nodes)
            self._measured_at = time.monotonic()

        free = ray_internals.free_resources()
        has_gpus = any("GPU" in node["Resources"] for node in nodes)
        states = []
        for node in nodes:
            node_id = node["NodeID"]
            if node_id not in self._measured:
                continue
            held = [grant for grant in grants if grant.node == node_id]
            measured = self._measured[node_id]
            free_here: dict[str, float] = free.get(node_id) or node["Resources"]
            if has_gpus:
                states.append(gpu_node(node_id, measured, node["Resources"].get("GPU", 0), free_here, held))
            else:
                states.append(_cpu_node(node_id, measured.spec, node["Resources"]["CPU"], free_here, held))
        return states

    def ask_for(self, shares: Sequence[NodeShare]) -> None:
        """Keep a placement group of this shape pending, since that is what makes an autoscaler add nodes."""
        bundles = [{"GPU": share.gpus, "CPU": share.cores} for share in shares if share.gpus or share.cores]
        if not bundles:
            self._withdraw_request()
        elif self._request is None and time.monotonic() >= self._next_request_at:
            self._request = placement_group(bundles, strategy="STRICT_SPREAD")

    def _withdraw_request(self) -> None:
        if self._request is None:
            return
        with suppress(RayError):  # the cluster is gone
            ray.util.remove_placement_group(self._request)
        self._request = None
        self._next_request_at = time.monotonic() + REFRESH_SECONDS


def gpu_node(
    node_id: str, measured: NodeState, offered: float, free: dict[str, float], held: Sequence[Grant]
) -> NodeState:
    """Describe a node of a cluster with GPUs.

    Ray chooses which GPUs a job gets, so the ids here only count them. The fullest GPUs are taken to be those in use.
    """
    ids = [f"{node_id}/{index}" for index in range(int(offered))]
    held_ids = {gpu for grant in held for gpu in grant.gpus}
    unheld_ids = [gpu for gpu in ids if gpu not in held_ids]
    outside_ids = unheld_ids[int(free.get("GPU", 0)) :]

    gpus = dict.fromkeys(ids, measured.spec.gpu_memory)
    emptiest_first = sorted(measured.gpus.values(), reverse=True)
    gpus.update(zip(unheld_ids, emptiest_first, strict=False))
    spec = measured.spec.model_copy(update={"gpus": len(ids)})
    return NodeState(node_id, spec, gpus, outside_gpus=frozenset(outside_ids))


def _cpu_node(node_id: str, spec: NodeSpec, cores: float, free: dict[str, float], held: Sequence[Grant]) -> NodeState:
    """Describe a node of a cluster without GPUs."""
    outside_cores = cores - free.get("CPU", 0) - sum(grant.cores for grant in held)
    spec = spec.model_copy(update={"gpus": 0})
    return NodeState(node_id, spec, cores=cores, outside_cores=max(0.0, round(outside_cores, 2)))


def _gpus_present() -> float:
    return sum(node["Resources"].get("GPU", 0) for node in working_nodes())


def await_scaling(gpus: int, seconds: float, report: Reporter) -> None:
    """Have an autoscaler grow the cluster to `gpus` GPUs, if it has fewer and may grow so far. Wait up to `seconds`."""
    if not _gpus_present() < gpus <= ray_internals.most_gpus_by_autoscaling():
        return

    report.phase(f"waiting for the autoscaler to bring the cluster to {gpus} GPUs", 1, "steps")
    deadline = time.monotonic() + seconds
    request = placement_group([{"GPU": 1}] * gpus)
    try:
        while _gpus_present() < gpus and time.monotonic() < deadline:
            time.sleep(1)
    finally:
        ray.util.remove_placement_group(request)
    report.advance()
