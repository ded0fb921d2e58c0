"""Reserves each pool's devices on the cluster, as one Ray placement group that is granted whole or not at all."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..diagnostics.diagnosis import StageFailure, make_diagnosis
from ..planner.pools import require_room
from .nodes import living_nodes

#: How long Ray may take to place the devices before that counts as waiting for another program.
PLACEMENT_SECONDS = 5.0

#: For each pool, the id of each device's node, in rank order.
NodeIds = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Slot:
    """One reserved device: a GPU, or a share of a node's cores."""

    reservation: PlacementGroup
    bundle: int
    node: str
    address: str
    gpu: str | None
    threads: int

    @property
    def strategy(self) -> PlacementGroupSchedulingStrategy:
        """Return the scheduling strategy that puts an actor on this device."""
        return PlacementGroupSchedulingStrategy(self.reservation, self.bundle)


def reserve(
    sizes: Mapping[str, int], node_ids: NodeIds | None, on_wait: Callable[[str], None]
) -> dict[str, list[Slot]]:
    """Reserve each pool's devices on the planned nodes, or on this node if there are no `node_ids`.

    `sizes` gives the number of devices of each pool. Raises an `InputError` if the cluster does not have so many.
    While a program outside the queue holds them, this waits, and keeps calling `on_wait` with the reason.
    """
    resources = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    gpus = int(sum(node.get("GPU", 0) for node in resources.values()))
    cores = int(sum(node.get("CPU", 0) for node in resources.values()))
    require_room(sizes, gpus, cores)

    if not node_ids:
        this_node = ray.get_runtime_context().get_node_id()
        node_ids = {pool: [this_node] * size for pool, size in sizes.items()}

    slots_per_node: Counter[str] = Counter()
    for pool in sizes:
        slots_per_node.update(node_ids[pool])
    cores_per_slot = {node: resources.get(node, {}).get("CPU", 1) / count for node, count in slots_per_node.items()}

    nodes = [node for pool in sizes for node in node_ids[pool]]
    group = _request_group(nodes, cores_per_slot, uses_gpus=gpus > 0)
    try:
        _wait_until_placed(group, nodes, "GPU" if gpus else "CPU", on_wait)
        locate = ray.remote(num_cpus=0, num_gpus=1 if gpus else 0)(_address_and_gpu)
        slots = iter(_slots_of(group, nodes, cores_per_slot, locate))
    except BaseException:
        ray.util.remove_placement_group(group)
        raise
    return {pool: [next(slots) for _ in node_ids[pool]] for pool in sizes}


def _request_group(nodes: Sequence[str], cores_per_slot: Mapping[str, float], uses_gpus: bool) -> PlacementGroup:
    """Ask Ray for a placement group with one bundle on each entry of `nodes`."""
    bundles: list[dict[str, float]] = []
    for node in nodes:
        if uses_gpus:
            bundles.append({"GPU": 1})
        else:
            # Rounded down, so that a node's shares never add up to more than it has.
            bundles.append({"CPU": int(100 * cores_per_slot[node]) / 100})

    selectors = [{"ray.io/node-id": node} for node in nodes]
    return placement_group(bundles, bundle_label_selector=selectors)


def _wait_until_placed(group: PlacementGroup, nodes: Sequence[str], kind: str, on_wait: Callable[[str], None]) -> None:
    """Wait for Ray to place the group. Raises if one of its nodes is lost, since it could never be placed then."""
    ready = group.ready()
    while not ray.wait([ready], timeout=PLACEMENT_SECONDS)[0]:  # unlike the group's own `wait`, this heeds signals
        if not set(nodes) <= living_nodes():
            raise StageFailure(make_diagnosis("node_lost", "A node was lost before its workers had started.", []))
        wanted = sum(bundle[kind] for bundle in group.bundle_specs)
        on_wait(f"It needs {wanted:g} of the cluster's {kind}s, and other programs on the Ray cluster hold them.")


def _address_and_gpu() -> tuple[str, str | None]:
    """Return the address of the node that runs this task, and the id of the task's GPU if it has one."""
    gpu_ids = ray.get_gpu_ids()
    gpu = str(gpu_ids[0]) if gpu_ids else None
    return ray.util.get_node_ip_address(), gpu


def _slots_of(
    group: PlacementGroup, nodes: Sequence[str], cores_per_slot: Mapping[str, float], locate: Any
) -> list[Slot]:
    """Make a slot for each bundle of a group. The task `locate` runs in each, to learn its address and its GPU."""
    references = []
    for bundle in range(len(nodes)):
        in_bundle = PlacementGroupSchedulingStrategy(group, bundle)
        references.append(locate.options(scheduling_strategy=in_bundle).remote())
    locations = ray.get(references, timeout=120)

    slots = []
    for bundle, node in enumerate(nodes):
        address, gpu = locations[bundle]
        threads = max(1, int(cores_per_slot[node]))
        slots.append(Slot(group, bundle, node, address, gpu, threads))
    return slots
