"""Identity preference optimisation (Azar et al. 2023), on log-ratios per token."""

from torch import Tensor


def loss(
    chosen: Tensor,
    rejected: Tensor,
    reference_chosen: Tensor,
    reference_rejected: Tensor,
    chosen_lengths: Tensor,
    rejected_lengths: Tensor,
    beta: float,
) -> Tensor:
    """Return the squared distance of each pair's margin from its target, 1 / (2 * beta)."""
    chosen_log_ratio = (chosen - reference_chosen) / chosen_lengths
    rejected_log_ratio = (rejected - reference_rejected) / rejected_lengths
    margin = chosen_log_ratio - rejected_log_ratio
    return (margin - 1 / (2 * beta)).square()
