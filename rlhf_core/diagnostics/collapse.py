"""Watches an RL run for signs of collapse. Each alarm names the step where it began, and a setting to try.

Learning a task with one right answer also lowers entropy and length, and raises KL. So such a change raises an alarm
only if it comes with harm: a reward that is no better than at the start, or answers that ignore their prompts.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from ..config.ppo import PpoSettings

#: One step's row of `plots/ppo.json`.
StepMetrics = Mapping[str, float]

#: The number of steps that a metric is averaged over.
WINDOW = 3
#: A length or an entropy has collapsed when it has fallen to this share of its start.
FALLEN = 0.3
#: The KL beyond which a reward model's scores cannot be trusted.
KL_PER_TOKEN = 1.0
KL_PER_ANSWER = 20.0
#: A KL per token below this is too negative to be noise.
NEGATIVE_KL_PER_TOKEN = -0.05
#: A rise in `sameness` or `repetition` that no task explains.
RISEN = 0.3
#: The same for the share of answers that are cut off.
TRUNCATION_RISEN = 0.5
#: Above this `sameness`, nearly every prompt gets the same answer. A task with two right answers gives 0.5.
ONE_ANSWER = 0.85
#: Shorter answers have too few trigrams for `repetition` to mean anything.
REPEATING_LENGTH = 10
#: A step belongs to a change if its metric has come this share of the way from its first value to its present one.
ONSET = 0.25


def _task_prefixes(step: StepMetrics) -> list[str]:
    """Return `task/NAME/` for each task that has rewards in a step."""
    matches = [re.fullmatch(r"(task/[^/]+/)reward_std", metric) for metric in step]
    return [match[1] for match in matches if match]


def _has_constant_rewards(step: StepMetrics) -> bool:
    """Check whether all of a step's rewards are equal, or those within each task. A lone answer shows nothing."""
    prefixes = _task_prefixes(step)
    is_constant = [step[f"{prefix}reward_std"] == 0 and step[f"{prefix}answers"] > 1 for prefix in prefixes]
    return step["reward_std"] == 0 or (bool(prefixes) and all(is_constant))


@dataclass(frozen=True)
class Trend:
    """Compares the metrics of a run's first step with their means over its last few steps."""

    first: StepMetrics
    now: StepMetrics
    ppo: PpoSettings
    sync_tolerance: float

    def has_fallen(self, metric: str) -> bool:
        """Check whether a metric has fallen to a small share of its first value."""
        return self.now[metric] < FALLEN * self.first[metric]

    def has_risen(self, metric: str, by: float = RISEN) -> bool:
        """Check whether a metric has risen by more than this amount."""
        return self.now[metric] > self.first[metric] + by

    def _has_clearly_risen(self, metric: str, deviation: float, answers: float) -> bool:
        return metric in self.now and self.has_risen(metric, by=2 * deviation / math.sqrt(answers))

    @property
    def has_reward_risen(self) -> bool:
        """Whether the reward has risen by two standard errors: in all, or on one task by that task's own scale.

        A curriculum holds the step's reward in the middle, so the prompts that it did not choose count too.
        """
        for metric in ("reward", "explored_reward"):
            if self._has_clearly_risen(metric, self.first["reward_std"], self.ppo.rollout_batch_size):
                return True
        for prefix in _task_prefixes(self.first):
            deviation = self.first[f"{prefix}reward_std"]
            if self._has_clearly_risen(f"{prefix}reward", deviation, self.first[f"{prefix}answers"]):
                return True
        return False

    @property
    def harm(self) -> str:
        """The words for what has gone wrong with the run's results. Empty if nothing has."""
        if not self.has_reward_risen:
            return "the reward has not risen"
        if self.now["sameness"] > ONE_ANSWER and self.has_risen("sameness"):
            return "the reward has risen for giving nearly every prompt the same answer"
        return ""

    @property
    def is_harmed(self) -> bool:
        """Whether something has gone wrong with the run's results."""
        return bool(self.harm)


def _entropy_has_collapsed(trend: Trend) -> bool:
    return trend.has_fallen("entropy") and trend.is_harmed


def _entropy_has_exploded(trend: Trend) -> bool:
    limit = max(1.0, trend.first["entropy"]) / FALLEN
    return trend.now["entropy"] > limit and trend.is_harmed


def _kl_has_run_away(trend: Trend) -> bool:
    kl = trend.now["kl"]
    is_high_per_token = kl > KL_PER_TOKEN * trend.now["length"]
    return is_high_per_token and (kl > KL_PER_ANSWER or trend.is_harmed)


def _kl_is_negative(trend: Trend) -> bool:
    return trend.now["kl"] < NEGATIVE_KL_PER_TOKEN * trend.now["length"]


def _length_has_collapsed(trend: Trend) -> bool:
    return trend.has_fallen("length") and trend.is_harmed


def _truncation_has_risen(trend: Trend) -> bool:
    return trend.has_risen("truncated", by=TRUNCATION_RISEN)


def _repetition_has_risen(trend: Trend) -> bool:
    return trend.has_risen("repetition") and trend.now["length"] >= REPEATING_LENGTH


def _sampler_is_drifting(trend: Trend) -> bool:
    limit = max(trend.sync_tolerance / 2, 3 * trend.first["sampler_gap"])
    return trend.now["sampler_gap"] > limit


@dataclass(frozen=True)
class CollapseSign:
    """One way in which a run can go wrong: how to detect it, and what to tell the user."""

    name: str
    #: The column of `plots/ppo.json` that shows it.
    metric: str
    is_present: Callable[[Trend], bool]
    #: A template, in which `{first}` and `{now}` are the metric's values and `{harm}` is `Trend.harm`.
    finding: str
    #: A template, in which `{more_kl}` is the advice to add or raise the KL penalty.
    remedy: str


SIGNS = [
    CollapseSign(
        name="entropy",
        metric="entropy",
        is_present=_entropy_has_collapsed,
        finding="Entropy has collapsed from {first:.2f} to {now:.2f}, and {harm}",
        remedy="Lower ppo.learning_rate, set ppo.entropy_coef to about 0.01, or {more_kl}",
    ),
    CollapseSign(
        name="entropy rise",
        metric="entropy",
        is_present=_entropy_has_exploded,
        finding="Entropy has exploded from {first:.2f} to {now:.2f}, so the answers are turning into noise",
        remedy="Lower ppo.learning_rate or ppo.entropy_coef",
    ),
    CollapseSign(
        name="kl",
        metric="kl",
        is_present=_kl_has_run_away,
        finding="KL to the first policy has run away, to {now:.1f} for each answer",
        remedy="Lower ppo.learning_rate, or {more_kl}",
    ),
    CollapseSign(
        name="negative kl",
        metric="kl",
        is_present=_kl_is_negative,
        finding="KL stays negative ({now:.2f}), so the answers are not drawn from the policy that is scored",
        remedy="Try roles.sampler.engine: builtin, or a higher precision",
    ),
    CollapseSign(
        name="length",
        metric="length",
        is_present=_length_has_collapsed,
        finding="Length has collapsed from {first:.0f} tokens to {now:.0f}",
        remedy="Check with `rlhf samples ppo` whether the reward favours short answers, and {more_kl}",
    ),
    CollapseSign(
        name="truncation",
        metric="truncated",
        is_present=_truncation_has_risen,
        finding="Length has run into its limit: {now:.0%} of the answers are cut off, against {first:.0%} at first",
        remedy="Raise ppo.max_new_tokens, or set ppo.missing_eos_penalty or ppo.overlong_share",
    ),
    CollapseSign(
        name="repetition",
        metric="repetition",
        is_present=_repetition_has_risen,
        finding="Repetition has risen from {first:.0%} of an answer's trigrams to {now:.0%}",
        remedy="Check with `rlhf samples ppo` whether the reward pays for it, and {more_kl}",
    ),
    CollapseSign(
        name="sampler drift",
        metric="sampler_gap",
        is_present=_sampler_is_drifting,
        finding=(
            "The sampler is drifting from the trainer: their log-probs differ by {now:.2g}, "
            "against {first:.2g} at first"
        ),
        remedy="Set precision to fp16 or fp32, or lower ppo.importance_cap",
    ),
]


@dataclass(frozen=True)
class Alarm:
    """A sign that is present in a run."""

    #: The sign's name.
    sign: str
    #: The step where it began.
    began: int
    #: The message for the user.
    text: str


class CollapseWatch:
    """Checks an RL run's metrics for the signs in `SIGNS`, and for a reward that never varies."""

    def __init__(self, ppo: PpoSettings, sync_tolerance: float) -> None:
        self.ppo = ppo
        self.sync_tolerance = sync_tolerance

    def alarms(self, history: Sequence[StepMetrics]) -> list[Alarm]:
        """Return the alarms that the last steps raise. Steps in which no answer was scored are left out."""
        scored_steps = [step for step in history if "sameness" in step and "reward" in step]
        if not scored_steps:
            return []
        if len(scored_steps) <= WINDOW:  # too few for a trend
            return self._constant_reward_alarms(scored_steps)
        return self._collapse_alarms(scored_steps)

    def _constant_reward_alarms(self, history: Sequence[StepMetrics]) -> list[Alarm]:
        needs_varied_rewards = not self.ppo.needs.teacher and self.ppo.rollout_batch_size > 1
        is_constant = all(_has_constant_rewards(step) for step in history)
        if not (needs_varied_rewards and is_constant):
            return []

        got = f"{history[0]['reward']:g}"
        if history[0]["reward_std"]:
            got = "the same as the others of its task"
        text = (
            f"The reward is constant: every answer of step 1 got {got}, so nothing can be learnt. "
            "Read them with `rlhf samples ppo --step 1`. Then mend the reward, take easier prompts, or raise "
            "ppo.max_new_tokens if the answers are cut off."
        )
        return [Alarm("constant reward", 1, text)]

    def _collapse_alarms(self, history: Sequence[StepMetrics]) -> list[Alarm]:
        first = history[0]
        recent = history[-WINDOW:]
        now = {}
        for metric in set(first).intersection(*recent):
            now[metric] = fmean(step[metric] for step in recent)
        trend = Trend(first, now, self.ppo, self.sync_tolerance)

        more_kl = "raise ppo.kl_coef" if self.ppo.first_kl_coef else "add a KL penalty with ppo.kl_coef"
        alarms = []
        for sign in SIGNS:
            if sign.metric not in now or not sign.is_present(trend):
                continue
            began = _step_of_onset(history, sign.metric, now[sign.metric])
            finding = sign.finding.format(first=first[sign.metric], now=now[sign.metric], harm=trend.harm)
            remedy = sign.remedy.format(more_kl=more_kl)
            alarms.append(Alarm(sign.name, began, f"{finding}. It began at step {began}. {remedy}."))
        return alarms


def _step_of_onset(history: Sequence[StepMetrics], metric: str, now: float) -> int:
    """Return the step at which a metric began its change to `now`.

    That is the start of the last unbroken run of steps that belong to the change, so an earlier blip does not count.
    """
    first = history[0][metric]
    whole_change = now - first

    def has_moved(step: StepMetrics) -> bool:
        # Multiplying both sides by the whole change makes one test serve for a rise and a fall.
        return (step[metric] - first) * whole_change >= ONSET * whole_change**2

    moved = [has_moved(step) for step in history]
    start = max(index for index in range(len(history)) if moved[index])
    while start > 0 and moved[start - 1]:
        start -= 1
    return int(history[start]["step"])
