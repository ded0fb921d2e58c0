"""SFT on the chosen answers, which is also called rejection sampling."""

from torch import Tensor


def loss(chosen: Tensor, mean_chosen_length: float) -> Tensor:
    """Averaged over pairs, this is the mean per token. In fp64, the two divisions round as SFT's single one does."""
    return -chosen.double() / mean_chosen_length
