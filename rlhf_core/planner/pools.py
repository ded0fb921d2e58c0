"""Says which roles share devices. Roles that do are in one pool. The launcher and the planner both use this."""

from collections.abc import Iterable, Mapping
from typing import Literal

from ..config.cluster import Cluster
from ..errors import InputError

#: Without GPUs, the most worker slots that share one core.
SLOTS_PER_CORE = 4

#: How weights reach the sampler. All but Ray's object store are direct.
Transport = Literal["nccl", "ipc", "gloo", "store"]

#: Each role's pool under `placement: paired`.
_PAIRED_POOLS = {
    "policy": "policy",
    "reference": "policy",
    "critic": "critic",
    "reward": "critic",
    "teacher": "critic",
    "sampler": "sampler",
}


def pool_of(cluster: Cluster, role: str) -> str:
    """Return the name of a role's pool: the one that the role names, or else the one that `placement` gives it."""
    named_pool = getattr(cluster.roles, role).pool
    if named_pool:
        return named_pool
    if cluster.placement == "shared":
        return "shared"
    if cluster.placement == "paired":
        return _PAIRED_POOLS[role]
    return role


def pool_sizes(cluster: Cluster, roles: Iterable[str]) -> dict[str, int]:
    """Count each pool's devices: as many as its largest role has. Rank i of each of its roles uses device i."""
    sizes: dict[str, int] = {}
    for role in roles:
        pool = pool_of(cluster, role)
        devices = getattr(cluster.roles, role).devices
        sizes[pool] = max(sizes.get(pool, 0), devices)
    return sizes


def transport_of(cluster: Cluster, on_gpu: bool) -> Transport:
    """Choose how the policy's weights reach the sampler. The sampler's engine must no longer be `auto`."""
    sampler = cluster.roles.sampler
    if sampler.sync == "store":
        return "store"
    if sampler.sync == "auto" and sampler.engine != "vllm":
        return "store"

    if not on_gpu:
        return "gloo"
    if sampler.engine != "vllm":
        raise InputError("roles.sampler.sync: on GPUs, `direct` needs vLLM.")
    if pool_of(cluster, "sampler") != pool_of(cluster, "policy"):
        return "nccl"

    policy_ranks = cluster.roles.policy.worker_count
    if sampler.devices == policy_ranks:
        return "ipc"
    if sampler.devices < policy_ranks:
        # Under IPC, a rank with no engine would export memory that nobody opens, and torch would keep it for ever.
        return "nccl"
    if sampler.sync == "direct":
        raise InputError(
            "roles.sampler.sync: `direct` needs a rank of the policy on each of the sampler's GPUs, or on none. "
            "Raise roles.policy.workers, or give the sampler a pool of its own."
        )
    return "store"


def too_few_devices_message(sizes: Mapping[str, int], gpus: int, available: str) -> str:
    """Return the message for pools that want more devices than there are. `available` says how many there are."""
    devices = "GPUs" if gpus else "CPU workers"
    pools = ", ".join(f"{pool} {size}" for pool, size in sizes.items())
    problem = f"The placement wants {sum(sizes.values())} {devices} ({pools}), but {available}."
    if max(sizes.values()) > 1:
        return f"{problem} Set roles.*.workers to auto or lower them, or share devices with `placement: shared`."
    return f"{problem} Share devices with `placement: shared`."


def require_room(sizes: Mapping[str, int], gpus: int, cores: int) -> None:
    """Raise `InputError` if the pools want more devices than there are GPUs or, with no GPU, worker slots."""
    if gpus:
        room = gpus
        available = f"{gpus} are available"
    else:
        room = cores * SLOTS_PER_CORE
        available = f"there is no GPU, and {cores} cores have room for {room}"

    if sum(sizes.values()) > room:
        raise InputError(too_few_devices_message(sizes, gpus, available))
