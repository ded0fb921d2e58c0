"""The losses that several algorithms share. Each returns one value per token or pair, and the caller averages."""

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

#: Log-ratios are clamped to this before `exp`, which would overflow near 88.
MAX_LOG_RATIO = 20.0


def bradley_terry_loss(margin: Tensor, label_smoothing: float = 0.0) -> Tensor:
    """Return -log P(chosen wins), where `margin` is the chosen answer's reward minus the rejected one's."""
    return -(1 - label_smoothing) * logsigmoid(margin) - label_smoothing * logsigmoid(-margin)


def probability_ratio(log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    """Return the new probability divided by the old one, kept finite."""
    return (log_probs - old_log_probs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO).exp()


def importance_weights(log_probs: Tensor, sampler_log_probs: Tensor, cap: float) -> Tensor:
    """Return each token's probability under the policy divided by that under the sampler, up to `cap`.

    The two differ a little even with the same weights, because the sampler rounds differently.
    """
    return probability_ratio(log_probs, sampler_log_probs).clamp(max=cap)


def clipped_policy_loss(ratio: Tensor, advantages: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """Return PPO's clipped surrogate loss."""
    unclipped = ratio * advantages
    clipped = ratio.clamp(1 - clip_low, 1 + clip_high) * advantages
    return -torch.minimum(unclipped, clipped)


def outside_clip_range(ratio: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """Mark the tokens whose ratio is outside the clip range."""
    return (ratio < 1 - clip_low) | (ratio > 1 + clip_high)


def clipped_value_loss(values: Tensor, old_values: Tensor, returns: Tensor, clip: float) -> Tensor:
    """Return PPO's value loss: half the squared error of the value or of the clipped value, whichever is larger."""
    clipped_values = old_values + (values - old_values).clamp(-clip, clip)
    error = (values - returns).square()
    clipped_error = (clipped_values - returns).square()
    return 0.5 * torch.maximum(error, clipped_error)


def kl_loss(log_probs: Tensor, reference_log_probs: Tensor) -> Tensor:
    """Estimate KL(policy, reference) as GRPO does: r - 1 - log r, with r = reference / policy. It is never negative."""
    log_ratio = (reference_log_probs - log_probs).clamp(-MAX_LOG_RATIO, MAX_LOG_RATIO)
    return log_ratio.exp() - 1 - log_ratio
