"""Whether a round's candidate replaces the champion."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pydantic import BaseModel

from ..config.params import Gate

RESAMPLES = 4000


class Check(BaseModel, frozen=True):
    name: str
    passed: bool
    value: float
    #: The range that `value` has to be in or, for `reward`, its confidence interval.
    low: float | None = None
    high: float | None = None
    finding: str

    @property
    def line(self) -> str:
        return f"{'passed' if self.passed else 'FAILED'}: {self.finding}"


def confidence_interval(differences: np.ndarray, confidence: float) -> tuple[float, float]:
    """A percentile bootstrap interval for the mean. The seed is fixed, so that a verdict can be repeated."""
    rng = np.random.default_rng(0)
    means = [rng.choice(differences, len(differences)).mean() for _ in range(RESAMPLES)]
    low, high = np.quantile(means, [(1 - confidence) / 2, (1 + confidence) / 2])
    return float(low), float(high)


def _within(name: str, value: float, low: float | None, high: float | None, text: str) -> Check:
    passed = (low is None or value >= low) and (high is None or value <= high)
    limits = " and ".join(f"at {word} {x + 0:.3g}" for word, x in (("least", low), ("most", high)) if x is not None)
    return Check(name=name, passed=passed, value=value, low=low, high=high, finding=f"{text} (must be {limits})")


def _reward_check(gains: np.ndarray, gate: Gate) -> Check:
    if not len(gains):
        return Check(name="reward", passed=False, value=0, finding="no held-out prompt has a reward for both answers")
    gain = float(gains.mean())
    low, high = confidence_interval(gains, gate.confidence)
    finding = f"reward {gain:+.3f}, {100 * gate.confidence:g}% interval {low:+.3f} to {high:+.3f}"
    passed = low > gate.min_gain
    finding += "" if passed else f" (must lie above {gate.min_gain:g})"
    if 0.5 ** len(gains) > (1 - gate.confidence) / 2:  # even a win on every prompt could be chance
        passed, finding = False, f"{len(gains)} held-out prompts are too few to show a gain"
    return Check(name="reward", passed=passed, value=gain, low=low, high=high, finding=finding)


def _failures_check(changes: np.ndarray, gate: Gate) -> Check:
    """Failed episodes have no reward, so a candidate that fails on the hard prompts would look good on the rest."""
    change, (low, high) = float(changes.mean()), confidence_interval(changes, gate.confidence)
    finding = f"failed episodes {change:+.1%} over the champion" + (", which is more than chance" if low > 0 else "")
    return Check(name="failures", passed=low <= 0, value=change, low=low, high=high, finding=finding)


def _judge_check(changes: np.ndarray, most_loss: float) -> Check:
    if not len(changes):
        return Check(name="judge", passed=False, value=0, finding="no held-out prompt has a verdict on both answers")
    change = float(changes.mean())
    return _within("judge", change, -most_loss, None, f"judge {change:+.3f} over the champion")


def judge_candidate(rows: Sequence[Mapping[str, Any]], gate: Gate) -> list[Check]:
    """Run the gate's checks on the rows of an evaluation's samples. The candidate is promoted if all pass."""

    def column(model: str, name: str) -> np.ndarray:
        # Where the champion is the SFT model, it did not answer a second time.
        answers = [row.get(model, row["baseline"]) for row in rows]
        if name == "problem":
            return np.array([bool(answer[name]) for answer in answers], dtype=float)
        return np.array([None if answer.get("problem") else answer[name] for answer in answers], dtype=float)

    def rise(name: str, over: str) -> np.ndarray:
        """Each prompt's mean difference, over the pairs in which both answers are scored."""
        by_prompt = defaultdict(list)
        for number, difference in enumerate(column("policy", name) - column(over, name)):
            if not np.isnan(difference):
                by_prompt[rows[number].get("group", number)].append(difference)
        return np.array([np.mean(own) for own in by_prompt.values()])

    checks = [_reward_check(rise("reward", "champion"), gate)]
    if "problem" in rows[0]["policy"]:
        checks.append(_failures_check(rise("problem", "champion"), gate))
    if gate.max_kl is not None:
        kl = float(np.nanmean(column("policy", "kl")))
        checks.append(_within("kl", kl, None, gate.max_kl, f"KL to the SFT model {kl:.3g}"))
    if (most := gate.max_length_ratio) is not None:
        ratio = float(np.nanmean(column("policy", "length")) / np.nanmean(column("baseline", "length")))
        checks.append(_within("length", ratio, 1 / most, most, f"length {ratio:.3g} times the SFT model's"))
    if gate.max_repetition_rise is not None:
        more = float(rise("repetition", "baseline").mean())
        text = f"repetition {more:+.3f} over the SFT model"
        checks.append(_within("repetition", more, None, gate.max_repetition_rise, text))
    has_judge = rows[0]["policy"]["judge"] is not None or "judge" in rows[0]["policy"].get("unscored", ())
    if gate.max_judge_loss is not None and has_judge:
        checks.append(_judge_check(rise("judge", "champion"), gate.max_judge_loss))
    return checks
