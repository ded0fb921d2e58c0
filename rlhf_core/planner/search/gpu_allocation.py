"""Divides a cluster's GPUs among a stage's roles, where `workers` and `tensor_parallel` are on `auto`."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ...config.cluster import Cluster
from ...config.hardware import NodeSpec
from ...errors import InputError
from ..measure.model_shape import ModelShape
from ..pools import pool_of, pool_sizes
from ..workload import PlannedModel, Workload

#: Says how large a claim a model has on the GPUs.
Weigh = Callable[[PlannedModel], float]


@dataclass(frozen=True)
class GpuAllocation:
    """One way to give the roles their workers."""

    #: The settings, with each role's workers resolved.
    cluster: Cluster
    #: The rough share that this way adds to a step's time.
    cost: float = 0.0


def _weigh_by_work(model: PlannedModel) -> float:
    """Weigh a model by the time that it takes for a token."""
    forward = model.shape.elements
    if model.kind == "sampler":
        return 4 * forward
    if model.learns:
        backward = 2 * forward
        return forward + backward
    return forward


def _weigh_by_memory(model: PlannedModel) -> float:
    """Weigh a model by its 16-bit weights, with a sampler's cache or a learner's gradients and optimiser."""
    weights = 2 * model.shape.elements
    if model.kind == "sampler":
        return 2 * weights
    # Gradients take a third as much again as a checkpoint's three fp32 numbers.
    gradients_and_optimiser = 4 / 3 * model.checkpoint_bytes
    return weights + gradients_and_optimiser


#: The ways to divide GPUs among pools, each with its cost.
_DIVISIONS: dict[Weigh, float] = {_weigh_by_work: 0.0, _weigh_by_memory: 0.2}
#: The cost of leaving all GPUs idle. Each idle GPU costs its share of this.
_IDLE_COST = 4.0
#: The cost of engines that reach beyond the policy's GPUs in its pool, where weights have no direct way to them.
_OUTGROWING_COST = 10.0


def gpu_allocations(cluster: Cluster, workload: Workload, nodes: Sequence[NodeSpec]) -> Iterator[GpuAllocation]:
    """Yield the ways to give the stage's roles their workers. Without GPUs, a role on `auto` has one."""
    _require_possible_engines(cluster, workload)
    gpus = gpu_count(nodes)
    if not gpus:
        workers = {role: {"workers": getattr(cluster.roles, role).worker_count} for role in workload.roles}
        yield GpuAllocation(cluster.with_roles(workers))
        return

    seen = []
    for engine_size in _engine_sizes(cluster, workload, nodes):
        with_engines = cluster
        if workload.sampler:
            with_engines = cluster.with_roles({"sampler": {"tensor_parallel": engine_size}})

        for weigh, division_cost in _DIVISIONS.items():
            resolved = _resolve_workers(with_engines, workload, gpus, weigh)
            if resolved not in seen:
                seen.append(resolved)
                yield GpuAllocation(resolved, division_cost + _cost_of_waste(resolved, workload, nodes))


def gpu_count(nodes: Sequence[NodeSpec]) -> int:
    """Count the GPUs of all nodes."""
    return sum(node.count * node.gpus for node in nodes)


def idle_gpus(cluster: Cluster, workload: Workload, nodes: Sequence[NodeSpec]) -> int:
    """Count the GPUs that have no worker of this stage."""
    in_pools = sum(pool_sizes(cluster, workload.roles).values())
    return max(0, gpu_count(nodes) - in_pools)


def with_written_workers(cluster: Cluster, written: Cluster) -> Cluster:
    """Put the workers of the user's settings back, so that those on `auto` follow the nodes of the next plan."""
    return cluster.with_roles({name: {"workers": role.workers} for name, role in written.roles})


def _can_split_heads(shape: ModelShape, devices: int) -> bool:
    """Check whether vLLM can divide the attention heads among this many devices."""
    splits_kv_heads = shape.kv_heads % devices == 0
    copies_kv_heads = devices % shape.kv_heads == 0
    return shape.heads % devices == 0 and (splits_kv_heads or copies_kv_heads)


def _require_possible_engines(cluster: Cluster, workload: Workload) -> None:
    """Raise `InputError` if vLLM cannot split the model as the user's `tensor_parallel` asks."""
    if workload.sampler is None:
        return
    shape = workload.sampler.shape
    devices = cluster.roles.sampler.layout().tensor_parallel
    if not _can_split_heads(shape, devices):
        raise InputError(
            f"roles.sampler.tensor_parallel is {devices}, but vLLM cannot split the model's {shape.heads} attention "
            f"heads and {shape.kv_heads} key and value heads over that many devices."
        )


def _engine_sizes(cluster: Cluster, workload: Workload, nodes: Sequence[NodeSpec]) -> list[int]:
    """List the numbers of GPUs that one engine may have. They have to fit on one node, and to divide the model."""
    role = cluster.roles.sampler
    if role.tensor_parallel != "auto" or role.engine != "vllm" or workload.sampler is None:
        return [role.layout().tensor_parallel]

    shape = workload.sampler.shape
    common_width = math.gcd(shape.hidden, shape.mlp)
    largest_node = max(node.gpus for node in nodes)
    return [size for size in range(1, largest_node + 1) if common_width % size == 0 and _can_split_heads(shape, size)]


def _resolve_workers(cluster: Cluster, workload: Workload, gpus: int, weigh: Weigh) -> Cluster:
    """Give each pool its GPUs, and give each role that is on `auto` workers for all the GPUs of its pool."""
    engine_size = cluster.roles.sampler.layout().tensor_parallel
    roles_in_pool: dict[str, list[str]] = {}
    for role in workload.roles:
        roles_in_pool.setdefault(pool_of(cluster, role), []).append(role)

    weights: Counter[str] = Counter()
    for model in workload.models:
        pool = pool_of(cluster, model.role)
        if not _has_fixed_size(cluster, roles_in_pool[pool]):
            weights[pool] += round(weigh(model))

    # A pool that holds only the sampler grows by a whole engine at a time.
    steps = {pool: engine_size if roles == ["sampler"] else 1 for pool, roles in roles_in_pool.items()}
    sizes = _grow_pools(pool_sizes(cluster, workload.roles), weights, steps, gpus)

    changes = {}
    for role in workload.roles:
        if getattr(cluster.roles, role).workers == "auto":
            devices_per_worker = engine_size if role == "sampler" else 1
            changes[role] = {"workers": sizes[pool_of(cluster, role)] // devices_per_worker}
    return cluster.with_roles(changes)


def _has_fixed_size(cluster: Cluster, roles: Sequence[str]) -> bool:
    """Check whether the user has set the size of these roles' pool, by the policy's workers or by those of all."""
    written = [role for role in roles if getattr(cluster.roles, role).workers != "auto"]
    return "policy" in written or len(written) == len(roles)


def _grow_pools(
    sizes: Mapping[str, int], weights: Mapping[str, float], steps: Mapping[str, int], gpus: int
) -> dict[str, int]:
    """Hand the spare GPUs to the pools in `weights`, each time to the pool with the most weight on each device."""
    grown = dict(sizes)
    spare = gpus - sum(sizes.values())

    def weight_per_device(pool: str) -> float:
        return weights[pool] / (grown[pool] + steps[pool] / 2)

    while True:
        can_grow = [pool for pool in weights if steps[pool] <= spare]
        if not can_grow:
            return grown
        pool = max(can_grow, key=weight_per_device)
        grown[pool] += steps[pool]
        spare -= steps[pool]


def _cost_of_waste(cluster: Cluster, workload: Workload, nodes: Sequence[NodeSpec]) -> float:
    """Return the cost of GPUs that are idle, always or during the sampler's turn, and of a slow weight sync."""
    sampler = cluster.roles.sampler
    sampler_pool = pool_of(cluster, "sampler")

    idle = idle_gpus(cluster, workload, nodes)
    if workload.sampler:
        idle += pool_sizes(cluster, workload.roles)[sampler_pool] - sampler.devices
    cost = _IDLE_COST * idle / gpu_count(nodes)

    shares_pool_with_policy = workload.syncs and sampler_pool == pool_of(cluster, "policy")
    if shares_pool_with_policy and sampler.devices > cluster.roles.policy.devices:
        cost += _OUTGROWING_COST
    return cost
