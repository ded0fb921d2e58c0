"""Reserves each pool's devices on the cluster, as one Ray placement group per pool."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray.util.placement_group import PlacementGroup, placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..errors import InputError
from ..planner.pools import require_room, too_few_devices_message

#: How long to wait for other jobs to free the devices.
PLACEMENT_SECONDS = 20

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


def reserve(sizes: Mapping[str, int], node_ids: NodeIds | None) -> dict[str, list[Slot]]:
    """Reserve each pool's devices on the planned nodes, or on this node if there are no `node_ids`.

    `sizes` gives the number of devices of each pool. Raises an `InputError` if the cluster does not have them free.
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

    groups = {pool: _request_group(node_ids[pool], cores_per_slot, uses_gpus=gpus > 0) for pool in sizes}
    if not _wait_until_placed(groups):
        shortage = _describe_shortage(gpus, cores)
        for group in groups.values():
            ray.util.remove_placement_group(group)
        raise InputError(too_few_devices_message(sizes, gpus, shortage))

    locate = ray.remote(num_cpus=0, num_gpus=1 if gpus else 0)(_address_and_gpu)
    return {pool: _slots_of(group, node_ids[pool], cores_per_slot, locate) for pool, group in groups.items()}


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


def _wait_until_placed(groups: Mapping[str, PlacementGroup]) -> bool:
    """Return whether Ray places all groups in time."""
    deadline = time.monotonic() + PLACEMENT_SECONDS
    for group in groups.values():
        seconds_left = max(0.1, deadline - time.monotonic())
        if not group.wait(seconds_left):
            return False
    return True


def _describe_shortage(gpus: int, cores: int) -> str:
    kind = "GPU" if gpus else "CPU"
    free = ray.available_resources().get(kind, 0)
    return f"other jobs leave {free:g} of the cluster's {gpus or cores} {kind}s"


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
