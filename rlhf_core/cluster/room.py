"""Counts how many jobs like a given one have room side by side."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path

from ..config.files import Settings
from ..planner.model_uses import StageModels
from ..planner.occupancy import NodeShare, NodeState, find_room, grants_of, idle_specs, shares_of
from ..planner.plan import plan_stages
from ..runtime.tickets import Grant
from .hardware import RayCluster, ThisMachine
from .session import connect
from .turns import Hardware


def jobs_side_by_side(root: Path, settings: Settings, stages: Sequence[StageModels]) -> int:
    """Count the jobs with these settings that can run these stages at once, when no other job runs. It is at least 1.

    It is safe to start more, since they wait their turn. A role on `workers: auto` takes all GPUs, and a job without
    GPUs computes on all the cores of its nodes, so each of those leaves no room beside it.
    """
    with ExitStack() as cleanup:
        hardware: Hardware = ThisMachine()
        if settings.cluster.ray_address != "local":
            cleanup.enter_context(connect(settings.cluster, 0))
            hardware = RayCluster(check_nodes=lambda: None)
        grants = grants_of(hardware.board.tickets())
        nodes = hardware.measure(grants)

    specs = idle_specs(nodes, grants)
    idle_nodes = []
    for node, spec in zip(nodes, specs, strict=True):
        gpus = dict.fromkeys(node.gpus, spec.available_gpu_memory or spec.gpu_memory)
        idle_nodes.append(NodeState(node.id, spec, gpus, cores=node.cores or 1))

    plans = plan_stages(root, settings, stages, specs)
    counts = [count_copies(shares_of(plan.forecast, idle_nodes), idle_nodes) for plan in plans if plan.placement]
    return max(1, min(counts, default=1))


def count_copies(shares: Mapping[int, NodeShare], nodes: Sequence[NodeState]) -> int:
    """Count how many times `shares`, of which at least one has devices, fit on the nodes."""
    grants: list[Grant] = []
    count = 0
    while True:
        room = find_room(shares, nodes, grants)
        if isinstance(room, str):
            return count
        grants += room.values()
        count += 1
