"""Whether a round's candidate replaces the champion."""

import re
from typing import Any

import numpy as np
from pydantic import BaseModel, model_validator

from ..config.params import GateSettings
from .evaluations import Rows, are_too_few, column, confidence_interval, differences

FAILURES_LIMIT = "must not rise by more than chance"
OWN_STAGE_LIMIT = 'must exit with 0, and no metric may say "passed": false'


class Check(BaseModel, frozen=True):
    """One condition of the gate, and how a candidate did."""

    name: str
    passed: bool
    value: float
    #: The range that `value` has to be in or, for `reward`, `failures` and `people`, its confidence interval.
    low: float | None = None
    high: float | None = None
    #: What was measured, and what the gate asked for, in words.
    finding: str
    limit: str = ""

    @model_validator(mode="before")
    @classmethod
    def _split_limit_from_stored_finding(cls, values: Any) -> Any:
        """Read a check that has no `limit` of its own. Its finding may end in one, and may not call a gain a gain."""
        if not isinstance(values, dict) or "limit" in values or "finding" not in values:
            return values
        finding = re.sub(r"^reward ([+-][\d.]+),", r"gain in reward \1 over the champion,", values["finding"])
        finding = re.sub(r"^judge (?=[+-])", "gain by the judge ", finding)
        if parts := re.fullmatch(r"(.*) \((must [^()]*)\)", finding):
            return {**values, "finding": parts[1], "limit": parts[2]}
        return {**values, "finding": finding}

    @property
    def text(self) -> str:
        return f"{self.finding} ({self.limit})" if self.limit else self.finding

    @property
    def line(self) -> str:
        return f"{'passed' if self.passed else 'FAILED'}: {self.text}"

    def limited_by(self, limit: str) -> "Check":
        """Return this check with the limit, unless it names one already."""
        return self.model_copy(update={"limit": self.limit or limit})


def gain_limit(gate: GateSettings) -> str:
    return f"the interval must lie above {gate.min_gain:g}"


def judge_limit(gate: GateSettings) -> str:
    return f"must be at least {0 - (gate.max_judge_loss or 0):.3g}"


def people_limit(gate: GateSettings) -> str:
    return f"must be above {100 * gate.min_people_win_rate:g}%"


def _within(name: str, value: float, low: float | None, high: float | None, text: str) -> Check:
    passed = (low is None or value >= low) and (high is None or value <= high)
    limits = " and ".join(f"at {word} {x + 0:.3g}" for word, x in (("least", low), ("most", high)) if x is not None)
    return Check(name=name, passed=passed, value=value, low=low, high=high, finding=text, limit=f"must be {limits}")


def _reward_check(gains: np.ndarray, gate: GateSettings) -> Check:
    limit = gain_limit(gate)
    if not len(gains):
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


def _failures_check(changes: np.ndarray, gate: GateSettings) -> Check:
    """Failed episodes have no reward, so a candidate that fails on the hard prompts would look good on the rest."""
    change = float(changes.mean())
    low, high = confidence_interval(changes, gate.confidence)
    finding = f"failed episodes {change:+.1%} over the champion"
    return Check(
        name="failures", passed=low <= 0, value=change, low=low, high=high, finding=finding, limit=FAILURES_LIMIT
    )


def _judge_check(changes: np.ndarray, gate: GateSettings) -> Check:
    if not len(changes):
        finding = "no held-out prompt has a verdict on both answers"
        return Check(name="judge", passed=False, value=0, finding=finding, limit=judge_limit(gate))
    change = float(changes.mean())
    return _within(
        "judge", change, 0 - (gate.max_judge_loss or 0), None, f"gain by the judge {change:+.3f} over the champion"
    )


def judge_candidate(rows: Rows, gate: GateSettings) -> list[Check]:
    """Run the gate's checks on the rows of an evaluation's samples. The candidate is promoted if all pass."""
    checks = [_reward_check(differences(rows, "reward", "champion"), gate)]
    if "problem" in rows[0]["policy"]:
        checks.append(_failures_check(differences(rows, "problem", "champion"), gate))
    if gate.max_kl is not None:
        kl = float(np.nanmean(column(rows, "policy", "kl")))
        checks.append(_within("kl", kl, None, gate.max_kl, f"KL to the SFT model {kl:.3g}"))
    if (most := gate.max_length_ratio) is not None:
        ratio = float(np.nanmean(column(rows, "policy", "length")) / np.nanmean(column(rows, "baseline", "length")))
        checks.append(_within("length", ratio, 1 / most, most, f"length {ratio:.3g} times the SFT model's"))
    if gate.max_repetition_rise is not None:
        more = float(differences(rows, "repetition", "baseline").mean())
        text = f"repetition {more:+.3f} over the SFT model"
        checks.append(_within("repetition", more, None, gate.max_repetition_rise, text))
    has_judge = rows[0]["policy"]["judge"] is not None or "judge" in rows[0]["policy"].get("unscored", ())
    if gate.max_judge_loss is not None and has_judge:
        checks.append(_judge_check(differences(rows, "judge", "champion"), gate))
    return checks
