"""What a learner minimises: a loss bound to its settings and to the size of the whole optimiser batch.

An objective is called on one micro-batch and returns that micro-batch's share of the loss and of each statistic.
The shares add up, over micro-batches and ranks, to means over the whole batch, however it was divided.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..config.params import Dpo
from . import losses
from .advantages import gae
from .networks import Output
from .packing import Batch

#: Values that the driver computed for the micro-batch's trained tokens or answers, by name.
Given = Mapping[str, Tensor]
Shares = tuple[Tensor, dict[str, Tensor]]


class Objective(Protocol):
    def __call__(self, output: Output, batch: Batch, given: Given) -> Shares: ...


@dataclass(frozen=True)
class LanguageModelling:
    tokens: int
    weight: float = 1.0
    name: str = "loss"

    def __call__(self, output: Output, batch: Batch, given: Given) -> Shares:
        loss = -output.tokens.sum() / self.tokens
        return self.weight * loss, {self.name: loss}


@dataclass(frozen=True)
class Ranking:
    pairs: int

    def __call__(self, output: Output, batch: Batch, given: Given) -> Shares:
        assert output.scores is not None
        margin = output.scores[0::2] - output.scores[1::2]
        loss = losses.bradley_terry_loss(margin).sum() / self.pairs
        return loss, {"loss": loss, "accuracy": (margin > 0).sum() / self.pairs}


@dataclass(frozen=True)
class Preference:
    """DPO, IPO or SimPO. Given: `reference`, one summed log-prob per answer, except for SimPO."""

    settings: Dpo
    pairs: int
    chosen_tokens: int

    def __call__(self, output: Output, batch: Batch, given: Given) -> Shares:
        dpo = self.settings
        log_probs = batch.per_answer(output.tokens)
        rewards = log_probs if dpo.loss == "simpo" else log_probs - given["reference"]
        if dpo.loss != "dpo":
            rewards = rewards / batch.per_answer(torch.ones_like(output.tokens))
        chosen, rejected = rewards[0::2], rewards[1::2]
        if dpo.loss == "simpo":
            each = losses.simpo_loss(chosen, rejected, dpo.beta, dpo.margin, dpo.label_smoothing)
        elif dpo.loss == "ipo":
            each = losses.ipo_loss(chosen, rejected, dpo.beta)
        else:
            each = losses.dpo_loss(chosen, rejected, dpo.beta, dpo.label_smoothing)
        loss = each.sum() / self.pairs - dpo.nll_coef * log_probs[0::2].sum() / self.chosen_tokens
        return loss, {
            "loss": loss,
            "accuracy": (chosen > rejected).sum() / self.pairs,
            "margin": dpo.beta * (chosen - rejected).sum() / self.pairs,
        }


@dataclass(frozen=True)
class PolicyGradient:
    """Given, per token: `old_log_probs`, `advantages`, `importance` and, with a KL loss, `reference`."""

    tokens: int
    clip: float
    kl_coef: float = 0.0

    def __call__(self, output: Output, batch: Batch, given: Given) -> Shares:
        ratio = losses.probability_ratio(output.tokens, given["old_log_probs"])
        each = given["importance"] * losses.clipped_policy_loss(ratio, given["advantages"], self.clip)
        if self.kl_coef:
            each = each + self.kl_coef * losses.kl_loss(output.tokens, given["reference"])
        loss = each.sum() / self.tokens
        return loss, {
            "policy_loss": loss,
            "ratio": ratio.sum() / self.tokens,
            "clipped": ((ratio - 1).abs() > self.clip).sum() / self.tokens,
        }


@dataclass(frozen=True)
class OnlyUpdate:
    """For answers that get one optimiser step. Its forward pass gives the old log-probs, so no other pass has to.

    Given, per token: `sampled`, which is the sampler's log-probs, `advantages` and `reference`.
    """

    gradient: PolicyGradient
    importance_cap: float
    answers: int

    def __call__(self, output: Output, batch: Batch, given: Given) -> Shares:
        old, tokens = output.tokens.detach(), self.gradient.tokens
        importance = losses.importance_weights(old, given["sampled"], self.importance_cap)
        loss, shares = self.gradient(output, batch, {**given, "old_log_probs": old, "importance": importance})
        return loss, {
            **shares,
            "kl": (old - given["reference"]).sum() / self.answers,
            "entropy": -old.sum() / tokens,
            "sampler_gap": (old - given["sampled"]).abs().sum() / tokens,
        }


@dataclass(frozen=True)
class ValueRegression:
    """Given, per token: `old_values` and `returns`."""

    tokens: int
    clip: float

    def __call__(self, output: Output, batch: Batch, given: Given) -> Shares:
        each = losses.clipped_value_loss(output.tokens, given["old_values"], given["returns"], self.clip)
        loss = each.sum() / self.tokens
        return loss, {"value_loss": loss}


@dataclass(frozen=True)
class OnlyValueUpdate:
    """For answers that get one optimiser step, whose forward pass gives the old values. Given, per token: `rewards`."""

    regression: ValueRegression
    gamma: float
    lam: float

    def __call__(self, output: Output, batch: Batch, given: Given) -> Shares:
        old, lengths = output.tokens.detach(), batch.lengths()
        rewards, values = (
            pad_sequence(list(x.cpu().split(lengths)), batch_first=True) for x in (given["rewards"], old)
        )
        _, returns = gae(rewards, values, self.gamma, self.lam)
        targets = torch.cat([row[:length] for row, length in zip(returns, lengths, strict=True)]).to(old.device)
        return self.regression(output, batch, {"old_values": old, "returns": targets})
