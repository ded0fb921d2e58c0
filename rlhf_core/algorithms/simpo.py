"""Simple preference optimisation (Meng et al. 2024): mean log-probs and a target margin, with no reference."""

from torch import Tensor

from .losses import bradley_terry_loss


def loss(
    chosen: Tensor,
    rejected: Tensor,
    chosen_lengths: Tensor,
    rejected_lengths: Tensor,
    beta: float,
    margin: float,
    label_smoothing: float,
) -> Tensor:
    """Return the Bradley-Terry loss on the gap between the answers' mean log-probs, which should exceed `margin`."""
    gap = chosen / chosen_lengths - rejected / rejected_lengths
    return bradley_terry_loss(beta * gap - margin, label_smoothing)
