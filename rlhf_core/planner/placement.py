"""Which node each of a pool's devices is on."""

from collections.abc import Mapping, Sequence

from ..config.hardware import NodeSpec
from ..errors import InputError
from .pools import refusal

#: For each pool, the node of each of its devices, in rank order.
Placement = Mapping[str, tuple[int, ...]]


def _fill(sizes: Mapping[str, int], free: list[int], block: Mapping[str, int], how: str) -> Placement | None:
    """Assign each pool's devices to nodes, `block` at a time, or return None if they do not fit. `packed` fills the
    nodes in order, `apart` starts each pool on the emptiest one, and `spread` deals every pool out over all."""
    placement = {}
    for pool in sorted(sizes, key=lambda pool: (-block.get(pool, 1), -sizes[pool])):
        devices: list[int] = []
        while len(devices) < sizes[pool]:
            wanted = min(block.get(pool, 1), sizes[pool] - len(devices))
            open_nodes = [node for node, count in enumerate(free) if count >= wanted]
            if not open_nodes:
                return None
            if how != "spread" and devices and devices[-1] in open_nodes:
                node = devices[-1]
            elif how == "packed":
                node = next((n for n in open_nodes if free[n] >= sizes[pool] - len(devices)), open_nodes[0])
            else:
                node = max(open_nodes, key=free.__getitem__)
            free[node] -= wanted
            devices += [node] * wanted
        placement[pool] = tuple(sorted(devices))
    return placement


def placements(sizes: Mapping[str, int], nodes: Sequence[NodeSpec], block: Mapping[str, int]) -> list[Placement]:
    """The ways to place the pools, the one with the least traffic between nodes first."""
    wanted = sum(sizes.values())
    gpus = [node.gpus for node in nodes]
    if not any(gpus):
        # Without GPUs, the launcher shares the workers evenly among the nodes.
        gpus = [-(-wanted // len(nodes))] * len(nodes)
        block = {}
    elif wanted > sum(gpus):
        raise InputError(refusal(sizes, sum(gpus), f"{sum(gpus)} are available"))
    found: list[Placement] = []
    for how in ("packed", "apart", "spread"):
        if (placement := _fill(sizes, list(gpus), block, how)) and placement not in found:
            found.append(placement)
    if not found:
        raise InputError(
            f"roles.sampler.tensor_parallel wants {max(block.values())} GPUs on one node for each engine, and the "
            f"sampler's pool cannot be cut into such blocks on nodes of {max(gpus)} GPUs. Take a number that divides "
            "a node's GPUs, or give the sampler a pool of its own."
        )
    return found
