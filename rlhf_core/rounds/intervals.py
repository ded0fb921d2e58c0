"""Student's confidence intervals, for a mean over prompts and for a weighted mean over tasks.

Evaluations, the promotion gate and comparisons all use these. A bootstrap would be too narrow for a small task.
"""

import math
from collections.abc import Sequence

import numpy as np

#: Beyond these degrees of freedom, Student's distribution no longer changes noticeably.
MOST_DEGREES = 2000


def student_quantile(confidence: float, degrees: float) -> float:
    """Return the t for which Student's distribution has the share `confidence` between -t and t.

    With t = sqrt(degrees) * tan(angle), the density of the angle is proportional to cos(angle) ** (degrees - 1).
    """
    degrees = min(max(degrees, 1), MOST_DEGREES)
    edges = np.linspace(0, math.pi / 2, 2049)
    middles = (edges[:-1] + edges[1:]) / 2
    shares = np.cumsum(np.cos(middles) ** (degrees - 1))
    angle = np.interp(confidence, shares / shares[-1], edges[1:])
    return math.sqrt(degrees) * math.tan(angle)


def variance_over_prompts(by_task: Sequence[np.ndarray], shares: np.ndarray) -> tuple[float, float]:
    """Return the variance of the tasks' weighted mean, and how uncertain that variance is.

    The second is the denominator of Satterthwaite's degrees of freedom. There must be two values or more.
    """
    total = 0.0
    uncertainty = 0.0
    for values, share in zip(by_task, shares, strict=True):
        sample = values
        if len(sample) == 1:  # it shows no spread of its own
            sample = np.concatenate(by_task)
        variance = share**2 * sample.var(ddof=1) / len(values)
        total += variance
        uncertainty += variance**2 / (len(sample) - 1)
    return total, uncertainty


def weighted_interval(
    by_task: Sequence[np.ndarray], weights: Sequence[float], confidence: float
) -> tuple[float, float]:
    """Return the interval for the weighted mean of the tasks' means. One value alone gives no bounds."""
    if sum(len(values) for values in by_task) < 2:
        return -math.inf, math.inf
    shares = np.array(weights) / sum(weights)
    mean = float(shares @ [values.mean() for values in by_task])

    variance, uncertainty = variance_over_prompts(by_task, shares)
    if not uncertainty:
        return mean, mean
    margin = math.sqrt(variance) * student_quantile(confidence, variance**2 / uncertainty)
    return mean - margin, mean + margin


def confidence_interval(values: np.ndarray, confidence: float) -> tuple[float, float]:
    """Return the interval for the mean of these values."""
    return weighted_interval([values], [1.0], confidence)
