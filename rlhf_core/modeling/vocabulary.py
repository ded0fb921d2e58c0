"""A policy's output layer. It computes log-probs in chunks, so that memory never grows as tokens x vocabulary."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .cpu import small_batch
from .cpu.library import serves
from .cpu.logits import TokenLogProbs

#: Logits that exist at one time. A GPU needs larger matrix products to stay busy.
CHUNK_ELEMENTS_CPU = 2**25
CHUNK_ELEMENTS_DEVICE = 2**27


@dataclass(frozen=True)
class _LogitScaling:
    """What turns the output layer's raw products into logits: the model's scale and soft cap, and the temperature."""

    scale: float
    cap: float | None
    temperature: float

    def apply(self, raw: Tensor) -> Tensor:
        """Return the logits in fp32. An fp32 input is overwritten."""
        logits = raw.float()
        if self.cap:
            return logits.mul_(self.scale / self.cap).tanh_().mul_(self.cap / self.temperature)
        if self.scale == self.temperature:
            return logits
        return logits.mul_(self.scale / self.temperature)


def _entropies(log_probs: Tensor) -> Tensor:
    return -log_probs.exp().mul_(log_probs).sum(-1)


def _chunk_sizes(hidden: Tensor, vocabulary_size: int) -> list[int]:
    """Return each chunk's number of rows. The short chunk is first, since the last is kept for the backward pass."""
    elements = CHUNK_ELEMENTS_CPU if hidden.is_cpu else CHUNK_ELEMENTS_DEVICE
    rows = max(1, elements // vocabulary_size)
    later_chunks = max(0, len(hidden) - 1) // rows
    first_rows = len(hidden) - later_chunks * rows
    return [first_rows] + [rows] * later_chunks


class _ChunkedLogProbs(torch.autograd.Function):
    """The log-probs of chosen tokens, a chunk of rows at a time. Large tensors are changed in place, to save memory."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scaling: _LogitScaling,
        with_entropy: bool,
    ) -> Tensor:
        """Return [tokens, 1] of log-probs or, `with_entropy`, [tokens, 2] with each position's entropy as well."""
        sizes = _chunk_sizes(hidden, len(weight))
        results = []
        for chunk, chunk_targets in zip(hidden.split(sizes), targets.split(sizes), strict=True):
            log_probs = scaling.apply(linear(chunk, weight, bias)).log_softmax(-1)
            result = log_probs.gather(1, chunk_targets[:, None])
            if with_entropy:
                result = torch.column_stack([result, _entropies(log_probs)])
            results.append(result)

        ctx.save_for_backward(hidden, weight, bias, targets)
        ctx.sizes = sizes
        ctx.scaling = scaling
        ctx.with_entropy = with_entropy
        # The last chunk is still in memory, so the backward pass need not compute it again.
        ctx.kept = None
        if any(ctx.needs_input_grad) and not with_entropy:
            ctx.kept = log_probs
        return torch.cat(results)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the hidden states, the weight and the bias, going from the last chunk back."""
        hidden, weight, bias, targets = ctx.saved_tensors
        scaling = ctx.scaling
        factor = -scaling.scale / scaling.temperature
        chunks = zip(hidden.split(ctx.sizes), targets.split(ctx.sizes), grads[0].split(ctx.sizes), strict=True)

        grad_hidden: list[Tensor] = []
        grad_weight = None
        grad_bias = None
        for chunk, chunk_targets, upstream in reversed(list(chunks)):
            # `grad` starts as the probabilities p, and becomes the gradient of the raw products.
            if ctx.kept is None or scaling.cap:
                logits = scaling.apply(linear(chunk, weight, bias))
                grad = logits.softmax(-1)
            else:
                grad = ctx.kept.exp_()
            ctx.kept = None

            rows = torch.arange(len(chunk), device=chunk.device)
            if ctx.with_entropy:  # the entropy's gradient towards a logit is -p (log p + entropy)
                entropy_terms = torch.xlogy(grad, grad)
                entropy_terms.addcmul_(grad, entropy_terms.sum(-1, keepdim=True), value=-1)
                grad[rows, chunk_targets] -= 1
                grad.mul_(upstream[:, :1])
                grad.addcmul_(entropy_terms, upstream[:, 1:])
                grad.mul_(factor)
            else:
                grad[rows, chunk_targets] -= 1
                grad.mul_(upstream * factor)
            if scaling.cap:  # the derivative of tanh is 1 - tanh^2
                grad.mul_(1 - logits.mul_(scaling.temperature / scaling.cap).square_())
            grad = grad.to(chunk.dtype)

            grad_hidden.insert(0, grad @ weight)
            if ctx.needs_input_grad[1]:
                grad_weight = grad.T @ chunk if grad_weight is None else grad_weight.addmm_(grad.T, chunk)
            if ctx.needs_input_grad[2]:
                grad_bias = grad.sum(0) if grad_bias is None else grad_bias.add_(grad.sum(0))
        return torch.cat(grad_hidden), grad_weight, grad_bias, None, None, None


class ChunkedHead(nn.Linear):
    """Replaces a model's output layer, and shares its weights.

    The chunks are looped over inside one call, because ZeRO-3 gathers the weight once per call and ranks hold
    different numbers of tokens.
    """

    def __init__(self, head: nn.Linear, config: Any) -> None:
        nn.Module.__init__(self)
        self.in_features = head.in_features
        self.out_features = head.out_features
        self.weight = head.weight
        self.register_parameter("bias", head.bias)

        multiplier = getattr(config, "logit_scale", None) or 1.0
        divisor = getattr(config, "logits_scaling", None) or 1.0
        self.scale = multiplier / divisor
        self.cap = getattr(config, "final_logit_softcapping", None)

    def forward(
        self, input: Tensor, targets: Tensor | None = None, temperature: float = 1.0, with_entropy: bool = False
    ) -> Tensor:
        """Return the log-probs of `targets`. With none, it is the plain linear layer that the model itself calls.

        `with_entropy` adds a second column, with the entropy at each position. A temperature of 0 is greedy, as in a
        sampler: the log-probs are those at 1, and a second column is 1 where the target is the likeliest token.
        """
        input = input.to(self.weight.dtype)  # some models keep their residual stream in fp32
        if targets is None:
            return small_batch.linear(input, self.weight, self.bias)
        if not temperature:
            return self._greedy_log_probs(input, targets)
        if serves(input) and not self.cap and not with_entropy:
            return TokenLogProbs.apply(input, self.weight, self.bias, targets, self.scale / temperature)

        scaling = _LogitScaling(self.scale, self.cap, temperature)
        return _ChunkedLogProbs.apply(input, self.weight, self.bias, targets, scaling, with_entropy).squeeze(1)

    @torch.no_grad()
    def _greedy_log_probs(self, hidden: Tensor, targets: Tensor) -> Tensor:
        scaling = _LogitScaling(self.scale, self.cap, 1.0)
        sizes = _chunk_sizes(hidden, len(self.weight))
        results = []
        for chunk, chunk_targets in zip(hidden.split(sizes), targets.split(sizes), strict=True):
            log_probs = scaling.apply(linear(chunk, self.weight, self.bias)).log_softmax(-1)
            is_likeliest = log_probs.argmax(-1) == chunk_targets
            results.append(torch.column_stack([log_probs.gather(1, chunk_targets[:, None]), is_likeliest.float()]))
        return torch.cat(results)

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        """Return the whole vocabulary's logits in fp32, for the few positions that are sampled from."""
        return _LogitScaling(self.scale, self.cap, temperature).apply(self(hidden))
