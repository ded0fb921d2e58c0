"""SFT on the chosen answers, which is also called rejection sampling."""

from torch import Tensor


def loss(chosen: Tensor, mean_chosen_length: float) -> Tensor:
    """Return each chosen answer's negative log-likelihood, scaled so that the mean over pairs is the mean per token.

    It is computed in fp64, so that this division and the one by the pairs round as SFT's single division does.
    """
    return -chosen.double() / mean_chosen_length
