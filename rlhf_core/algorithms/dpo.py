"""Direct preference optimisation (Rafailov et al. 2023)."""

from torch import Tensor

from .losses import bradley_terry_loss


def loss(
    chosen: Tensor,
    rejected: Tensor,
    reference_chosen: Tensor,
    reference_rejected: Tensor,
    beta: float,
    label_smoothing: float,
) -> Tensor:
    """Return the Bradley-Terry loss, with `beta` times the log-ratio to the reference as each answer's reward."""
    chosen_log_ratio = chosen - reference_chosen
    rejected_log_ratio = rejected - reference_rejected
    return bradley_terry_loss(beta * (chosen_log_ratio - rejected_log_ratio), label_smoothing)
