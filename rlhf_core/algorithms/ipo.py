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
    chosen_log_ratio = (chosen - reference_chosen) / chosen_lengths
    rejected_log_ratio = (rejected - reference_rejected) / rejected_lengths
    return (chosen_log_ratio - rejected_log_ratio - 1 / (2 * beta)).square()
