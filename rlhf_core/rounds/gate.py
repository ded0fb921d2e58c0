"""The promotion gate: the checks that a round's candidate must pass to replace the champion."""

import re
from typing import Any

import numpy as np
from pydantic import BaseModel, model_validator

from ..config.params import GateSettings
from .evaluations import (
    Rows,
    are_too_few,
    means_by_prompt,
    metric_values,
    overall_mean,
    paired_differences,
    paired_gains,
    prompt_rows,
    rows_by,
)
from .intervals import confidence_interval

FAILURES_LIMIT = "must not rise by more than chance"
USER_STAGE_LIMIT = 'must exit with 0, and no metric may say "passed": false'


class Check(BaseModel, frozen=True):
    """One condition of the gate, and how a candidate did."""

    #: Such as `reward` or `kl`. For a part of the evaluation: `task/NAME`, `benchmark/NAME`, `kl/TASK` and so on.
    name: str
    passed: bool
    value: float
    #: The range that `value` has to be in or, for a check that allows for chance, its confidence interval.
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
    gains = paired_gains(rows, "reward", over="champion")
    limit = gain_limit(gate)
    if not gains.prompts:
        finding = "no held-out prompt has a reward for both answers"
        return Check(name="reward", passed=False, value=0, finding=finding, limit=limit)

    gain = gains.mean
    if gains.are_too_few(gate.confidence):
        finding = f"{gains.prompts} held-out prompts are too few to show a gain"
        if len(gains.by_task) > 1:
            finding += ", with these weights of the tasks"
        return Check(name="reward", passed=False, value=gain, finding=finding, limit=limit)

    low, high = gains.interval(gate.confidence)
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
    # A change in a share lies within these bounds, and a single episode has no others.
    low, high = np.clip(confidence_interval(changes, gate.confidence), -1, 1).tolist()
    finding = f"failed episodes {change:+.1%} over the champion"
    passed = low <= 0
    return Check(
        name="failures", passed=passed, value=change, low=low, high=high, finding=finding, limit=FAILURES_LIMIT
    )


def _kl_check(rows: Rows, max_kl: float) -> Check:
    kl = overall_mean(rows, "policy", "kl")
    return _range_check("kl", kl, f"KL to the SFT model {kl:.3g}", high=max_kl)


def _length_check(rows: Rows, max_ratio: float) -> Check:
    """Check that the candidate's answers are neither much longer nor much shorter than the SFT model's."""
    ratio = overall_mean(rows, "policy", "length") / overall_mean(rows, "baseline", "length")
    return _range_check("length", ratio, f"length {ratio:.3g} times the SFT model's", low=1 / max_ratio, high=max_ratio)


def _repetition_check(rows: Rows, max_rise: float) -> Check:
    rise = paired_gains(rows, "repetition", over="baseline").mean
    return _range_check("repetition", rise, f"repetition {rise:+.3f} over the SFT model", high=max_rise)


def _has_judge(rows: Rows) -> bool:
    """Return whether an LLM judge took part in the evaluation, even if it failed to score the first answer."""
    first_answer = rows[0]["policy"]
    return first_answer["judge"] is not None or "judge" in first_answer.get("unscored", ())


def _judge_check(rows: Rows, gate: GateSettings) -> Check:
    """Check that the LLM judge scores the candidate at most `max_judge_loss` below the champion."""
    changes = paired_gains(rows, "judge", over="champion")
    if not changes.prompts:
        finding = "no held-out prompt has a verdict on both answers"
        return Check(name="judge", passed=False, value=0, finding=finding, limit=judge_limit(gate))

    change = changes.mean
    finding = f"gain by the judge {change:+.3f} over the champion"
    return _range_check("judge", change, finding, low=_least_judge_gain(gate))


def _joint_confidence(gate: GateSettings, count: int) -> float:
    """Return the confidence that each of `count` checks needs, so that all together have the gate's (Bonferroni)."""
    return 1 - (1 - gate.confidence) / max(1, count)


def _loss_check(kind: str, name: str, gains: np.ndarray, max_loss: float, confidence: float) -> Check:
    """Check that the candidate does not clearly lose more than `max_loss` to the champion on one task or benchmark."""
    check_name = f"{kind}/{name}"
    limit = f"the interval must reach {0 - max_loss:g}"
    if len(gains) == 0:
        finding = f"the {kind} {name} has no score for both models"
        return Check(name=check_name, passed=False, value=0, finding=finding, limit=limit)

    gain = float(gains.mean())
    finding = f"gain on the {kind} {name} {gain:+.3f} over the champion"
    if are_too_few(len(gains), confidence):
        finding += f", but {len(gains)} scores are too few to show a loss"
        return Check(name=check_name, passed=True, value=gain, finding=finding, limit=limit)

    low, high = confidence_interval(gains, confidence)
    finding += f", {100 * confidence:.4g}% interval {low:+.3f} to {high:+.3f}"
    passed = high >= -max_loss
    return Check(name=check_name, passed=passed, value=gain, low=low, high=high, finding=finding, limit=limit)


def _has_reward(rows: Rows) -> bool:
    """Return whether the champion has any reward on a task. One that only a teacher trains has nothing to lose."""
    return not np.isnan(metric_values(rows, "champion", "reward")).all()


def _loss_checks(rows: Rows, gate: GateSettings) -> list[Check]:
    """Check each task and each benchmark. The more there are, the clearer a loss on one of them has to be."""
    parts = []
    if gate.max_task_loss is not None:
        for name, task_rows in rows_by(rows, "task").items():
            if _has_reward(task_rows):
                parts.append(("task", name, paired_differences(task_rows, "reward", "champion"), gate.max_task_loss))
    if gate.max_benchmark_loss is not None:
        for name, items in rows_by(rows, "benchmark").items():
            parts.append(("benchmark", name, paired_differences(items, "score", "champion"), gate.max_benchmark_loss))

    confidence = _joint_confidence(gate, len(parts))
    return [_loss_check(kind, name, gains, max_loss, confidence) for kind, name, gains, max_loss in parts]


def _limit_checks(rows: Rows, gate: GateSettings) -> list[Check]:
    """Check the KL, the length and the repetition, and the failures of any episodes."""
    checks = []
    episodes = [row for row in rows if "problem" in row["policy"]]
    if episodes:
        checks.append(_failures_check(episodes, gate))
    if gate.max_kl is not None:
        checks.append(_kl_check(rows, gate.max_kl))
    if gate.max_length_ratio is not None:
        checks.append(_length_check(rows, gate.max_length_ratio))
    if gate.max_repetition_rise is not None:
        checks.append(_repetition_check(rows, gate.max_repetition_rise))
    return checks


def _excesses(rows: Rows, check: Check) -> np.ndarray:
    """Return by how much each answer is beyond the limit of a check that has failed. Below 0 is within the limit."""
    if check.name == "failures":
        return metric_values(rows, "policy", "problem") - metric_values(rows, "champion", "problem")

    assert check.high is not None
    values = metric_values(rows, "policy", check.name)
    if check.name == "kl":
        return values - check.high

    baseline = metric_values(rows, "baseline", check.name)
    if check.name == "repetition":
        return values - baseline - check.high
    if check.value > 1:
        return values - check.high * baseline
    return baseline / check.high - values


def _broken_task_limits(rows: Rows, gate: GateSettings) -> list[Check]:
    """List the limits that the candidate clearly breaks within one task, which the other tasks would hide."""
    by_task = rows_by(rows, "task")
    if len(by_task) < 2:
        return []

    confidence = _joint_confidence(gate, len(by_task))
    broken = []
    for task, weighted_rows in by_task.items():
        task_rows = [{**row, "weight": 1.0} for row in weighted_rows]
        for check in _limit_checks(task_rows, gate):
            if check.passed:
                continue
            low, _ = confidence_interval(means_by_prompt(task_rows, _excesses(task_rows, check)), confidence)
            if low > 0:
                named = {"name": f"{check.name}/{task}", "finding": f"on the task {task}, {check.finding}"}
                broken.append(check.model_copy(update=named))
    return broken


def run_gate_checks(rows: Rows, gate: GateSettings) -> list[Check]:
    """Run the gate's checks on all rows of an evaluation's samples. The candidate is promoted if all pass.

    The check of the reward always comes first.
    """
    answers = prompt_rows(rows)
    checks = [_reward_check(answers, gate), *_loss_checks(rows, gate)]
    if not answers:
        return checks

    checks += _limit_checks(answers, gate)
    checks += _broken_task_limits(answers, gate)
    if gate.max_judge_loss is not None and _has_judge(answers):
        checks.append(_judge_check(answers, gate))
    return checks
