"""Linear layers for decoding on a CPU, where a few rows meet a large weight.

BLAS first copies one operand into a layout of its own, and with few rows that is a large part of a product. In fp32,
we make it copy the small operand. In bf16, the weight is packed into that layout once.
"""

import functools

import torch
from torch import Tensor, nn
from torch.nn import functional

from ...runtime.patches import torch_internals
from .products import PackedMatrix, multiplies

#: With one row there is no copy, and from about 60 the swapped product is the slower one on a Xeon.
MOST_ROWS = 56


def linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Apply a linear layer. For a few fp32 rows on a CPU, swap the operands, so that BLAS copies the small one."""
    row_shape = x.shape[:-1]
    should_swap = x.is_cpu and x.dtype == torch.float32 and 1 < row_shape.numel() <= MOST_ROWS
    if not should_swap:
        return functional.linear(x, weight, bias)

    transposed = weight @ x.flatten(0, -2).T
    out = transposed.T.unflatten(0, row_shape).contiguous()
    if bias is not None:
        out.add_(bias)
    return out


def _linear_forward(layer: nn.Linear, input: Tensor) -> Tensor:
    return linear(input, layer.weight, layer.bias)


def use_in(model: nn.Module) -> None:
    """Make all of a model's plain linear layers use `linear`."""
    for layer in model.modules():
        if type(layer) is nn.Linear:
            layer.forward = functools.partial(_linear_forward, layer)  # type: ignore[method-assign]


class KernelLinear:
    """A bf16 linear layer whose weight is packed for our kernel."""

    def __init__(self, layer: nn.Linear) -> None:
        self.bias = layer.bias
        self.matrix = PackedMatrix(layer.weight.data.T)

    def load(self, weight: Tensor) -> None:
        """Take a new weight, in place."""
        self.matrix.load(weight.T)

    def __call__(self, input: Tensor) -> Tensor:
        return self.matrix.multiply(input, self.bias)


class OneDnnLinear:
    """A bf16 linear layer whose weight is packed for oneDNN, the library behind torch's own products."""

    def __init__(self, layer: nn.Linear) -> None:
        self.bias = layer.bias
        self.load(layer.weight.data)

    def load(self, weight: Tensor) -> None:
        """Take a new weight."""
        self.weight = torch_internals.onednn_pack(weight)

    def __call__(self, input: Tensor) -> Tensor:
        return torch_internals.onednn_linear(input, self.weight, self.bias)


PackedLinear = KernelLinear | OneDnnLinear


def can_pack(weight: Tensor) -> bool:
    """Check whether `pack_linear` can take a layer with this weight."""
    if not weight.is_cpu or weight.dtype != torch.bfloat16:
        return False
    return multiplies(weight) or torch_internals.onednn_has_bf16()


def pack_linear(layer: nn.Linear) -> PackedLinear:
    """Wrap a bf16 layer so that its weight is packed for the matrix kernel once, and not for each product."""
    if multiplies(layer.weight):
        return KernelLinear(layer)
    return OneDnnLinear(layer)
