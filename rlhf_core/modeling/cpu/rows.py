"""RMSNorm, rotary positions and the gate. Each keeps only its inputs for the backward pass."""

from typing import Any

import torch
from torch import Tensor

from .library import kernels

#: Runs of rows whose shares of a norm's weight gradient are summed apart, whatever the number of threads.
PARTS = 32


def _like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape)


def normalise(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    assert x.shape[-1:] == weight.shape
    kernels["normalise"](x.contiguous(), weight, x.numel() // x.shape[-1], x.shape[-1], epsilon, out := _like(x))
    return out


def rotate(x: Tensor, cos: Tensor, sin: Tensor, sign: float = 1.0) -> Tensor:
    """`x` is [batch, tokens, heads, dim], and the others are [batch, tokens, dim]."""
    batch, tokens, heads, dim = x.shape
    assert cos.shape == sin.shape == (batch, tokens, dim)
    kernels["rotate"](
        x.contiguous(), cos.contiguous(), sin.contiguous(), batch * tokens, heads, dim, sign, out := _like(x)
    )
    return out


def gate(opening: Tensor, up: Tensor) -> Tensor:
    """silu(opening) * up"""
    assert opening.shape == up.shape
    kernels["gate"](opening, up, up.numel(), out := _like(up))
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
        sizes, grad, shares = (x.numel() // len(weight), len(weight)), _like(x), torch.zeros(PARTS, len(weight))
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


class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, opening: Tensor, up: Tensor) -> Tensor:
        ctx.save_for_backward(opening, up)
        return gate(opening, up)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        opening, up = ctx.saved_tensors
        results = _like(up), _like(up)
        kernels["gate_backward"](opening, up, up.numel(), grads[0].contiguous(), *results)
        return results
