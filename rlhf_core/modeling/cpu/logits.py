"""Log-probs of chosen tokens, in chunks of logits that stay in bf16 and become their own gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from .library import kernels
from .products import PackedMatrix, multiplies

#: Logits that exist at one time.
CHUNK_ELEMENTS = 2**26


def _chunks(count: int, vocabulary: int) -> list[slice]:
    """Split the rows into chunks. The short one is first, since the last is kept for the backward pass."""
    rows = max(1, CHUNK_ELEMENTS // vocabulary)
    return [slice(max(0, end - rows), end) for end in range(count, 0, -rows)][::-1] or [slice(0, 0)]


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return PackedMatrix(weight.T).multiply(hidden, bias) if multiplies(weight) else linear(hidden, weight, bias)


def _product(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    if multiplies(right):
        return PackedMatrix(right).multiply(left, onto, in_place=True)
    return left @ right if onto is None else onto.addmm_(left, right)


class TokenLogProbs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, scale: float) -> Tensor:
        if ((targets < 0) | (targets >= len(weight))).any():
            raise IndexError(f"A token id is outside the model's vocabulary of {len(weight)}.")
        picked = torch.empty(len(targets))
        for rows in _chunks(len(targets), len(weight)):
            ctx.logits = None
            ctx.logits = _logits(hidden[rows], weight, bias)
            kernels["pick"](ctx.logits, targets[rows], *ctx.logits.shape, scale, picked[rows])
        ctx.save_for_backward(hidden, weight, bias, targets, picked)
        ctx.scale = scale
        return picked

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, picked = ctx.saved_tensors
        grad_hidden, grad_weight, grad_bias = torch.empty_like(hidden), None, None
        for rows in reversed(_chunks(len(targets), len(weight))):
            grad = _logits(hidden[rows], weight, bias) if ctx.logits is None else ctx.logits
            ctx.logits = None
            upstream = grads[0][rows].contiguous()
            kernels["pick_backward"](grad, targets[rows], *grad.shape, ctx.scale, picked[rows], upstream)
            grad_hidden[rows] = _product(grad, weight)
            if ctx.needs_input_grad[1]:
                grad_weight = _product(grad.T, hidden[rows], grad_weight)
            if ctx.needs_input_grad[2]:
                grad_bias = grad.sum(0) if grad_bias is None else grad_bias.add_(grad.sum(0))
            del grad
        return grad_hidden, grad_weight, grad_bias, None, None
