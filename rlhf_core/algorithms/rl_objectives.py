"""The objectives of RL's policy and critic, and the call of the advantage function.

`objectives.py` explains what an objective is.
"""

from dataclasses import dataclass
from typing import ClassVar

from torch import Tensor

from ..config.ppo import PpoSettings
from ..modeling.networks import NetworkOutput
from ..modeling.packing import Batch
from ..runtime.functions import NamedFunction
from . import losses
from .advantages import gae
from .checked_calls import call_checked
from .interface import AdvantageArguments, PolicyLossArguments
from .objectives import LossAndStatistics, LossInputs
from .selection import clip_test


def estimate_advantages(
    function: NamedFunction,
    ppo: PpoSettings,
    rewards: Tensor,
    token_rewards: Tensor | None,
    mask: Tensor,
    values: Tensor | None = None,
    old_log_probs: Tensor | None = None,
    teacher_log_probs: Tensor | None = None,
) -> Tensor:
    """Call the advantage function on all of a step's answers, and return a tensor of [answers, longest answer]."""
    arguments = AdvantageArguments(rewards=rewards, mask=mask, group_size=ppo.group_size, gamma=ppo.gamma, lam=ppo.lam)
    if values is not None:
        arguments["values"] = values
    if old_log_probs is not None:
        arguments["old_log_probs"] = old_log_probs
    if teacher_log_probs is not None:
        arguments["teacher_log_probs"] = teacher_log_probs

    # Unless the function names `token_rewards`, the KL penalty goes into the loss. So `**kwargs` must not get them,
    # or the penalty would count twice.
    would_go_to_kwargs = function.may_read("token_rewards") and not function.takes("token_rewards")
    if token_rewards is not None and not would_go_to_kwargs:
        arguments["token_rewards"] = token_rewards

    advantages = call_checked(function, arguments, {"answer": rewards.shape, "token": mask.shape})
    return advantages.detach().float()


@dataclass(frozen=True)
class PolicyGradient:
    """An RL loss, with the sampler's importance weights, the KL term and the entropy bonus.

    Inputs, for each token: `old_log_probs`, `sampled_log_probs`, `advantages` and, if there is a reference model,
    `reference_log_probs`.
    """

    compares_answers: ClassVar[bool] = False

    loss: NamedFunction
    settings: PpoSettings
    #: The number of trained tokens, and of answers, in the whole optimiser step.
    tokens: int
    answers: int
    #: The weight of the KL term in the loss. It is 0 if the KL penalty is in the rewards.
    kl_coef: float = 0.0

    def __call__(self, output: NetworkOutput, batch: Batch, inputs: LossInputs) -> LossAndStatistics:
        ppo = self.settings
        # The check takes a gradient towards this tensor. On the engine's own output, that would fire its hooks.
        log_probs = output.tokens.clone()
        ratio = losses.probability_ratio(log_probs, inputs["old_log_probs"])
        arguments = self._arguments(log_probs, ratio, batch, inputs)
        mask = arguments["mask"]

        shapes = {"answer": mask.shape[:1], "token": mask.shape}
        token_losses = call_checked(self.loss, arguments, shapes, log_probs)[mask]
        weights = losses.importance_weights(inputs["old_log_probs"], inputs["sampled_log_probs"], ppo.importance_cap)
        token_losses = token_losses.float() * weights
        if self.kl_coef:
            token_losses = token_losses + self.kl_coef * losses.kl_loss(log_probs, inputs["reference_log_probs"])
        if output.entropies is not None:
            token_losses = token_losses - ppo.entropy_coef * output.entropies
        loss = self._average(token_losses, batch)

        is_clipped = clip_test(ppo)(**arguments) & mask
        return loss, {
            "policy_loss": loss,
            "ratio": ratio.sum() / self.tokens,
            "clipped": is_clipped.sum() / self.tokens,
        }

    def _arguments(self, log_probs: Tensor, ratio: Tensor, batch: Batch, inputs: LossInputs) -> PolicyLossArguments:
        """Pad the batch's per-token values to [answers, longest answer], as the loss function takes them."""
        clip_low, clip_high = self.settings.clip_bounds
        arguments = PolicyLossArguments(
            old_log_probs=batch.padded(inputs["old_log_probs"]),
            advantages=batch.padded(inputs["advantages"]),
            log_probs=batch.padded(log_probs),
            ratio=batch.padded(ratio),
            mask=batch.mask(),
            clip=self.settings.clip,
            clip_low=clip_low,
            clip_high=clip_high,
        )
        if "reference_log_probs" in inputs:
            arguments["reference_log_probs"] = batch.padded(inputs["reference_log_probs"])
        return arguments

    def _average(self, token_losses: Tensor, batch: Batch) -> Tensor:
        """Return this micro-batch's share of the optimiser step's mean loss, as `ppo.averaging` defines the mean."""
        averaging = self.settings.resolved("averaging")
        if averaging == "answer":
            answer_means = batch.per_answer(token_losses) / batch.mask().sum(1)
            return answer_means.sum() / self.answers
        if averaging == "constant":
            return token_losses.sum() / (self.answers * self.settings.max_new_tokens)
        return token_losses.sum() / self.tokens


@dataclass(frozen=True)
class OnPolicyGradient:
    """`PolicyGradient` for rollouts that get only one optimiser step.

    The policy has not changed yet, so the training forward pass also gives the old log-probs.
    """

    compares_answers: ClassVar[bool] = False

    gradient: PolicyGradient

    def __call__(self, output: NetworkOutput, batch: Batch, inputs: LossInputs) -> LossAndStatistics:
        old_log_probs = output.tokens.detach()
        loss, statistics = self.gradient(output, batch, {**inputs, "old_log_probs": old_log_probs})

        if "reference_log_probs" in inputs:
            kl = old_log_probs - inputs["reference_log_probs"]
            statistics["kl"] = kl.sum() / self.gradient.settings.rollout_batch_size
        statistics["entropy"] = -old_log_probs.sum() / self.gradient.tokens
        sampler_gaps = (old_log_probs - inputs["sampled_log_probs"]).abs()
        statistics["sampler_gap"] = sampler_gaps.sum() / self.gradient.tokens
        return loss, statistics


@dataclass(frozen=True)
class ValueRegression:
    """The critic's clipped loss.

    Inputs, for each token: `old_values` and `returns`.
    """

    compares_answers: ClassVar[bool] = False

    #: The number of trained tokens in the whole optimiser step.
    tokens: int
    clip: float

    def __call__(self, output: NetworkOutput, batch: Batch, inputs: LossInputs) -> LossAndStatistics:
        token_losses = losses.clipped_value_loss(output.tokens, inputs["old_values"], inputs["returns"], self.clip)
        loss = token_losses.sum() / self.tokens
        return loss, {"value_loss": loss}


@dataclass(frozen=True)
class OnPolicyValueRegression:
    """`ValueRegression` for rollouts that get only one optimiser step.

    The critic has not changed yet, so the training forward pass also gives the old values.
    Inputs, for each token: `token_rewards`.
    """

    compares_answers: ClassVar[bool] = False

    regression: ValueRegression
    gamma: float
    lam: float

    def __call__(self, output: NetworkOutput, batch: Batch, inputs: LossInputs) -> LossAndStatistics:
        old_values = output.tokens.detach()
        token_rewards = batch.padded(inputs["token_rewards"])
        _, returns = gae(token_rewards, batch.padded(old_values), self.gamma, self.lam)
        return self.regression(output, batch, {"old_values": old_values, "returns": returns[batch.mask()]})
