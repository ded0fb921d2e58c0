"""Group sequence policy optimisation (Zheng et al. 2025)."""

from torch import Tensor

from . import grpo
from .losses import clipped_policy_loss, outside_clip_range, probability_ratio

advantage = grpo.advantage


def _sequence_ratio(log_probs: Tensor, old_log_probs: Tensor, mask: Tensor) -> Tensor:
    """Return the geometric mean of each answer's token ratios, as [answers, 1]."""
    lengths = mask.sum(1, keepdim=True)
    mean_log_probs = log_probs.sum(1, keepdim=True) / lengths
    mean_old_log_probs = old_log_probs.sum(1, keepdim=True) / lengths
    return probability_ratio(mean_log_probs, mean_old_log_probs)


def loss(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor, clip_low: float, clip_high: float
) -> Tensor:
    """Return PPO's clipped loss, with one ratio for each whole answer."""
    ratio = _sequence_ratio(log_probs, old_log_probs, mask)
    return clipped_policy_loss(ratio, advantages, clip_low, clip_high)


def clipped(log_probs: Tensor, old_log_probs: Tensor, mask: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """Mark the answers whose ratio is outside the clip range."""
    ratio = _sequence_ratio(log_probs, old_log_probs, mask)
    return outside_clip_range(ratio, clip_low, clip_high)
