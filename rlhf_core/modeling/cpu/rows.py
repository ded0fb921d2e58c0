"""The CPU kernels that work row by row: RMSNorm, rotary positions and the SwiGLU gate.

Each has a plain function, and an autograd function that keeps only its inputs for the backward pass.
"""

from typing import Any

import torch
from torch import Tensor

from .library import kernels

#: A norm's weight gradient is summed in this many parts, so that it does not depend on the number of threads.
PARTS = 32


def _contiguous_like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def normalise(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    """Apply RMSNorm over the last dimension."""
    assert x.shape[-1:] == weight.shape
    width = x.shape[-1]
    out = _contiguous_like(x)
    kernels["normalise"](x.contiguous(), weight, x.numel() // width, width, epsilon, out)
    return out


def rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: float = 1.0) -> Tensor:
    """Apply rotary positions to `x`, [batch, tokens, heads, dim]. `cos` and `sin` are [batch, tokens, dim]."""
    batch, tokens, heads, dim = x.shape
    assert cos.shape == sin.shape == (batch, tokens, dim)
    out = _contiguous_like(x)
    kernels["rotate"](x.contiguous(), cos.contiguous(), sin.contiguous(), batch * tokens, heads, dim, sign, out)
    return out


def gate(gate_proj: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate_proj) * up`."""
    assert gate_proj.shape == up.shape
    out = _contiguous_like(up)
    kernels["gate"](gate_proj, up, up.numel(), out)
    return out


class Normalise(torch.autograd.Function):
    """`normalise`, with a backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        """Apply the norm."""
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return normalise(x, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the input and the weight."""
        x, weight = ctx.saved_tensors
        assert x.shape[-1:] == weight.shape
        width = len(weight)
        rows = x.numel() // width

        grad_x = _contiguous_like(x)
        grad_weight_parts = torch.zeros(PARTS, width)
        upstream = grads[0].contiguous()
        kernels["normalise_backward"](
            x.contiguous(), weight, rows, width, ctx.epsilon, upstream, grad_x, PARTS, grad_weight_parts
        )
        return grad_x, grad_weight_parts.sum(0), None


class Rotate(torch.autograd.Function):
    """`rotate`, with a backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        """Rotate the input."""
        ctx.save_for_backward(cos, sin)
        return rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Rotate the gradient the other way."""
        cos, sin = ctx.saved_tensors
        return rotate(grads[0], cos, sin, sign=-1.0), None, None


class SwiGluGate(torch.autograd.Function):
    """`gate`, with a backward pass."""

    @staticmethod
    def forward(ctx: Any, gate_proj: Tensor, up: Tensor) -> Tensor:
        """Apply the gate."""
        ctx.save_for_backward(gate_proj, up)
        return gate(gate_proj, up)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of both inputs."""
        gate_proj, up = ctx.saved_tensors
        grad_gate = _contiguous_like(up)
        grad_up = _contiguous_like(up)
        kernels["gate_backward"](gate_proj, up, up.numel(), grads[0].contiguous(), grad_gate, grad_up)
        return grad_gate, grad_up
