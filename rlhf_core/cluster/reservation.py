"""Reserving each pool's devices on the cluster."""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import ray
from ray.util.placement_group import PlacementGroup, placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from ..errors import InputError
from ..planner.pools import refusal, require_room

#: How long a placement that the cluster could hold may wait for others to let go of it.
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
        return PlacementGroupSchedulingStrategy(self.reservation, self.bundle)


def _where() -> tuple[str, str | None]:
    gpus = ray.get_gpu_ids()
    return ray.util.get_node_ip_address(), str(gpus[0]) if gpus else None


def reserve(sizes: Mapping[str, int], node_ids: NodeIds | None) -> dict[str, list[Slot]]:
    """Reserve each pool's devices on the planned nodes, or with no `node_ids` on this one. Raises if it cannot."""
    nodes = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    gpus, cores = (int(sum(node.get(kind, 0) for node in nodes.values())) for kind in ("GPU", "CPU"))
    require_room(sizes, gpus, cores)
    node_ids = node_ids or {pool: [ray.get_runtime_context().get_node_id()] * size for pool, size in sizes.items()}
    slots_per_node = Counter(node for pool in sizes for node in node_ids[pool])
    share = {node: nodes.get(node, {}).get("CPU", 1) / count for node, count in slots_per_node.items()}
    groups = {
        pool: placement_group(
            [{"GPU": 1} if gpus else {"CPU": int(100 * share[node]) / 100} for node in node_ids[pool]],
            bundle_label_selector=[{"ray.io/node-id": node} for node in node_ids[pool]],
        )
        for pool in sizes
    }
    deadline = time.monotonic() + PLACEMENT_SECONDS
    if not all(group.wait(max(0.1, deadline - time.monotonic())) for group in groups.values()):
        kind = "GPU" if gpus else "CPU"
        free = f"other jobs leave {ray.available_resources().get(kind, 0):g} of the cluster's {gpus or cores} {kind}s"
        for group in groups.values():
            ray.util.remove_placement_group(group)
        raise InputError(refusal(sizes, gpus, free))
    where = ray.remote(num_cpus=0, num_gpus=1 if gpus else 0)(_where)
    slots = {}
    for pool, group in groups.items():
        strategies = [PlacementGroupSchedulingStrategy(group, index) for index in range(len(node_ids[pool]))]
        places = ray.get([where.options(scheduling_strategy=each).remote() for each in strategies], timeout=120)
        slots[pool] = [
            Slot(group, index, node, address, gpu, max(1, int(share[node])))
            for index, (node, (address, gpu)) in enumerate(zip(node_ids[pool], places, strict=True))
        ]
    return slots
