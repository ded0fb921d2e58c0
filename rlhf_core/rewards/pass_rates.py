"""pass@k: the chance that at least one of k answers to a prompt passes."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

CONFIDENCE = 0.95


def pass_at(k: int, samples: int, passed: int) -> float:
    """The unbiased estimator of Chen et al. (2021), for one prompt."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def wilson_interval(share: float, count: int, confidence: float = CONFIDENCE) -> list[float]:
    """Wilson's interval for a mean of `count` values from 0 to 1. It is on the wide side unless each is 0 or 1."""
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    centre = share + z**2 / (2 * count)
    reach = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    low, high = ((centre + side * reach) / (1 + z**2 / count) for side in (-1, 1))
    return [max(0.0, min(low, share)), min(1.0, max(high, share))]


def pass_rates(verdicts: Sequence[Sequence[bool]], samples: int) -> dict[str, dict]:
    """Estimate pass@k for k = 1, 2, 4 and so on up to `samples`, from each prompt's scored answers.

    A prompt counts for a k if it has that many.
    """
    rates, intervals = {}, {}
    for k in sorted({samples, *(2**power for power in range(samples.bit_length()))}):
        if each := [pass_at(k, len(own), sum(own)) for own in verdicts if len(own) >= k]:
            rates[str(k)] = fmean(each)
            intervals[str(k)] = wilson_interval(fmean(each), len(each))
    return {"pass_at_k": rates, "pass_at_k_interval": intervals}
