"""Kahneman-Tversky optimisation (Ethayarajh et al. 2024), which learns from single answers that are good or bad."""

import torch
from torch import Tensor


def loss(log_probs: Tensor, reference: Tensor, is_good: Tensor, kl: float, beta: float) -> Tensor:
    """Return each answer's loss. A good answer's log-ratio should lie above `kl`, and a bad answer's below it."""
    gain = log_probs - reference - kl
    return 1 - torch.sigmoid(beta * torch.where(is_good, gain, -gain))
