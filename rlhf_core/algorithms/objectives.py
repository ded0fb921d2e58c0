"""What a learner minimises: a loss bound to its settings and to the size of the whole optimiser batch.

An objective is called on one micro-batch and returns that micro-batch's share of the loss and of each statistic.
The shares add up, over micro-batches and ranks, to means over the whole batch, however it was divided.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

import torch
from torch import Tensor

from ..config.algorithms import PreferenceLoss
from ..config.params import DpoSettings
from ..modeling.networks import Output
from ..modeling.packing import Batch
from ..runtime.functions import NamedFunction
from . import losses
from .checked_calls import call_checked

#: Values that the driver computed for the micro-batch's trained tokens or answers, by name.
Given = Mapping[str, Tensor]
Shares = tuple[Tensor, dict[str, Tensor]]


class Objective(Protocol):
    #: Whether it compares a group's answers, which must then share a forward pass. Otherwise a group may be cut.
    compares_answers: ClassVar[bool]

    def __call__(self, output: Output, batch: Batch, given: Given) -> Shares: ...


@dataclass(frozen=True)
class LanguageModelling:
    compares_answers: ClassVar[bool] = False

    tokens: int
    weight: float = 1.0
    name: str = "loss"

    def __call__(self, output: Output, batch: Batch, given: Given) -> Shares:
        loss = -output.tokens.sum() / self.tokens
        return self.weight * loss, {self.name: loss}


@dataclass(frozen=True)
class Ranking:
    compares_answers: ClassVar[bool] = True

    pairs: int

    def __call__(self, output: Output, batch: Batch, given: Given) -> Shares:
        assert output.scores is not None
        margin = output.scores[0::2] - output.scores[1::2]
        loss = losses.bradley_terry_loss(margin).sum() / self.pairs
        return loss, {"loss": loss, "accuracy": (margin > 0).sum() / self.pairs}


@dataclass(frozen=True)
class Preference:
    """A preference loss. Given, if it needs a reference: `reference`, one summed log-prob per answer."""

    compares_answers: ClassVar[bool] = True

    loss: NamedFunction
    needs: PreferenceLoss
    settings: DpoSettings
    pairs: int
    chosen_tokens: int

    def __call__(self, output: Output, batch: Batch, given: Given) -> Shares:
        dpo = self.settings
        log_probs = batch.per_answer(output.tokens)
        lengths = batch.per_answer(torch.ones_like(output.tokens))
        offered: dict[str, Any] = {"beta": dpo.beta, "margin": dpo.margin, "label_smoothing": dpo.label_smoothing}
        offered["mean_chosen_length"] = self.chosen_tokens / self.pairs
        sides = ("chosen",) if self.needs.chosen_only else ("chosen", "rejected")
        for index, side in enumerate(sides):
            answers = slice(index, None, len(sides))
            offered[side] = log_probs[answers]
            offered[f"{side}_lengths"] = lengths[answers]
            if self.needs.reference:
                offered[f"reference_{side}"] = given["reference"][answers]
        loss = call_checked(self.loss, offered, {"pair": offered["chosen"].shape}, log_probs).sum() / self.pairs
        if self.needs.chosen_only:
            return loss.float(), {"loss": loss}

        loss = loss.float() - dpo.nll_coef * offered["chosen"].sum() / self.chosen_tokens
        rewards = log_probs - given["reference"] if self.needs.reference else log_probs
        if self.needs.per_token:
            rewards = rewards / lengths
        gaps = rewards[0::2] - rewards[1::2]
        return loss, {
            "loss": loss,
            "accuracy": (gaps > 0).sum() / self.pairs,
            "margin": dpo.beta * gaps.sum() / self.pairs,
        }


@dataclass(frozen=True)
class Unpaired:
    """A loss on single answers. Given, for each answer: `reference`, its summed log-prob, and `is_good`."""

    compares_answers: ClassVar[bool] = False

    loss: NamedFunction
    settings: DpoSettings
    answers: int
    #: An estimate of the policy's KL to the reference, over the whole batch.
    kl: float

    def __call__(self, output: Output, batch: Batch, given: Given) -> Shares:
        dpo, log_probs, is_good = self.settings, batch.per_answer(output.tokens), given["is_good"].bool()
        offered = {"log_probs": log_probs, "reference": given["reference"], "is_good": is_good}
        each = call_checked(
            self.loss, offered | {"kl": self.kl, "beta": dpo.beta}, {"answer": is_good.shape}, log_probs
        )
        loss = (each * torch.where(is_good, dpo.good_weight, dpo.bad_weight)).sum().float() / self.answers
        gains = (log_probs - given["reference"]) * torch.where(is_good, 1, -1)
        return loss, {
            "loss": loss,
            "accuracy": (gains > 0).sum() / self.answers,
            "margin": dpo.beta * gains.sum() / self.answers,
            "kl": loss.new_tensor(self.kl * len(gains) / self.answers),
        }
