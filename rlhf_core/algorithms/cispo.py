"""Clipped importance sampling policy optimisation (MiniMax 2025)."""

from torch import Tensor

from . import grpo

advantage = grpo.advantage


def loss(log_probs: Tensor, ratio: Tensor, advantages: Tensor, clip_high: float) -> Tensor:
    """REINFORCE, weighted by the capped ratio. The cap limits a token's gradient, and never takes it away."""
    return -ratio.detach().clamp(max=1 + clip_high) * advantages * log_probs


def clipped(ratio: Tensor, clip_high: float) -> Tensor:
    """The tokens whose weight is capped."""
    return ratio > 1 + clip_high
