"""RMSNorm, rotary positions and the SwiGLU gate. Each keeps only its inputs for the backward pass."""

from typing import Any

import torch
from torch import Tensor

from .library import kernels

#: A norm's weight gradient is summed in this many parts, so that it does not depend on the number of threads.
PARTS = 32


def _like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def normalise(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    assert x.shape[-1:] == weight.shape
    kernels["normalise"](x.contiguous(), weight, x.numel() // x.shape[-1], x.shape[-1], epsilon, out := _like(x))
    return out


def rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: float = 1.0) -> Tensor:
    """Apply rotary positions to `x`, [batch, tokens, heads, dim]. `cos` and `sin` are [batch, tokens, dim]."""
    batch, tokens, heads, dim = x.shape
    assert cos.shape == sin.shape == (batch, tokens, dim)
    out = _like(x)
    kernels["rotate"](x.contiguous(), cos.contiguous(), sin.contiguous(), batch * tokens, heads, dim, sign, out)
    return out


def gate(gate_proj: Tensor, up: Tensor) -> Tensor:
    """Return `silu(gate_proj) * up`."""
    assert gate_proj.shape == up.shape
    kernels["gate"](gate_proj, up, up.numel(), out := _like(up))
    return out


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.epsilon = epsilon
        return normalise(x, weight, epsilon)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        assert x.shape[-1:] == weight.shape
        sizes = x.numel() // len(weight), len(weight)
        grad, shares = _like(x), torch.zeros(PARTS, len(weight))
        upstream = grads[0].contiguous()
        kernels["normalise_backward"](x.contiguous(), weight, *sizes, ctx.epsilon, upstream, grad, PARTS, shares)
        return grad, shares.sum(0), None


class Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return rotate(x, cos, sin)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return rotate(grads[0], cos, sin, -1.0), None, None


class SwiGluGate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate_proj: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(gate_proj, up)
        return gate(gate_proj, up)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        gate_proj, up = ctx.saved_tensors
        results = _like(up), _like(up)
        kernels["gate_backward"](gate_proj, up, up.numel(), grads[0].contiguous(), *results)
        return results
