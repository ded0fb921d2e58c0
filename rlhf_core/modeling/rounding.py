"""Merging a small update into 16-bit weights without losing it."""

import torch
from torch import Tensor

#: Elements that are rounded at one time. Each needs several temporary numbers.
PIECE_ELEMENTS = 2**22


def _rounded_at_random(exact: Tensor, dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Round each number up or down, with the chances that make it exact on average."""
    nearest = exact.to(dtype)
    error = exact - nearest
    # The neighbour on the other side of the exact number.
    second_nearest = nearest.nextafter(torch.full_like(nearest, torch.inf).copysign(error.to(dtype)))

    chance_of_second = error / (second_nearest.float() - nearest)
    uniform = torch.rand(exact.shape, generator=generator, device=exact.device)
    return torch.where(uniform < chance_of_second, second_nearest, nearest)


def add_update(weight: Tensor, update: Tensor) -> Tensor:
    """Return `weight + update` in the weight's type, rounded so that the update survives.

    Most of a LoRA update is smaller than half the distance between two bf16 numbers, so rounding to the nearest would
    give the old weight back. Stochastic rounding keeps it, over each layer's many weights.

    The random numbers follow from the weight's bits. So every rank and every sync draws the same ones, and a later
    stage, whose weights differ, draws others.
    """
    if weight.dtype == torch.float32:
        return weight + update

    seed = int(weight.contiguous().view(torch.int16).sum(dtype=torch.int32))
    generator = torch.Generator(weight.device).manual_seed(seed)

    merged = torch.empty_like(weight, memory_format=torch.contiguous_format)
    rows = max(1, PIECE_ELEMENTS // weight.shape[1])
    for target, old, change in zip(merged.split(rows), weight.split(rows), update.split(rows), strict=True):
        target.copy_(_rounded_at_random(old.float() + change, weight.dtype, generator))
    return merged
