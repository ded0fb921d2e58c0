"""The losses that several algorithms share. Each returns one value per token or pair, and the caller averages."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

#: Log-ratios are clamped to this before `exp`, which would overflow near 88.
MAX_LOG_RATIO = 20.0


def bradley_terry_loss(margin: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """-log P(chosen wins), where `margin` is the chosen answer's reward minus the rejected one's."""
    return -(1 - label_smoothing) * logsigmoid(margin) - label_smoothing * logsigmoid(-margin)


def probability_ratio(log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    return (log_probs - old_log_probs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def importance_weights(log_probs: Tensor, sampler_log_probs: Tensor, cap: float) -> Tensor:
    """Each token's probability under the policy over that under the sampler, whose rounding differs a little."""
    return probability_ratio(log_probs, sampler_log_probs).clamp(max=cap)


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """PPO's clipped surrogate objective."""
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip_low, 1 + clip_high) * advantages)


def outside_clip_range(ratio: Tensor, clip_low: float, clip_high: float) -> Tensor:
    return (ratio < 1 - clip_low) | (ratio > 1 + clip_high)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    clipped = old_values + (values - old_values).clamp(-clip, clip)
    return 0.5 * torch.maximum((values - returns).square(), (clipped - returns).square())


def kl_loss(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """GRPO's estimate of KL(policy, reference): r - 1 - log r, with r = reference / policy. Never negative."""
    log_ratio = (reference_log_probs - log_probs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return log_ratio.exp() - 1 - log_ratio
