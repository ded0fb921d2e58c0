"""Group sequence policy optimisation (Zheng et al. 2025)."""

from torch import Tensor

from . import grpo
from .losses import clipped_policy_loss, probability_ratio

advantage = grpo.advantage


def loss(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, mask: Tensor, clip_low: float, clip_high: float
) -> Tensor:
    """The clipped objective with one ratio for each answer: the geometric mean of its tokens' ratios."""
    lengths = mask.sum(1, keepdim=True)
    new, old = (each.sum(1, keepdim=True) / lengths for each in (log_probs, old_log_probs))
    return clipped_policy_loss(probability_ratio(new, old), advantages, clip_low, clip_high)
