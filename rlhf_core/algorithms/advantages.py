"""What the RL algorithms share on the way from rewards to advantages, over a whole step's answers.

Per-token tensors are [answers, longest answer], with zeros after each answer's end; `mask` marks the real tokens.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


def token_rewards(scores: Tensor, kl: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """The KL penalty on every token, and the answer's score on its last."""
    rewards = -kl_coef * kl * mask
    rewards[torch.arange(len(scores)), mask.sum(1) - 1] += scores
    return rewards


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimation. Returns the advantages and the critic's targets."""
    advantages = rewards + gamma * torch.nn.functional.pad(values[:, 1:], (0, 1)) - values
    # Each pass doubles the number of later errors that a token's sum holds, so 32,000 tokens take 15 passes.
    reach = 1
    while reach < rewards.shape[1]:
        advantages[:, :-reach] += (gamma * lam) ** reach * advantages[:, reach:]
        reach *= 2
    return advantages, advantages + values


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    real = values[mask]
    if real.min() == real.max():  # their mean may be rounded, and the division would magnify that
        return torch.zeros_like(values)
    return (values - real.mean()) * torch.rsqrt(real.var(correction=0) + 1e-8) * mask


def zero_where_equal(advantages: Tensor, groups: Tensor) -> Tensor:
    """Make the advantages exactly 0 in each group of equal rewards. Adam would turn their rounding into a full step.

    Both tensors are [prompts, answers to each].
    """
    differ = groups.amax(1, keepdim=True) > groups.amin(1, keepdim=True)
    return advantages * differ


def adapted_kl_coef(coef: float, kl: float, target: float, answers: int, horizon: int) -> float:
    """The proportional controller of Ziegler et al. (2019)."""
    error = min(max(kl / target - 1, -0.2), 0.2)
    return coef * (1 + error * min(answers / horizon, 1.0))


@dataclass(frozen=True)
class Moments:
    """The mean and variance of every reward so far."""

    count: int = 0
    mean: float = 0.0
    variance: float = 0.0

    def including(self, values: Tensor) -> Self:
        new, total = len(values), self.count + len(values)
        shift = float(values.double().mean()) - self.mean
        squares = self.variance * self.count + float(values.double().var(correction=0)) * new
        return type(self)(
            total, self.mean + shift * new / total, (squares + shift**2 * self.count * new / total) / total
        )

    def standardise(self, values: Tensor) -> Tensor:
        return (values - self.mean) / (self.variance**0.5 + 1e-6)


def overlong(lengths: Tensor, limit: int, share: float) -> Tensor:
    """How far each answer reaches into the last `share` of the length limit: 0 before it, and 1 at the limit."""
    window = share * limit
    return ((lengths - (limit - window)) / window).clamp(min=0) if window else torch.zeros(len(lengths))
