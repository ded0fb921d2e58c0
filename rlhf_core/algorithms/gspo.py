"""Group sequence policy optimisation (Zheng et al. 2025)."""

from torch import Tensor

from . import grpo
from .losses import clipped_policy_loss, outside_clip_range, probability_ratio

advantage = grpo.advantage


def _sequence_ratio(log_probs: Tensor, old_log_probs: Tensor, mask: Tensor) -> Tensor:
    """The geometric mean of each answer's token ratios, as [answers, 1]."""
    lengths = mask.sum(1, keepdim=True)
    new, old = (each.sum(1, keepdim=True) / lengths for each in (log_probs, old_log_probs))
    return probability_ratio(new, old)


def loss(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor, clip_low: float, clip_high: float
) -> Tensor:
    """The clipped objective with one ratio for each answer."""
    return clipped_policy_loss(_sequence_ratio(log_probs, old_log_probs, mask), advantages, clip_low, clip_high)


def clipped(log_probs: Tensor, old_log_probs: Tensor, mask: Tensor, clip_low: float, clip_high: float) -> Tensor:
    """The tokens of the answers whose ratio is outside the clip range."""
    return outside_clip_range(_sequence_ratio(log_probs, old_log_probs, mask), clip_low, clip_high)
