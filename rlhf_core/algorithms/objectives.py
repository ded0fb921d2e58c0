"""The objectives of supervised training. An objective is a loss with its settings and the optimiser batch's size.

An objective is called on one micro-batch, and returns that micro-batch's share of the loss and of each statistic.
Over all micro-batches and ranks, the shares add up to means over the whole batch, however the batch was divided.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, Protocol

import torch
from torch import Tensor

from ..config.algorithms import PreferenceLoss
from ..config.params import DpoSettings
from ..modeling.networks import NetworkOutput
from ..modeling.packing import Batch
from ..runtime.functions import NamedFunction
from . import losses
from .checked_calls import call_checked
from .interface import PreferenceLossArguments, UnpairedLossArguments

#: Values that the driver computed for the micro-batch's trained tokens or answers, by name.
LossInputs = Mapping[str, Tensor]
#: A micro-batch's share of the loss, and its share of each statistic by name.
LossAndStatistics = tuple[Tensor, dict[str, Tensor]]


class Objective(Protocol):
    """What a model is trained to minimise."""

    #: Whether it compares a group's answers, which must then share a forward pass. Otherwise a group may be split.
    compares_answers: ClassVar[bool]

    def __call__(self, output: NetworkOutput, batch: Batch, inputs: LossInputs) -> LossAndStatistics:
        """Compute a micro-batch's share of the loss and of the statistics, from the model's output for it."""


@dataclass(frozen=True)
class LanguageModelling:
    """The next-token loss, averaged over trained tokens."""

    compares_answers: ClassVar[bool] = False

    #: The number of trained tokens in the whole optimiser step.
    tokens: int
    weight: float = 1.0
    #: The name under which the loss is reported, without its weight.
    name: str = "loss"

    def __call__(self, output: NetworkOutput, batch: Batch, inputs: LossInputs) -> LossAndStatistics:
        loss = -output.tokens.sum() / self.tokens
        return self.weight * loss, {self.name: loss}


@dataclass(frozen=True)
class RankingObjective:
    """The Bradley-Terry loss of a reward model. The batch's answers alternate between chosen and rejected."""

    compares_answers: ClassVar[bool] = True

    #: The number of pairs in the whole optimiser step.
    pairs: int

    def __call__(self, output: NetworkOutput, batch: Batch, inputs: LossInputs) -> LossAndStatistics:
        assert output.scores is not None
        margin = output.scores[0::2] - output.scores[1::2]
        loss = losses.bradley_terry_loss(margin).sum() / self.pairs
        accuracy = (margin > 0).sum() / self.pairs
        return loss, {"loss": loss, "accuracy": accuracy}


@dataclass(frozen=True)
class PreferenceObjective:
    """A preference loss, such as DPO.

    Inputs: `reference`, the reference model's summed log-prob for each answer, if the loss needs one.
    """

    compares_answers: ClassVar[bool] = True

    loss: NamedFunction
    needs: PreferenceLoss
    settings: DpoSettings
    #: The number of pairs in the whole optimiser step, and of trained tokens in their chosen answers.
    pairs: int
    chosen_tokens: int

    def __call__(self, output: NetworkOutput, batch: Batch, inputs: LossInputs) -> LossAndStatistics:
        log_probs = batch.per_answer(output.tokens)
        lengths = batch.per_answer(torch.ones_like(output.tokens))
        arguments = self._arguments(log_probs, lengths, inputs)
        chosen = arguments["chosen"]

        pair_losses = call_checked(self.loss, arguments, {"pair": chosen.shape}, log_probs)
        loss = pair_losses.sum() / self.pairs
        if self.needs.chosen_only:
            return loss.float(), {"loss": loss}
        loss = loss.float() - self.settings.nll_coef * chosen.sum() / self.chosen_tokens

        implicit_rewards = log_probs
        if self.needs.reference:
            implicit_rewards = implicit_rewards - inputs["reference"]
        if self.needs.per_token:
            implicit_rewards = implicit_rewards / lengths
        margins = implicit_rewards[0::2] - implicit_rewards[1::2]
        return loss, {
            "loss": loss,
            "accuracy": (margins > 0).sum() / self.pairs,
            "margin": self.settings.beta * margins.sum() / self.pairs,
        }

    def _arguments(self, log_probs: Tensor, lengths: Tensor, inputs: LossInputs) -> PreferenceLossArguments:
        """Split the answers' values into chosen and rejected. The two alternate, unless the batch has only chosen."""
        chosen = slice(0, None, 1) if self.needs.chosen_only else slice(0, None, 2)
        arguments = PreferenceLossArguments(
            beta=self.settings.beta,
            margin=self.settings.margin,
            label_smoothing=self.settings.label_smoothing,
            mean_chosen_length=self.chosen_tokens / self.pairs,
            chosen=log_probs[chosen],
            chosen_lengths=lengths[chosen],
        )
        if self.needs.reference:
            arguments["reference_chosen"] = inputs["reference"][chosen]
        if self.needs.chosen_only:
            return arguments

        arguments["rejected"] = log_probs[1::2]
        arguments["rejected_lengths"] = lengths[1::2]
        if self.needs.reference:
            arguments["reference_rejected"] = inputs["reference"][1::2]
        return arguments


@dataclass(frozen=True)
class UnpairedObjective:
    """A loss on single answers that are labelled good or bad, such as KTO.

    Inputs, for each answer: `reference`, the reference model's summed log-prob, and `is_good`.
    """

    compares_answers: ClassVar[bool] = False

    loss: NamedFunction
    settings: DpoSettings
    #: The number of answers in the whole optimiser step.
    answers: int
    #: An estimate of the policy's KL to the reference model, over the whole optimiser step.
    kl: float

    def __call__(self, output: NetworkOutput, batch: Batch, inputs: LossInputs) -> LossAndStatistics:
        dpo = self.settings
        log_probs = batch.per_answer(output.tokens)
        reference = inputs["reference"]
        is_good = inputs["is_good"].bool()

        arguments = UnpairedLossArguments(
            log_probs=log_probs, reference=reference, is_good=is_good, kl=self.kl, beta=dpo.beta
        )
        answer_losses = call_checked(self.loss, arguments, {"answer": is_good.shape}, log_probs)
        weights = torch.where(is_good, dpo.good_weight, dpo.bad_weight)
        loss = (answer_losses * weights).sum().float() / self.answers

        # A gain is positive if a good answer has become more likely, or a bad one less likely.
        gains = (log_probs - reference) * torch.where(is_good, 1, -1)
        return loss, {
            "loss": loss,
            "accuracy": (gains > 0).sum() / self.answers,
            "margin": dpo.beta * gains.sum() / self.answers,
            "kl": loss.new_tensor(self.kl * len(gains) / self.answers),
        }
