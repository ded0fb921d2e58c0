"""Helpers that the RL algorithms share to turn a step's rewards into advantages.

Per-token tensors are [answers, longest answer], with zeros after each answer's end. `mask` marks the real tokens.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor


def token_rewards(scores: Tensor, kl: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    """Return a reward for each token: the KL penalty, plus the answer's score on its last token."""
    rewards = -kl_coef * kl * mask
    answers = torch.arange(len(scores))
    last_tokens = mask.sum(1) - 1
    rewards[answers, last_tokens] += scores
    return rewards


def gae(rewards: Tensor, values: Tensor, gamma: float, lam: float) -> tuple[Tensor, Tensor]:
    """Return the advantages by generalised advantage estimation, and the returns that the critic is trained on."""
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = rewards + gamma * next_values - values

    # Each token starts with its own TD error. Each pass doubles the number of later errors in its discounted sum,
    # so 32,000 tokens take 15 passes.
    reach = 1
    while reach < rewards.shape[1]:
        advantages[:, :-reach] += (gamma * lam) ** reach * advantages[:, reach:]
        reach *= 2
    return advantages, advantages + values


def whiten(values: Tensor, mask: Tensor) -> Tensor:
    """Shift and scale the values of the real tokens to a mean of 0 and a variance of 1."""
    real_values = values[mask]
    if real_values.min() == real_values.max():
        # The mean of equal values may be rounded, and the division would magnify that error.
        return torch.zeros_like(values)
    centred = values - real_values.mean()
    return centred * torch.rsqrt(real_values.var(correction=0) + 1e-8) * mask


def zero_where_equal(advantages: Tensor, groups: Tensor) -> Tensor:
    """Set the advantages to exactly 0 in each group whose rewards are all equal.

    Adam would turn their rounding errors into a full step. Both tensors are [prompts, answers to each prompt].
    """
    rewards_differ = groups.amax(1, keepdim=True) > groups.amin(1, keepdim=True)
    return advantages * rewards_differ


def adapted_kl_coef(coef: float, kl: float, target: float, answers: int, horizon: int) -> float:
    """Move the KL coefficient so that the KL approaches `target`, with the controller of Ziegler et al. (2019)."""
    relative_error = kl / target - 1
    clipped_error = min(max(relative_error, -0.2), 0.2)
    share_of_horizon = min(answers / horizon, 1.0)
    return coef * (1 + clipped_error * share_of_horizon)


@dataclass(frozen=True)
class Moments:
    """The running mean and variance of all rewards so far."""

    count: int = 0
    mean: float = 0.0
    variance: float = 0.0

    def including(self, values: Tensor) -> Self:
        """Return the moments after adding a batch of values."""
        batch_count = len(values)
        batch_mean = float(values.double().mean())
        batch_variance = float(values.double().var(correction=0))

        count = self.count + batch_count
        shift = batch_mean - self.mean
        mean = self.mean + shift * batch_count / count
        squares_within = self.variance * self.count + batch_variance * batch_count
        squares_between = shift**2 * self.count * batch_count / count
        return type(self)(count, mean, (squares_within + squares_between) / count)

    def standardise(self, values: Tensor) -> Tensor:
        """Subtract the mean from the values, and divide them by the standard deviation."""
        return (values - self.mean) / (self.variance**0.5 + 1e-6)


def overlong_share(lengths: Tensor, limit: Tensor | int, share: float) -> Tensor:
    """Return how far each answer reaches into the last `share` of its length limit: 0 before it, 1 at the limit."""
    if not share:
        return torch.zeros(len(lengths))
    window = share * limit
    window_start = limit - window
    return ((lengths - window_start) / window).clamp(min=0)
