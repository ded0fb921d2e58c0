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
    """Whether the CPU has Intel's AMX or Arm's bf16 instructions, which torch's products use and ours do not."""
    return any(map(torch.cpu.get_capabilities().get, ("amx_bf16", "bf16")))


def multiplies(x: Tensor) -> bool:
    return serves(x) and not has_matrix_unit()


def _stored(matrix: Tensor) -> tuple[Tensor, bool]:
    """Return the matrix or its transpose, whichever is contiguous, and whether it is the transpose."""
    transposed = not matrix.is_contiguous() and matrix.T.is_contiguous()
    return (matrix.T, True) if transposed else (matrix.contiguous(), False)


class PackedMatrix:
    """The right operand of a matrix product, copied into the order in which the kernel reads it."""

    def __init__(self, matrix: Tensor) -> None:
        self.depth, self.columns = matrix.shape
        self.numbers = matrix.new_empty(-(-self.columns // PANEL), -(-self.depth // 2), PANEL, 2)
        self.load(matrix)

    def load(self, matrix: Tensor) -> None:
        assert matrix.shape == (self.depth, self.columns)
        stored, transposed = _stored(matrix)
        kernels["arrange"](stored, self.depth, self.columns, transposed, self.numbers)

    def multiply(self, left: Tensor, addend: Tensor | None = None, in_place: bool = False) -> Tensor:
        """Return `left @ self + addend`. `addend` is a row or a whole matrix, which `in_place` overwrites."""
        *rows, depth = left.shape
        assert depth == self.depth and (addend is None or addend.shape in ((self.columns,), (*rows, self.columns)))
        stored, transposed = _stored(left) if left.ndim == 2 else (left.contiguous(), False)
        out = addend if in_place and addend is not None else left.new_empty(*rows, self.columns)
        stride = 0 if addend is None or addend.ndim == 1 else self.columns
        count = out.numel() // self.columns
        kernels["product"](stored, transposed, self.numbers, count, depth, self.columns, addend, stride, out)
        return out


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return PackedMatrix(weight.T).multiply(x, bias)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        wanted = ctx.needs_input_grad
        rows = grads[0].flatten(0, -2)
        return (
            PackedMatrix(weight).multiply(grads[0]) if wanted[0] else None,
            PackedMatrix(x.flatten(0, -2)).multiply(rows.T) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
        )
