"""REINFORCE++ (Hu 2025): PPO's update with no critic."""

import torch
from torch import Tensor

from .advantages import gae, whiten
from .losses import clipped_policy_loss

loss = clipped_policy_loss


def advantage(token_rewards: Tensor, mask: Tensor, gamma: float) -> Tensor:
    """Return each token's discounted reward to go, whitened over the step."""
    rewards_to_go, _ = gae(token_rewards, torch.zeros_like(token_rewards), gamma, lam=1.0)
    return whiten(rewards_to_go, mask)
