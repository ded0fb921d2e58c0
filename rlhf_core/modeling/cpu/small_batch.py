"""Linear layers for decoding on a CPU, where a few rows meet a large weight.

BLAS first copies one operand into a layout of its own, and with few rows that is a large part of a product.
"""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional

from .products import PackedMatrix, multiplies

#: With one row there is no copy, and from about 60 the swapped product is the slower one on a Xeon.
MOST_ROWS = 56


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """A linear layer that, for a few fp32 rows on a CPU, swaps the operands so that BLAS copies the small one."""
    if not x.is_cpu or x.dtype != torch.float32 or not 1 < x.shape[:-1].numel() <= MOST_ROWS:
        return functional.linear(x, weight, bias)
    out = (weight @ x.flatten(0, -2).T).T.unflatten(0, x.shape[:-1]).contiguous()
    return out if bias is None else out.add_(bias)


def _forward(layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.bias)


def use_in(model: nn.Module) -> None:
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.forward = functools.partial(_forward, layer)  # type: ignore[method-assign]


def can_arrange(weight: Tensor) -> bool:
    if not weight.is_cpu or weight.dtype != torch.bfloat16:
        return False
    return multiplies(weight) or (torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported())


class KernelLinear:
    def __init__(self, layer: nn.Linear) -> None:
        self.bias, self.packed = layer.bias, PackedMatrix(layer.weight.data.T)

    def load(self, weight: Tensor) -> None:
        self.packed.load(weight.T)

    def __call__(self, input: Tensor) -> Tensor:
        return self.packed.multiply(input, self.bias)


class OneDnnLinear:
    def __init__(self, layer: nn.Linear) -> None:
        self.bias = layer.bias
        self.load(layer.weight.data)

    def load(self, weight: Tensor) -> None:
        self.weight = torch.ops.mkldnn._reorder_linear_weight(weight, 64)  # the rows to expect; any number works

    def __call__(self, input: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise.default(input, self.weight, self.bias, "none", [], "")


Arranged = KernelLinear | OneDnnLinear


def arranged(layer: nn.Linear) -> Arranged:
    """Wrap a bf16 layer so that its weight is packed for the matrix kernel once, and not for each product."""
    return KernelLinear(layer) if multiplies(layer.weight) else OneDnnLinear(layer)
