"""The CPU kernels of an optimiser step: the gradient's norm, and AdamW for a bf16 weight with an fp32 master."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .library import kernels

#: How many squares are summed in fp32, before those sums are added in fp64.
SQUARES_PER_SUM = 2**14


def norm(tensors: Sequence[Tensor]) -> float:
    """Return the L2 norm of all these bf16 tensors together."""
    all_sums = []
    for tensor in tensors:
        sums = torch.empty(math.ceil(tensor.numel() / SQUARES_PER_SUM))
        kernels["squares"](tensor.contiguous(), tensor.numel(), SQUARES_PER_SUM, sums)
        all_sums.append(sums)
    return float(torch.cat(all_sums).double().sum().sqrt())


def update(tensors: Sequence[Tensor], settings: Mapping[str, Any], step: float, divisor: float) -> None:
    """Take AdamW step number `step` in place, with the gradient divided by `divisor`.

    `tensors` are the weight, its gradient, its master and both moments. `settings` is a torch parameter group.
    """
    sizes = {tensor.numel() for tensor in tensors}
    (count,) = sizes  # they all have to have one size
    beta1, beta2 = settings["betas"]
    kernels["adamw"](
        *tensors, count, divisor, step, settings["lr"], settings["weight_decay"], beta1, beta2, settings["eps"]
    )
