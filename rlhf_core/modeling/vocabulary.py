"""Log-probs of chosen tokens, computed in chunks so that memory never grows as tokens x vocabulary."""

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


def _scaled(raw: Tensor, scale: float, cap: float | None, temperature: float) -> Tensor:
    logits = raw.float()
    if cap:
        return logits.mul_(scale / cap).tanh_().mul_(cap / temperature)
    return logits if scale == temperature else logits.mul_(scale / temperature)


def _entropies(log_probs: Tensor) -> Tensor:
    return -log_probs.exp().mul_(log_probs).sum(-1)


class _TokenLogProbs(torch.autograd.Function):
    """Gives [tokens, 1] of log-probs or, `with_entropy`, [tokens, 2] with each position's entropy as well."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        scaling: tuple[Any, ...],
        with_entropy: bool,
    ) -> Tensor:
        rows = max(1, (CHUNK_ELEMENTS_CPU if hidden.is_cpu else CHUNK_ELEMENTS_DEVICE) // len(weight))
        whole = max(0, len(hidden) - 1) // rows
        sizes = [len(hidden) - whole * rows, *[rows] * whole]
        picked = []
        for h, target in zip(hidden.split(sizes), targets.split(sizes), strict=True):
            log_probs = _scaled(linear(h, weight, bias), *scaling).log_softmax(-1)
            own = log_probs.gather(1, target[:, None])
            picked.append(torch.column_stack([own, _entropies(log_probs)]) if with_entropy else own)
        ctx.save_for_backward(hidden, weight, bias, targets)
        # The last chunk is still in memory, so the backward pass need not compute it again. The short one is first.
        ctx.kept = log_probs if any(ctx.needs_input_grad) and not with_entropy else None
        ctx.sizes, ctx.scaling, ctx.with_entropy = sizes, scaling, with_entropy
        return torch.cat(picked)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets = ctx.saved_tensors
        scale, cap, temperature = ctx.scaling
        grad_hidden: list[Tensor] = []
        grad_weight = grad_bias = None
        chunks = zip(hidden.split(ctx.sizes), targets.split(ctx.sizes), grads[0].split(ctx.sizes), strict=True)
        for h, target, upstream in reversed(list(chunks)):
            if ctx.kept is None or cap:
                logits = _scaled(linear(h, weight, bias), *ctx.scaling)
                grad = logits.softmax(-1)
            else:
                grad = ctx.kept.exp_()
            ctx.kept = None
            chosen = torch.arange(len(h), device=h.device), target
            if ctx.with_entropy:  # the entropy's gradient towards a logit is -p (log p + entropy)
                terms = torch.xlogy(grad, grad)
                terms.addcmul_(grad, terms.sum(-1, keepdim=True), value=-1)
                grad[chosen] -= 1
                grad.mul_(upstream[:, :1]).addcmul_(terms, upstream[:, 1:]).mul_(-scale / temperature)
            else:
                grad[chosen] -= 1
                grad.mul_(upstream * (-scale / temperature))
            if cap:
                grad.mul_(1 - logits.mul_(temperature / cap).square_())
            grad = grad.to(h.dtype)
            grad_hidden.insert(0, grad @ weight)
            if ctx.needs_input_grad[1]:
                grad_weight = grad.T @ h if grad_weight is None else grad_weight.addmm_(grad.T, h)
            if ctx.needs_input_grad[2]:
                grad_bias = grad.sum(0) if grad_bias is None else grad_bias.add_(grad.sum(0))
        return torch.cat(grad_hidden), grad_weight, grad_bias, None, None, None


class ChunkedHead(nn.Linear):
    """Takes the place of a model's output layer, and shares its weights.

    The chunks are looped over inside one call, because ZeRO-3 gathers the weight once per call and ranks hold
    different numbers of tokens.
    """

    def __init__(self, head: nn.Linear, config: Any) -> None:
        nn.Module.__init__(self)
        self.in_features, self.out_features = head.in_features, head.out_features
        self.weight = head.weight
        self.register_parameter("bias", head.bias)
        self.scale = (getattr(config, "logit_scale", None) or 1.0) / (getattr(config, "logits_scaling", None) or 1.0)
        self.cap = getattr(config, "final_logit_softcapping", None)

    def forward(
        self, input: Tensor, targets: Tensor | None = None, temperature: float = 1.0, with_entropy: bool = False
    ) -> Tensor:
        """Return the log-probs of `targets`. With none, it is the plain linear layer that the model itself calls.

        `with_entropy` adds a second column, with the entropy at each position.
        """
        input = input.to(self.weight.dtype)  # some models keep their residual stream in fp32
        if targets is None:
            return small_batch.linear(input, self.weight, self.bias)
        if serves(input) and not self.cap and not with_entropy:
            return TokenLogProbs.apply(input, self.weight, self.bias, targets, self.scale / temperature)
        scaling = (self.scale, self.cap, temperature)
        return _TokenLogProbs.apply(input, self.weight, self.bias, targets, scaling, with_entropy).squeeze(1)

    def logits(self, hidden: Tensor, temperature: float = 1.0) -> Tensor:
        """Return the whole vocabulary's logits in fp32, for the few positions that are sampled from."""
        return _scaled(self(hidden), self.scale, self.cap, temperature)
