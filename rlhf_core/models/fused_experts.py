"""A layer's experts are one tensor in memory, and most models' files hold a tensor for each expert."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from transformers.core_model_loading import revert_weight_conversion


class _WithoutCopies(TorchFunctionMode):
    """Makes `contiguous` do nothing, so that the parts into which `transformers` splits a tensor stay views of it."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.Tensor.contiguous:
            return args[0]
        return function(*args, **(kwargs or {}))


def parts_in_files(model: Any, name: str, tensor: Tensor) -> dict[str, Tensor]:
    """Return a weight as a model's files hold it. Where that only splits it, the parts are views."""
    with _WithoutCopies():
        return revert_weight_conversion(model, {name: tensor})


def fused_experts(model: Any, weights: Mapping[str, Tensor]) -> set[str]:
    """Name those of these weights that the files hold as a tensor for each expert."""
    stacks = {name: torch.empty_like(tensor, device="meta") for name, tensor in weights.items() if tensor.ndim == 3}
    return {name for name, blank in stacks.items() if len(parts_in_files(model, name, blank)) > 1}
