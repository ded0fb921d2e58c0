"""Dr. GRPO (Liu et al. 2025): GRPO without its divisions by the standard deviation and by the length."""

from torch import Tensor

from .advantages import zero_where_equal
from .losses import clipped_policy_loss

loss = clipped_policy_loss


def advantage(rewards: Tensor, group_size: int) -> Tensor:
    """Subtract from each reward the mean reward of the answers to its prompt."""
    groups = rewards.view(-1, group_size)
    centred = groups - groups.mean(1, keepdim=True)
    return zero_where_equal(centred, groups).flatten()
