"""REINFORCE leave-one-out (Ahmadian et al. 2024)."""

from torch import Tensor

from .advantages import zero_where_equal
from .losses import clipped_policy_loss

loss = clipped_policy_loss


def advantage(token_rewards: Tensor, group_size: int) -> Tensor:
    """Subtract from each answer's total reward the mean of the other answers to its prompt."""
    groups = token_rewards.sum(1).view(-1, group_size)
    mean_of_others = (groups.sum(1, keepdim=True) - groups) / (group_size - 1)
    return zero_where_equal(groups - mean_of_others, groups).flatten()
