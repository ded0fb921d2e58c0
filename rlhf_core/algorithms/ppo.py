"""Proximal policy optimisation (Schulman et al. 2017), with a critic."""

from torch import Tensor

from .advantages import gae, whiten
from .losses import clipped_policy_loss

loss = clipped_policy_loss


def advantage(token_rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float) -> Tensor:
    """Return the advantages by generalised advantage estimation, whitened over the step."""
    advantages, _ = gae(token_rewards, values, gamma, lam)
    return whiten(advantages, mask)
