"""Clipped importance sampling policy optimisation (MiniMax 2025)."""

from torch import Tensor

from . import grpo

advantage = grpo.advantage


def loss(log_probs: Tensor, ratio: Tensor, advantages: Tensor, clip_high: float) -> Tensor:
    """Return the REINFORCE loss, weighted by the capped ratio. The cap limits a gradient, but never removes it."""
    weights = ratio.detach().clamp(max=1 + clip_high)
    return -weights * advantages * log_probs


def clipped(ratio: Tensor, clip_high: float) -> Tensor:
    """Mark the tokens whose weight is capped."""
    return ratio > 1 + clip_high
