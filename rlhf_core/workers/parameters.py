"""Handling parameters that ZeRO-3 may have split over the ranks."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

from torch import Tensor, nn

T = TypeVar("T")


def element_count(parameter: Tensor) -> int:
    """Return a parameter's full size, even while ZeRO-3 leaves it empty between uses."""
    return getattr(parameter, "ds_numel", parameter.numel())


def gathered(parameters: Sequence[Tensor]) -> AbstractContextManager[None]:
    """Gather ZeRO-3's shards, so that these parameters are whole inside the block. Every rank has to enter."""
    if not any(hasattr(parameter, "ds_id") for parameter in parameters):
        return nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(list(parameters))


def in_buckets(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> list[list[T]]:
    buckets: list[list[T]] = []
    room = 0
    for item in items:
        if not buckets or size_of(item) > room:
            buckets.append([])
            room = limit
        buckets[-1].append(item)
        room -= size_of(item)
    return buckets


def largest_layer(network: nn.Module) -> int:
    """Count the elements of the largest of a model's repeated layers."""
    layers = (layer for module in network.modules() if isinstance(module, nn.ModuleList) for layer in module)
    return max((sum(map(element_count, layer.parameters())) for layer in layers), default=0)
