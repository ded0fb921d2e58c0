"""Odds ratio preference optimisation (Hong et al. 2024): SFT on the chosen answer, plus an odds ratio term."""

import torch
from torch import Tensor

from .losses import bradley_terry_loss


def _log_odds(log_prob: Tensor) -> Tensor:
    """Return log(p / (1 - p)). The clamp keeps it finite for an answer that the policy is certain of."""
    return log_prob - torch.log(-torch.expm1(log_prob.clamp(max=-1e-6)))


def loss(chosen: Tensor, rejected: Tensor, chosen_lengths: Tensor, rejected_lengths: Tensor, beta: float) -> Tensor:
    """Return the SFT loss plus `beta` times the odds ratio loss. `beta` is the paper's lambda."""
    mean_chosen = chosen / chosen_lengths
    mean_rejected = rejected / rejected_lengths
    log_odds_ratio = _log_odds(mean_chosen) - _log_odds(mean_rejected)
    return -mean_chosen + beta * bradley_terry_loss(log_odds_ratio)
