"""The objectives of RL's policy and critic, and the advantages that the policy learns from."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from ..config.ppo import PpoSettings
from ..modeling.networks import Output
from ..modeling.packing import Batch
from ..runtime.functions import NamedFunction
from . import losses
from .advantages import gae
from .checked_calls import call_checked
from .objectives import Given, Shares
from .selection import clip_test


def estimate_advantages(
    function: NamedFunction,
    ppo: PpoSettings,
    rewards: Tensor,
    token_rewards: Tensor | None,
    mask: Tensor,
    **per_token: Tensor | None,
) -> Tensor:
    """Call the advantage function on a whole step's answers. Returns [answers, longest answer]."""
    tensors = {"rewards": rewards, "token_rewards": token_rewards, "mask": mask, **per_token}
    offered = {name: values for name, values in tensors.items() if values is not None}
    settings = {"group_size": ppo.samples, "gamma": ppo.gamma, "lam": ppo.lam}
    # Unless it names them, the KL penalty that they hold goes into the loss, so `**kwargs` must not get them.
    if function.may_read("token_rewards") and not function.takes("token_rewards"):
        offered.pop("token_rewards", None)
    shapes = {"answer": rewards.shape, "token": mask.shape}
    return call_checked(function, offered | settings, shapes).detach().float()


@dataclass(frozen=True)
class PolicyGradient:
    """An RL loss.

    Given, per token: `old_log_probs`, `sampled_log_probs`, `advantages` and, with a reference, `reference_log_probs`.
    """

    compares_answers: ClassVar[bool] = False

    loss: NamedFunction
    settings: PpoSettings
    #: The optimiser step's trained tokens, and its answers.
    tokens: int
    answers: int
    #: The weight of a KL term in the loss. 0 where the KL penalty is in the rewards.
    kl_coef: float = 0.0

    def _mean(self, each: Tensor, batch: Batch) -> Tensor:
        """This batch's share of the optimiser step's loss, from a loss for each token."""
        match self.settings.part("averaging"):
            case "answer":
                return (batch.per_answer(each) / batch.mask().sum(1)).sum() / self.answers
            case "constant":
                return each.sum() / (self.answers * self.settings.max_new_tokens)
        return each.sum() / self.tokens

    def __call__(self, output: Output, batch: Batch, given: Given) -> Shares:
        (low, high), mask = self.settings.clip_bounds, batch.mask()
        log_probs = output.tokens.clone()  # taking a gradient towards the engine's own output would fire its hooks
        ratio = losses.probability_ratio(log_probs, given["old_log_probs"])
        per_token = {name: values for name, values in given.items() if name != "sampled_log_probs"}
        per_token |= {"log_probs": log_probs, "ratio": ratio}
        offered: dict[str, Any] = {name: batch.padded(values) for name, values in per_token.items()}
        offered |= {"mask": mask, "clip": self.settings.clip, "clip_low": low, "clip_high": high}
        each = call_checked(self.loss, offered, {"answer": mask.shape[:1], "token": mask.shape}, log_probs)[mask]
        cap = self.settings.importance_cap
        each = each.float() * losses.importance_weights(given["old_log_probs"], given["sampled_log_probs"], cap)
        if self.kl_coef:
            each = each + self.kl_coef * losses.kl_loss(log_probs, given["reference_log_probs"])
        if output.entropies is not None:
            each = each - self.settings.entropy_coef * output.entropies
        loss = self._mean(each, batch)
        return loss, {
            "policy_loss": loss,
            "ratio": ratio.sum() / self.tokens,
            "clipped": (clip_test(self.settings)(**offered) & mask).sum() / self.tokens,
        }


@dataclass(frozen=True)
class OnPolicyGradient:
    """`PolicyGradient` for answers that get one optimiser step, whose own forward pass gives the old log-probs."""

    compares_answers: ClassVar[bool] = False

    gradient: PolicyGradient

    def __call__(self, output: Output, batch: Batch, given: Given) -> Shares:
        old, tokens = output.tokens.detach(), self.gradient.tokens
        loss, shares = self.gradient(output, batch, {**given, "old_log_probs": old})
        if "reference_log_probs" in given:
            shares["kl"] = (old - given["reference_log_probs"]).sum() / self.gradient.settings.rollout_batch_size
        return loss, {
            **shares,
            "entropy": -old.sum() / tokens,
            "sampler_gap": (old - given["sampled_log_probs"]).abs().sum() / tokens,
        }


@dataclass(frozen=True)
class ValueRegression:
    """The critic's clipped loss. Given, per token: `old_values` and `returns`."""

    compares_answers: ClassVar[bool] = False

    tokens: int
    clip: float

    def __call__(self, output: Output, batch: Batch, given: Given) -> Shares:
        each = losses.clipped_value_loss(output.tokens, given["old_values"], given["returns"], self.clip)
        loss = each.sum() / self.tokens
        return loss, {"value_loss": loss}


@dataclass(frozen=True)
class OnPolicyValueRegression:
    """`ValueRegression` for answers that get one optimiser step, whose own forward pass gives the old values.

    Given, per token: `token_rewards`.
    """

    compares_answers: ClassVar[bool] = False

    regression: ValueRegression
    gamma: float
    lam: float

    def __call__(self, output: Output, batch: Batch, given: Given) -> Shares:
        old = output.tokens.detach()
        _, returns = gae(batch.padded(given["token_rewards"]), batch.padded(old), self.gamma, self.lam)
        return self.regression(output, batch, {"old_values": old, "returns": returns[batch.mask()]})
