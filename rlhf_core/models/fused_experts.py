"""Splitting a layer's experts, which are one tensor in memory, into the tensors that most models' files hold."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..runtime.patches.transformers_internals import as_in_files


class _WithoutCopies(TorchFunctionMode):
    """Makes `contiguous` do nothing, so that the parts into which `transformers` splits a tensor stay views of it."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.contiguous:
            return args[0]
        return function(*args, **(kwargs or {}))


def parts_in_files(model: Any, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Return a weight as a model's files hold it. If they only split it, the parts are views of `tensor`."""
    with _WithoutCopies():
        return as_in_files(model, {name: tensor})


def fused_experts(model: Any, weights: Mapping[str, Tensor]) -> set[str]:
    """Return the names of the weights that the model's files hold as one tensor for each expert."""
    names = set()
    for name, tensor in weights.items():
        if tensor.ndim != 3:
            continue
        parts = parts_in_files(model, name, torch.empty_like(tensor, device="meta"))
        if len(parts) > 1:
            names.add(name)
    return names
