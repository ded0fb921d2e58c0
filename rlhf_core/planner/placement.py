"""Decides which node each of a pool's devices is on."""

import math
from collections.abc import Mapping, Sequence
from typing import Literal

from ..config.hardware import NodeSpec
from ..errors import InputError
from .pools import too_few_devices_message

#: For each pool, the node of each of its devices, in rank order.
Placement = Mapping[str, tuple[int, ...]]

#: `packed` fills the nodes in order, `apart` starts each pool on the emptiest node, and `spread` deals every pool out
#: over all nodes.
Strategy = Literal["packed", "apart", "spread"]
_STRATEGIES: tuple[Strategy, ...] = ("packed", "apart", "spread")


def placements(sizes: Mapping[str, int], nodes: Sequence[NodeSpec], block_sizes: Mapping[str, int]) -> list[Placement]:
    """List the ways to place the pools, the one with the least traffic between nodes first.

    A pool in `block_sizes` gets its GPUs in blocks of that many on one node, as a tensor-parallel engine needs.
    """
    wanted = sum(sizes.values())
    capacities = [node.gpus for node in nodes]
    if not any(capacities):
        # Without GPUs, the launcher shares the workers evenly among the nodes.
        capacities = [math.ceil(wanted / len(nodes))] * len(nodes)
        block_sizes = {}
    elif wanted > sum(capacities):
        raise InputError(too_few_devices_message(sizes, sum(capacities), f"{sum(capacities)} are available"))

    distinct: list[Placement] = []
    for strategy in _STRATEGIES:
        placement = _place(sizes, capacities, block_sizes, strategy)
        if placement and placement not in distinct:
            distinct.append(placement)

    if not distinct:
        raise InputError(
            f"roles.sampler.tensor_parallel wants {max(block_sizes.values())} GPUs on one node for each engine, and "
            f"the sampler's pool cannot be cut into such blocks on nodes of {max(capacities)} GPUs. Take a number that "
            "divides a node's GPUs, or give the sampler a pool of its own."
        )
    return distinct


def _place(
    sizes: Mapping[str, int], capacities: Sequence[int], block_sizes: Mapping[str, int], strategy: Strategy
) -> Placement | None:
    """Assign each pool's devices to nodes, a block at a time. Return None if they do not fit."""
    free = list(capacities)
    hardest_first = sorted(sizes, key=lambda pool: (-block_sizes.get(pool, 1), -sizes[pool]))

    placement = {}
    for pool in hardest_first:
        device_nodes: list[int] = []
        node = None
        while len(device_nodes) < sizes[pool]:
            unplaced = sizes[pool] - len(device_nodes)
            block = min(block_sizes.get(pool, 1), unplaced)
            node = _next_node(free, block, unplaced, node, strategy)
            if node is None:
                return None
            free[node] -= block
            device_nodes += [node] * block
        placement[pool] = tuple(sorted(device_nodes))
    return placement


def _next_node(free: Sequence[int], block: int, unplaced: int, last_node: int | None, strategy: Strategy) -> int | None:
    """Choose the node for a pool's next block of devices. Return None if no node has room for it."""
    if strategy != "spread" and last_node is not None and free[last_node] >= block:
        return last_node

    most_free = max(free)
    if most_free < block:
        return None
    if strategy != "packed":
        return free.index(most_free)

    # Take the first node that holds the rest of the pool or, if none does, the first that holds this block.
    needed = unplaced if most_free >= unplaced else block
    return next(node for node, count in enumerate(free) if count >= needed)
