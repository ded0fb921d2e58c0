"""The CPU kernel for matrix products, and the linear layer that is made of it."""

import functools
import math
from typing import Any

import torch
from torch import Tensor

from .library import kernels, serves

#: Columns in one of the kernel's panels.
PANEL = 64


@functools.cache
def has_matrix_unit() -> bool:
    """Check whether the CPU has Intel's AMX or Arm's bf16 instructions, which torch's products use and ours do not."""
    capabilities = torch.cpu.get_capabilities()
    return bool(capabilities.get("amx_bf16") or capabilities.get("bf16"))


def multiplies(x: Tensor) -> bool:
    """Check whether products with this tensor should use our kernel, and not torch's."""
    return serves(x) and not has_matrix_unit()


def _contiguous_form(matrix: Tensor) -> tuple[Tensor, bool]:
    """Return the matrix or its transpose, whichever is contiguous, and whether it is the transpose."""
    if not matrix.is_contiguous() and matrix.T.is_contiguous():
        return matrix.T, True
    return matrix.contiguous(), False


class PackedMatrix:
    """The right operand of a matrix product, copied into the order in which the kernel reads it."""

    def __init__(self, matrix: Tensor) -> None:
        self.depth, self.columns = matrix.shape
        panels = math.ceil(self.columns / PANEL)
        row_pairs = math.ceil(self.depth / 2)
        self.numbers = matrix.new_empty(panels, row_pairs, PANEL, 2)
        self.load(matrix)

    def load(self, matrix: Tensor) -> None:
        """Overwrite the numbers, in place, with those of a matrix of the same shape."""
        assert matrix.shape == (self.depth, self.columns)
        stored, is_transposed = _contiguous_form(matrix)
        kernels["arrange"](stored, self.depth, self.columns, is_transposed, self.numbers)

    def multiply(self, left: Tensor, addend: Tensor | None = None, in_place: bool = False) -> Tensor:
        """Return `left @ self + addend`. `addend` is a row or a whole matrix, which `in_place` overwrites."""
        *row_shape, depth = left.shape
        out_shape = (*row_shape, self.columns)
        assert depth == self.depth
        assert addend is None or addend.shape in ((self.columns,), out_shape)

        if left.ndim == 2:
            left, is_transposed = _contiguous_form(left)
        else:
            left = left.contiguous()
            is_transposed = False

        addend_stride = 0
        if addend is not None and addend.ndim > 1:
            addend_stride = self.columns

        out = addend if in_place and addend is not None else left.new_empty(out_shape)
        rows = out.numel() // self.columns
        kernels["product"](left, is_transposed, self.numbers, rows, depth, self.columns, addend, addend_stride, out)
        return out


class Linear(torch.autograd.Function):
    """A linear layer whose three matrix products use our kernel."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """Return `x @ weight.T + bias`. The input is kept only if the weight learns."""
        weight_learns = ctx.needs_input_grad[1]
        ctx.save_for_backward(x if weight_learns else None, weight)
        return PackedMatrix(weight.T).multiply(x, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients that are needed."""
        x, weight = ctx.saved_tensors
        upstream_rows = grads[0].flatten(0, -2)

        grad_x = None
        grad_weight = None
        grad_bias = None
        if ctx.needs_input_grad[0]:
            grad_x = PackedMatrix(weight).multiply(grads[0])
        if ctx.needs_input_grad[1]:
            grad_weight = PackedMatrix(x.flatten(0, -2)).multiply(upstream_rows.T)
        if ctx.needs_input_grad[2]:
            grad_bias = upstream_rows.sum(0)
        return grad_x, grad_weight, grad_bias
