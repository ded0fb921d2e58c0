"""Spreading a stage's roles over all of a cluster's GPUs, where `workers` and `tensor_parallel` are on `auto`."""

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


@dataclass(frozen=True)
class Spread:
    """The settings with each role's workers resolved, and the rough share that this way adds to a step's time."""

    cluster: Cluster
    cost: float = 0.0


def _by_work(model: PlannedModel) -> float:
    """Weigh a model by the time that it takes for a token. A backward pass is two forward ones."""
    if model.kind == "sampler":
        return 4 * model.shape.elements
    return (3 if model.learns else 1) * model.shape.elements


def _by_memory(model: PlannedModel) -> float:
    """Weigh a model by its 16-bit weights, with a sampler's cache or a learner's gradients and optimiser."""
    weights = 2 * model.shape.elements
    if model.kind == "sampler":
        return 2 * weights
    # Gradients take a third as much again as a checkpoint's three fp32 numbers.
    return weights + 4 / 3 * model.checkpoint_bytes


#: The ways to divide GPUs among pools, each with its cost.
_DIVISIONS: dict[Callable[[PlannedModel], float], float] = {_by_work: 0.0, _by_memory: 0.2}
#: The cost of leaving all GPUs idle, of which each has its share.
_IDLE_COST = 4.0
#: The cost of engines that reach beyond the policy's GPUs in its pool, where weights have no direct way to them.
_OUTGROWING_COST = 10.0


def gpu_count(nodes: Sequence[NodeSpec]) -> int:
    return sum(node.count * node.gpus for node in nodes)


def idle_gpus(cluster: Cluster, workload: Workload, nodes: Sequence[NodeSpec]) -> int:
    """Count the GPUs that have no worker of this stage."""
    return max(0, gpu_count(nodes) - sum(pool_sizes(cluster, workload.roles).values()))


def _splits_heads(shape: ModelShape, size: int) -> bool:
    """Whether vLLM can divide the attention heads among `size` devices. It copies key and value heads that are few."""
    return shape.heads % size == 0 and (shape.kv_heads % size == 0 or size % shape.kv_heads == 0)


def _require_possible_engines(cluster: Cluster, workload: Workload) -> None:
    size = cluster.roles.sampler.layout().tensor_parallel
    if workload.sampler and not _splits_heads(shape := workload.sampler.shape, size):
        raise InputError(
            f"roles.sampler.tensor_parallel is {size}, but vLLM cannot split the model's {shape.heads} attention "
            f"heads and {shape.kv_heads} key and value heads over that many devices."
        )


def _engine_sizes(cluster: Cluster, workload: Workload, nodes: Sequence[NodeSpec]) -> list[int]:
    """List the numbers of GPUs that one engine may have: those of one node that divide the model."""
    role = cluster.roles.sampler
    if role.tensor_parallel != "auto" or role.engine != "vllm" or workload.sampler is None:
        return [role.layout().tensor_parallel]
    shape = workload.sampler.shape
    widths = math.gcd(shape.hidden, shape.mlp)
    sizes = range(1, max(node.gpus for node in nodes) + 1)
    return [size for size in sizes if widths % size == 0 and _splits_heads(shape, size)]


def _is_fixed(cluster: Cluster, roles: Sequence[str]) -> bool:
    """Whether the user has set the size of the pool of these roles: by the policy's workers, or by those of all."""
    written = [role for role in roles if getattr(cluster.roles, role).workers != "auto"]
    return "policy" in written or len(written) == len(roles)


def _grown(
    sizes: Mapping[str, int], weights: Mapping[str, float], steps: Mapping[str, int], gpus: int
) -> dict[str, int]:
    """Hand the GPUs that are left to the pools in `weights`, each time to the one with most work for each device."""
    sizes = dict(sizes)
    left = gpus - sum(sizes.values())
    while takers := [pool for pool in weights if steps[pool] <= left]:
        pool = max(takers, key=lambda pool: weights[pool] / (sizes[pool] + steps[pool] / 2))
        sizes[pool] += steps[pool]
        left -= steps[pool]
    return sizes


def _spread(cluster: Cluster, workload: Workload, gpus: int, weigh: Callable[[PlannedModel], float]) -> Cluster:
    """Give each pool its GPUs, and each role on `auto` a worker for all of those of its pool."""
    engine_size = cluster.roles.sampler.layout().tensor_parallel
    members: dict[str, list[str]] = {}
    for role in workload.roles:
        members.setdefault(pool_of(cluster, role), []).append(role)
    weights: Counter[str] = Counter()
    for model in workload.models:
        pool = pool_of(cluster, model.role)
        if not _is_fixed(cluster, members[pool]):
            weights[pool] += round(weigh(model))
    steps = dict.fromkeys(members, 1)
    sampler_pool = pool_of(cluster, "sampler")
    if members.get(sampler_pool) == ["sampler"]:
        steps[sampler_pool] = engine_size
    sizes = _grown(pool_sizes(cluster, workload.roles), weights, steps, gpus)
    changes = {}
    for role in workload.roles:
        if getattr(cluster.roles, role).workers == "auto":
            devices = sizes[pool_of(cluster, role)]
            changes[role] = {"workers": devices // engine_size if role == "sampler" else devices}
    return cluster.with_roles(changes)


def _waste(cluster: Cluster, workload: Workload, nodes: Sequence[NodeSpec]) -> float:
    """The cost of GPUs that are idle, always or while the sampler has its pool's turn, and of a slow sync."""
    idle = idle_gpus(cluster, workload, nodes)
    if workload.sampler:
        idle += pool_sizes(cluster, workload.roles)[pool_of(cluster, "sampler")] - cluster.roles.sampler.devices
    shares_pool = workload.syncs and pool_of(cluster, "sampler") == pool_of(cluster, "policy")
    outgrows = shares_pool and cluster.roles.sampler.devices > cluster.roles.policy.devices
    return _IDLE_COST * idle / gpu_count(nodes) + _OUTGROWING_COST * outgrows


def spreads(cluster: Cluster, workload: Workload, nodes: Sequence[NodeSpec]) -> Iterator[Spread]:
    """Yield the ways to give the stage's roles their workers. Without GPUs, a role on `auto` has one."""
    _require_possible_engines(cluster, workload)
    if not gpu_count(nodes):
        counts = {role: {"workers": getattr(cluster.roles, role).worker_count} for role in workload.roles}
        yield Spread(cluster.with_roles(counts))
        return
    seen = []
    for engine_size in _engine_sizes(cluster, workload, nodes):
        with_engines = cluster.with_roles({"sampler": {"tensor_parallel": engine_size}} if workload.sampler else {})
        for weigh, cost in _DIVISIONS.items():
            resolved = _spread(with_engines, workload, gpu_count(nodes), weigh)
            if resolved not in seen:
                seen.append(resolved)
                yield Spread(resolved, cost + _waste(resolved, workload, nodes))


def with_written_workers(cluster: Cluster, written: Cluster) -> Cluster:
    """Put the workers of the user's settings back, so that those on `auto` follow the nodes of the next plan."""
    return cluster.with_roles({name: {"workers": role.workers} for name, role in written.roles})
