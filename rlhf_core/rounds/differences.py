"""Measures how much two models differ, or two settings with several seeds each, and whether that is more than noise.

There are two kinds of noise. Other prompts would give other scores, and so would training again with another seed.
The first is measured by pairing the models prompt by prompt. The second takes several runs of a setting.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .evaluations import CONFIDENCE, are_too_few

Verdict = Literal["better", "worse", "within the noise", "too few prompts"]
#: Beyond these degrees of freedom, Student's distribution no longer changes noticeably.
_MOST_DEGREES = 2000


@dataclass(frozen=True)
class Difference:
    """How much higher one side scores than another."""

    gain: float
    #: The 95% interval of this one gain. It is None if there are too few prompts for one.
    interval: tuple[float, float] | None
    #: `better` and `worse` allow for all the comparisons that were made with this one.
    verdict: Verdict
    #: The number of prompts, or of a benchmark's items, that both sides have a score for.
    prompts: int

    @property
    def is_clear(self) -> bool:
        """Whether the difference is more than noise."""
        return self.verdict in ("better", "worse")

    @property
    def words(self) -> str:
        """The verdict, with the reason if the interval alone would suggest another."""
        if self.is_clear or self.interval is None:
            return self.verdict
        low, high = self.interval
        if low <= 0 <= high:
            return self.verdict
        return "within the noise of so many comparisons"

    @property
    def text(self) -> str:
        """The gain and its interval, such as `+0.200 (+0.170 to +0.230)`."""
        if self.interval is None:
            return f"{self.gain:+.3f}"
        low, high = self.interval
        return f"{self.gain:+.3f} ({low:+.3f} to {high:+.3f})"


def student_quantile(confidence: float, degrees: float) -> float:
    """Return the t for which Student's distribution has the share `confidence` between -t and t.

    With t = sqrt(degrees) * tan(angle), the density of the angle is proportional to cos(angle) ** (degrees - 1).
    """
    degrees = min(max(degrees, 1), _MOST_DEGREES)
    edges = np.linspace(0, math.pi / 2, 2049)
    middles = (edges[:-1] + edges[1:]) / 2
    shares = np.cumsum(np.cos(middles) ** (degrees - 1))
    angle = np.interp(confidence, shares / shares[-1], edges[1:])
    return math.sqrt(degrees) * math.tan(angle)


def prompt_means(scores: np.ndarray, prompts: Sequence[Hashable]) -> np.ndarray:
    """Average each run's answers to the same prompt, since they are not independent.

    `scores` has a row for each run and a column for each answer, and `prompts` names each column's prompt.
    """
    numbers: dict[Hashable, int] = {}
    columns = np.array([numbers.setdefault(prompt, len(numbers)) for prompt in prompts])
    sums = np.array([np.bincount(columns, weights=run) for run in scores])
    return sums / np.bincount(columns)


def _variance_between_seeds(runs: np.ndarray) -> tuple[float, float]:
    """Return what seeds add to the variance of a setting's mean, and the whole variance that its seeds show.

    Runs also differ by the luck of their answers. The variance over prompts has that already, so it is not added.
    """
    seeds, prompts = runs.shape
    shown = float(runs.mean(axis=1).var(ddof=1)) / seeds
    residuals = runs - runs.mean(axis=0) - runs.mean(axis=1, keepdims=True) + runs.mean()
    luck = float(np.square(residuals).sum()) / ((seeds - 1) * (prompts - 1)) / (seeds * prompts)
    return shown - luck, shown


def _error_and_degrees(runs: np.ndarray, other_runs: np.ndarray) -> tuple[float, float]:
    """Return the standard error of the difference of two settings' means, and its degrees of freedom.

    This is the analysis of variance for seeds crossed with prompts, with Satterthwaite's degrees of freedom.
    """
    gains = runs.mean(axis=0) - other_runs.mean(axis=0)
    over_prompts = float(gains.var(ddof=1)) / len(gains)
    uncertainty = over_prompts**2 / (len(gains) - 1)

    between_seeds = 0.0
    for side in (runs, other_runs):
        if len(side) > 1:
            added, shown = _variance_between_seeds(side)
            between_seeds += added
            uncertainty += shown**2 / (len(side) - 1)

    variance = over_prompts + max(between_seeds, 0)
    if not uncertainty:
        return 0.0, _MOST_DEGREES
    return math.sqrt(variance), variance**2 / uncertainty


def measure_difference(
    runs: np.ndarray, other_runs: np.ndarray, prompts: Sequence[Hashable], comparisons: int = 1
) -> Difference | None:
    """Measure the gain of `runs` over `other_runs`. Returns None if no answer has a score on both sides.

    Each side has a row of scores for each of its seeds, and a column for each answer. `prompts` names each column's
    prompt. A column with a NaN is left out. `comparisons` is the number of differences that are judged together: the
    chance that any of them is wrongly called clear stays at 5% (Bonferroni).
    """
    scores = np.vstack([runs, other_runs])
    scored = np.flatnonzero(~np.isnan(scores).any(axis=0))
    if len(scored) == 0:
        return None

    means = prompt_means(scores[:, scored], [prompts[column] for column in scored])
    runs, other_runs = np.split(means, [len(runs)])
    gain = float(runs.mean() - other_runs.mean())
    count = means.shape[1]
    if are_too_few(count, CONFIDENCE):
        return Difference(gain, None, "too few prompts", count)

    error, degrees = _error_and_degrees(runs, other_runs)
    margin = error * student_quantile(CONFIDENCE, degrees)
    joint_margin = error * student_quantile(1 - (1 - CONFIDENCE) / comparisons, degrees)

    verdict: Verdict = "within the noise"
    if gain > joint_margin:
        verdict = "better"
    elif gain < -joint_margin:
        verdict = "worse"
    return Difference(gain, (gain - margin, gain + margin), verdict, count)
