"""Measures how much two models differ, or two settings with several seeds each, and whether that is more than noise.

There are two kinds of noise. Other prompts would give other scores, and so would training again with another seed.
The first is measured by pairing the models prompt by prompt. The second takes several runs of a setting.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from .evaluations import CONFIDENCE, are_too_few, effective_count
from .intervals import MOST_DEGREES, student_quantile, variance_over_prompts

Verdict = Literal["better", "worse", "within the noise", "too few prompts"]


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


@dataclass(frozen=True)
class Scores:
    """One task's scores. `values` has a row for each seed, a column for each answer, and may hold NaN."""

    values: np.ndarray
    #: For each column, the prompt that it answers.
    prompts: Sequence[Hashable]
    #: The task's weight in an overall mean.
    weight: float = 1.0


@dataclass(frozen=True)
class _PairedTask:
    """Both sides' mean score on each of a task's prompts, with a row for each seed."""

    sides: tuple[np.ndarray, np.ndarray]
    weight: float

    @property
    def gains(self) -> np.ndarray:
        return self.sides[0].mean(axis=0) - self.sides[1].mean(axis=0)


def _paired(scores: Scores, others: Scores) -> _PairedTask | None:
    """Average each run's answers to one prompt, which are not independent. Only answers that all runs have count."""
    values = np.vstack([scores.values, others.values])
    scored = np.flatnonzero(~np.isnan(values).any(axis=0))
    if len(scored) == 0 or not scores.weight:
        return None

    numbers: dict[Hashable, int] = {}
    columns = np.array([numbers.setdefault(scores.prompts[column], len(numbers)) for column in scored.tolist()])
    means = np.array([np.bincount(columns, weights=run) for run in values[:, scored]]) / np.bincount(columns)
    seeds = len(scores.values)
    return _PairedTask((means[:seeds], means[seeds:]), scores.weight)


def _variance_of_luck(runs: np.ndarray) -> float:
    """Return how much the mean over these runs would vary through the luck of single answers alone."""
    seeds, prompts = runs.shape
    residuals = runs - runs.mean(axis=0) - runs.mean(axis=1, keepdims=True) + runs.mean()
    return float(np.square(residuals).sum()) / ((seeds - 1) * max(1, prompts - 1)) / (seeds * prompts)


def _error_and_degrees(tasks: Sequence[_PairedTask], shares: np.ndarray) -> tuple[float, float]:
    """Return the standard error of the overall gain, and its degrees of freedom.

    This is the analysis of variance for seeds crossed with prompts, with Satterthwaite's degrees of freedom.
    """
    over_prompts, uncertainty = variance_over_prompts([task.gains for task in tasks], shares)

    between_seeds = 0.0
    for side in (0, 1):
        runs_by_task = [task.sides[side] for task in tasks]
        seeds = len(runs_by_task[0])
        if seeds == 1:
            continue
        run_means = shares @ np.array([runs.mean(axis=1) for runs in runs_by_task])
        variance = run_means.var(ddof=1) / seeds
        uncertainty += variance**2 / (seeds - 1)
        # Runs also differ by luck, which the variance over prompts has counted already.
        between_seeds += variance - shares**2 @ [_variance_of_luck(runs) for runs in runs_by_task]

    if not uncertainty:
        return 0.0, MOST_DEGREES
    total = over_prompts + max(between_seeds, 0)
    return math.sqrt(total), total**2 / uncertainty


def measure_difference(tasks: Sequence[Scores], others: Sequence[Scores], comparisons: int = 1) -> Difference | None:
    """Measure one side's gain over another, as the weighted mean over their tasks. Returns None if nothing is paired.

    `comparisons` is the number of differences that are judged together. The chance that any of them is wrongly called
    clear stays at 5% (Bonferroni).
    """
    paired = [task for task in map(_paired, tasks, others) if task]
    if not paired:
        return None

    weights = np.array([task.weight for task in paired])
    shares = weights / weights.sum()
    counts = [len(task.gains) for task in paired]
    gain = float(shares @ [task.gains.mean() for task in paired])
    if are_too_few(effective_count(counts, weights.tolist()), CONFIDENCE):
        return Difference(gain, None, "too few prompts", sum(counts))

    error, degrees = _error_and_degrees(paired, shares)
    margin = error * student_quantile(CONFIDENCE, degrees)
    joint_margin = error * student_quantile(1 - (1 - CONFIDENCE) / comparisons, degrees)

    verdict: Verdict = "within the noise"
    if gain > joint_margin:
        verdict = "better"
    elif gain < -joint_margin:
        verdict = "worse"
    return Difference(gain, (gain - margin, gain + margin), verdict, sum(counts))
