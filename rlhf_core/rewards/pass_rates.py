"""Estimates pass@k: the chance that at least one of k answers to a prompt passes."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

CONFIDENCE = 0.95


def pass_at(k: int, samples: int, passed: int) -> float:
    """Estimate pass@k for one prompt, with the unbiased estimator of Chen et al. (2021)."""
    return 1 - math.comb(samples - passed, k) / math.comb(samples, k)


def wilson_interval(share: float, count: int, confidence: float = CONFIDENCE) -> list[float]:
    """Return Wilson's confidence interval for a mean of `count` values between 0 and 1.

    It is wider than necessary unless each value is exactly 0 or 1.
    """
    z = NormalDist().inv_cdf((1 + confidence) / 2)
    centre = share + z**2 / (2 * count)
    half_width = z * math.sqrt(share * (1 - share) / count + z**2 / (4 * count**2))
    denominator = 1 + z**2 / count
    low = (centre - half_width) / denominator
    high = (centre + half_width) / denominator

    # Rounding must not move a bound past the mean, or outside 0 to 1.
    return [max(0.0, min(low, share)), min(1.0, max(high, share))]


def pass_rates(verdicts: Sequence[Sequence[bool]], samples: int) -> dict[str, dict]:
    """Estimate pass@k and its interval for k = 1, 2, 4 and so on, and for k = `samples`.

    `verdicts` says for each prompt which of its scored answers passed. A prompt counts if it has at least k of them.
    """
    powers_of_two = [2**power for power in range(samples.bit_length())]
    rates = {}
    intervals = {}
    for k in sorted({*powers_of_two, samples}):
        estimates = []
        for passes in verdicts:
            if len(passes) >= k:
                estimates.append(pass_at(k, len(passes), sum(passes)))
        if estimates:
            rate = fmean(estimates)
            rates[str(k)] = rate
            intervals[str(k)] = wilson_interval(rate, len(estimates))
    return {"pass_at_k": rates, "pass_at_k_interval": intervals}
