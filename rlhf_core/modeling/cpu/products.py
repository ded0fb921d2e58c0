"""Matrix products, and the linear layer that is made of them."""

import functools
from typing import Any

import torch
from torch import Tensor

from .library import kernels, serves

#: Columns in one of the kernel's panels.
PANEL = 64


@functools.cache
def has_matrix_unit() -> bool:
    """Intel's AMX and Arm's bf16 instructions, which torch's products use and ours do not."""
    return any(map(torch.cpu.get_capabilities().get, ("amx_bf16", "bf16")))


def multiplies(x: Tensor) -> bool:
    return serves(x) and not has_matrix_unit()


def _stored(matrix: Tensor) -> tuple[Tensor, bool]:
    """The matrix as it lies in memory, and whether that is its transpose."""
    is_turned = not matrix.is_contiguous() and matrix.T.is_contiguous()
    return (matrix.T, True) if is_turned else (matrix.contiguous(), False)


class PackedMatrix:
    """A right operand, copied into the order in which the kernel reads it."""

    def __init__(self, matrix: Tensor) -> None:
        self.depth, self.columns = matrix.shape
        self.numbers = matrix.new_empty(-(-self.columns // PANEL), -(-self.depth // 2), PANEL, 2)
        self.load(matrix)

    def load(self, matrix: Tensor) -> None:
        assert matrix.shape == (self.depth, self.columns)
        stored, is_turned = _stored(matrix)
        kernels["arrange"](stored, self.depth, self.columns, is_turned, self.numbers)

    def multiply(self, left: Tensor, addend: Tensor | None = None, in_place: bool = False) -> Tensor:
        """`left` times this, plus a row or a whole matrix. The result can take the matrix's place."""
        *rows, depth = left.shape
        assert depth == self.depth and (addend is None or addend.shape in ((self.columns,), (*rows, self.columns)))
        stored, is_turned = _stored(left) if left.ndim == 2 else (left.contiguous(), False)
        out = addend if in_place and addend is not None else left.new_empty(*rows, self.columns)
        stride = 0 if addend is None or addend.ndim == 1 else self.columns
        count = out.numel() // self.columns
        kernels["product"](stored, is_turned, self.numbers, count, depth, self.columns, addend, stride, out)
        return out


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return PackedMatrix(weight.T).multiply(x, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), wanted, rows = ctx.saved_tensors, ctx.needs_input_grad, grads[0].flatten(0, -2)
        return (
            PackedMatrix(weight).multiply(grads[0]) if wanted[0] else None,
            PackedMatrix(x.flatten(0, -2)).multiply(rows.T) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )
