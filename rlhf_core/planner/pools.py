"""Which roles share devices. The launcher and the memory plan both use this."""

from collections.abc import Iterable, Mapping
from typing import Literal

from ..config.cluster import Cluster
from ..errors import InputError

#: Without GPUs, the most worker slots that share one core.
SLOTS_PER_CORE = 4

#: How weights reach the sampler. All but Ray's object store are direct.
Transport = Literal["nccl", "ipc", "gloo", "store"]

_PAIRED = {"policy": "policy", "reference": "policy", "sampler": "sampler"}
_PAIRED |= dict.fromkeys(("critic", "reward", "teacher"), "critic")


def pool_of(cluster: Cluster, role: str) -> str:
    named = getattr(cluster.roles, role).pool
    return named or {"shared": "shared", "paired": _PAIRED[role], "apart": role}[cluster.placement]


def pool_sizes(cluster: Cluster, roles: Iterable[str]) -> dict[str, int]:
    """Count each pool's devices: as many as its largest role has. Rank i of each of its roles uses device i."""
    sizes: dict[str, int] = {}
    for role in roles:
        pool = pool_of(cluster, role)
        sizes[pool] = max(sizes.get(pool, 0), getattr(cluster.roles, role).devices)
    return sizes


def transport_of(cluster: Cluster, on_gpu: bool) -> Transport:
    """Choose how the policy's weights reach the sampler, whose engine has been decided."""
    sampler = cluster.roles.sampler
    if sampler.sync == "store" or (sampler.sync == "auto" and sampler.engine != "vllm"):
        return "store"
    if not on_gpu:
        return "gloo"
    if sampler.engine != "vllm":
        raise InputError("roles.sampler.sync: on GPUs, `direct` needs vLLM.")
    if pool_of(cluster, "sampler") != pool_of(cluster, "policy"):
        return "nccl"
    ranks = cluster.roles.policy.worker_count
    if sampler.devices == ranks:
        return "ipc"
    # Under IPC, a rank with no engine would export memory that nobody opens, and torch would keep it for ever.
    if sampler.devices < ranks:
        return "nccl"
    if sampler.sync == "direct":
        raise InputError(
            "roles.sampler.sync: `direct` needs a rank of the policy on each of the sampler's GPUs, or on none. "
            "Raise roles.policy.workers, or give the sampler a pool of its own."
        )
    return "store"


def refusal(sizes: Mapping[str, int], gpus: int, available: str) -> str:
    pools = ", ".join(f"{pool} {size}" for pool, size in sizes.items())
    fewer = "Set roles.*.workers to auto or lower them, or share" if max(sizes.values()) > 1 else "Share"
    return (
        f"The placement wants {sum(sizes.values())} {'GPUs' if gpus else 'CPU workers'} ({pools}), but {available}. "
        f"{fewer} devices with `placement: shared`."
    )


def require_room(sizes: Mapping[str, int], gpus: int, cores: int) -> None:
    room = gpus or cores * SLOTS_PER_CORE
    if sum(sizes.values()) > room:
        available = f"{gpus} are available" if gpus else f"there is no GPU, and {cores} cores have room for {room}"
        raise InputError(refusal(sizes, gpus, available))
