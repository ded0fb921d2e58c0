"""Group relative policy optimisation (Shao et al. 2024)."""

from torch import Tensor

from .advantages import zero_where_equal
from .losses import clipped_policy_loss

loss = clipped_policy_loss


def advantage(rewards: Tensor, group_size: int) -> Tensor:
    """Standardise each reward among the answers to its prompt."""
    groups = rewards.view(-1, group_size)
    centred = groups - groups.mean(1, keepdim=True)
    standardised = centred / (groups.std(1, keepdim=True) + 1e-4)
    return zero_where_equal(standardised, groups).flatten()
