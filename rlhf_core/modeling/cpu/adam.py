"""AdamW for a bf16 weight with an fp32 master."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from .library import kernels

#: How many squares are summed in fp32, before those sums are added in fp64.
RUN = 2**14


def norm(tensors: Sequence[Tensor]) -> float:
    sums = [torch.empty(-(-x.numel() // RUN)) for x in tensors]
    for x, out in zip(tensors, sums, strict=True):
        kernels["squares"](x.contiguous(), x.numel(), RUN, out)
    return float(torch.cat(sums).double().sum().sqrt())


def update(tensors: Sequence[Tensor], settings: Mapping[str, Any], step: float, divisor: float) -> None:
    """Take AdamW step number `step` in place. `tensors` are the weight, its gradient, its master and both moments."""
    (count,) = {x.numel() for x in tensors}
    options = settings["lr"], settings["weight_decay"], *settings["betas"], settings["eps"]
    kernels["adamw"](*tensors, count, divisor, step, *options)
