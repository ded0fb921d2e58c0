"""Kahneman-Tversky optimisation (Ethayarajh et al. 2024), which learns from single answers that are good or bad."""

import torch
from torch import Tensor


def loss(log_probs: Tensor, reference: Tensor, is_good: Tensor, kl: float, beta: float) -> Tensor:
    """Each answer's loss. `kl` is the reference point: a good answer should lie above it, and a bad one below."""
    gain = log_probs - reference - kl
    return 1 - torch.sigmoid(beta * torch.where(is_good, gain, -gain))
