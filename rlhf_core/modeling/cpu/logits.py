"""Log-probs of chosen tokens on a CPU. Each chunk of logits stays in bf16, and is overwritten by its own gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from .library import kernels
from .products import PackedMatrix, multiplies

#: Logits that exist at one time.
CHUNK_ELEMENTS = 2**26


def _chunks(count: int, vocabulary_size: int) -> list[slice]:
    """Split the rows into chunks. The short one is first, since the last is kept for the backward pass."""
    if count == 0:
        return [slice(0, 0)]
    rows = max(1, CHUNK_ELEMENTS // vocabulary_size)
    ends = reversed(range(count, 0, -rows))
    return [slice(max(0, end - rows), end) for end in ends]


def _logits(hidden: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if multiplies(weight):
        return PackedMatrix(weight.T).multiply(hidden, bias)
    return linear(hidden, weight, bias)


def _product(left: Tensor, right: Tensor, onto: Tensor | None = None) -> Tensor:
    """Return `left @ right`, added in place onto `onto` if there is one."""
    if multiplies(right):
        return PackedMatrix(right).multiply(left, onto, in_place=True)
    if onto is None:
        return left @ right
    return onto.addmm_(left, right)


class TokenLogProbs(torch.autograd.Function):
    """The output layer and the log-softmax together, for the target tokens only."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, targets: Tensor, scale: float) -> Tensor:
        """Return each target's log-prob in fp32, with the logits multiplied by `scale`."""
        if ((targets < 0) | (targets >= len(weight))).any():
            raise IndexError(f"A token id is outside the model's vocabulary of {len(weight)}.")

        log_probs = torch.empty(len(targets))
        for rows in _chunks(len(targets), len(weight)):
            ctx.logits = None  # so that two chunks are never in memory together
            ctx.logits = _logits(hidden[rows], weight, bias)
            kernels["pick"](ctx.logits, targets[rows], *ctx.logits.shape, scale, log_probs[rows])

        ctx.save_for_backward(hidden, weight, bias, targets, log_probs)
        ctx.scale = scale
        return log_probs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the hidden states, the weight and the bias, going from the last chunk back."""
        hidden, weight, bias, targets, log_probs = ctx.saved_tensors
        grad_hidden = torch.empty_like(hidden)
        grad_weight = None
        grad_bias = None
        for rows in reversed(_chunks(len(targets), len(weight))):
            # `grad` starts as the chunk's logits, and the kernel turns it into their gradient.
            grad = ctx.logits
            ctx.logits = None
            if grad is None:
                grad = _logits(hidden[rows], weight, bias)
            upstream = grads[0][rows].contiguous()
            kernels["pick_backward"](grad, targets[rows], *grad.shape, ctx.scale, log_probs[rows], upstream)

            grad_hidden[rows] = _product(grad, weight)
            if ctx.needs_input_grad[1]:
                grad_weight = _product(grad.T, hidden[rows], grad_weight)
            if ctx.needs_input_grad[2]:
                grad_bias = grad.sum(0) if grad_bias is None else grad_bias.add_(grad.sum(0))
            del grad
        return grad_hidden, grad_weight, grad_bias, None, None
