"""The promotion gate: the checks that a round's candidate must pass to replace the champion."""

import re
from typing import Any

import numpy as np
from pydantic import BaseModel, model_validator

from ..config.params import GateSettings
from .evaluations import Rows, are_too_few, confidence_interval, metric_values, paired_differences

FAILURES_LIMIT = "must not rise by more than chance"
USER_STAGE_LIMIT = 'must exit with 0, and no metric may say "passed": false'


class Check(BaseModel, frozen=True):
    """One condition of the gate, and how a candidate did."""

    name: str
    passed: bool
    value: float
    #: The range that `value` has to be in or, for `reward`, `failures` and `people`, its confidence interval.
    low: float | None = None
    high: float | None = None
    #: What was measured, in words.
    finding: str
    #: What the gate asked for, in words.
    limit: str = ""

    @model_validator(mode="before")
    @classmethod
    def _read_check_stored_without_limit(cls, values: Any) -> Any:
        """Open a check that was stored without a `limit`, as those in the `outcome.json` of older rounds are.

        Such a check has one sentence, like `reward +0.1, ... (must be ...)`. Committed rounds are never rewritten,
        so it is split and reworded here on every read. This changes only the text that is shown, never a verdict.
        """
        if not isinstance(values, dict) or "limit" in values or "finding" not in values:
            return values

        finding = re.sub(r"^reward ([+-][\d.]+),", r"gain in reward \1 over the champion,", values["finding"])
        finding = re.sub(r"^judge (?=[+-])", "gain by the judge ", finding)
        parts = re.fullmatch(r"(?P<finding>.*) \((?P<limit>must [^()]*)\)", finding)
        if parts:
            return {**values, "finding": parts["finding"], "limit": parts["limit"]}
        return {**values, "finding": finding}

    @property
    def text(self) -> str:
        """The finding, with the limit in brackets."""
        if not self.limit:
            return self.finding
        return f"{self.finding} ({self.limit})"

    @property
    def line(self) -> str:
        """The text, led by `passed` or `FAILED`."""
        result = "passed" if self.passed else "FAILED"
        return f"{result}: {self.text}"

    def limited_by(self, limit: str) -> "Check":
        """Return a copy with this limit, unless the check names one already."""
        return self.model_copy(update={"limit": self.limit or limit})


def gain_limit(gate: GateSettings) -> str:
    """Say in words what the gate asks of the gain in reward."""
    return f"the interval must lie above {gate.min_gain:g}"


def judge_limit(gate: GateSettings) -> str:
    """Say in words what the gate asks of the change in the LLM judge's score."""
    return _range_limit(low=_least_judge_gain(gate), high=None)


def people_limit(gate: GateSettings) -> str:
    """Say in words what the gate asks of the candidate's win rate with people."""
    return f"must be above {100 * gate.min_people_win_rate:g}%"


def _least_judge_gain(gate: GateSettings) -> float:
    if not gate.max_judge_loss:
        return 0
    return -gate.max_judge_loss


def _range_limit(low: float | None, high: float | None) -> str:
    """Put a range into words, such as `must be at least 0.5 and at most 2`."""
    bounds = []
    # Adding 0 turns -0.0 into 0.0, which prints without a sign.
    if low is not None:
        bounds.append(f"at least {low + 0:.3g}")
    if high is not None:
        bounds.append(f"at most {high + 0:.3g}")
    return "must be " + " and ".join(bounds)


def _range_check(name: str, value: float, finding: str, low: float | None = None, high: float | None = None) -> Check:
    """Check that a value lies between `low` and `high`. NaN fails."""
    is_high_enough = low is None or value >= low
    is_low_enough = high is None or value <= high
    passed = is_high_enough and is_low_enough
    limit = _range_limit(low, high)
    return Check(name=name, passed=passed, value=value, low=low, high=high, finding=finding, limit=limit)


def _reward_check(rows: Rows, gate: GateSettings) -> Check:
    """Check that the whole confidence interval of the gain over the champion lies above `min_gain`."""
    gains = paired_differences(rows, "reward", over="champion")
    limit = gain_limit(gate)
    if len(gains) == 0:
        finding = "no held-out prompt has a reward for both answers"
        return Check(name="reward", passed=False, value=0, finding=finding, limit=limit)

    gain = float(gains.mean())
    if are_too_few(len(gains), gate.confidence):
        finding = f"{len(gains)} held-out prompts are too few to show a gain"
        return Check(name="reward", passed=False, value=gain, finding=finding, limit=limit)

    low, high = confidence_interval(gains, gate.confidence)
    interval = f"{100 * gate.confidence:g}% interval {low:+.3f} to {high:+.3f}"
    finding = f"gain in reward {gain:+.3f} over the champion, {interval}"
    passed = low > gate.min_gain
    return Check(name="reward", passed=passed, value=gain, low=low, high=high, finding=finding, limit=limit)


def _failures_check(rows: Rows, gate: GateSettings) -> Check:
    """Check that the candidate's episodes do not fail clearly more often than the champion's.

    Failed episodes have no reward, so a candidate that fails on the hard prompts would look good on the rest.
    """
    changes = paired_differences(rows, "problem", over="champion")
    change = float(changes.mean())
    low, high = confidence_interval(changes, gate.confidence)
    finding = f"failed episodes {change:+.1%} over the champion"
    passed = low <= 0
    return Check(
        name="failures", passed=passed, value=change, low=low, high=high, finding=finding, limit=FAILURES_LIMIT
    )


def _kl_check(rows: Rows, max_kl: float) -> Check:
    kl = float(np.nanmean(metric_values(rows, "policy", "kl")))
    return _range_check("kl", kl, f"KL to the SFT model {kl:.3g}", high=max_kl)


def _length_check(rows: Rows, max_ratio: float) -> Check:
    """Check that the candidate's answers are neither much longer nor much shorter than the SFT model's."""
    length = np.nanmean(metric_values(rows, "policy", "length"))
    baseline_length = np.nanmean(metric_values(rows, "baseline", "length"))
    ratio = float(length / baseline_length)
    return _range_check("length", ratio, f"length {ratio:.3g} times the SFT model's", low=1 / max_ratio, high=max_ratio)


def _repetition_check(rows: Rows, max_rise: float) -> Check:
    rise = float(paired_differences(rows, "repetition", over="baseline").mean())
    return _range_check("repetition", rise, f"repetition {rise:+.3f} over the SFT model", high=max_rise)


def _has_judge(rows: Rows) -> bool:
    """Return whether an LLM judge took part in the evaluation, even if it failed to score the first answer."""
    first_answer = rows[0]["policy"]
    return first_answer["judge"] is not None or "judge" in first_answer.get("unscored", ())


def _judge_check(rows: Rows, gate: GateSettings) -> Check:
    """Check that the LLM judge scores the candidate at most `max_judge_loss` below the champion."""
    changes = paired_differences(rows, "judge", over="champion")
    if len(changes) == 0:
        finding = "no held-out prompt has a verdict on both answers"
        return Check(name="judge", passed=False, value=0, finding=finding, limit=judge_limit(gate))

    change = float(changes.mean())
    finding = f"gain by the judge {change:+.3f} over the champion"
    return _range_check("judge", change, finding, low=_least_judge_gain(gate))


def run_gate_checks(rows: Rows, gate: GateSettings) -> list[Check]:
    """Run the gate's checks on an evaluation's samples. The candidate is promoted if all pass.

    The check of the reward always comes first.
    """
    checks = [_reward_check(rows, gate)]
    if "problem" in rows[0]["policy"]:  # the answers are episodes in an environment
        checks.append(_failures_check(rows, gate))
    if gate.max_kl is not None:
        checks.append(_kl_check(rows, gate.max_kl))
    if gate.max_length_ratio is not None:
        checks.append(_length_check(rows, gate.max_length_ratio))
    if gate.max_repetition_rise is not None:
        checks.append(_repetition_check(rows, gate.max_repetition_rise))
    if gate.max_judge_loss is not None and _has_judge(rows):
        checks.append(_judge_check(rows, gate))
    return checks
