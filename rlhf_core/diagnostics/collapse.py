"""Signs that an RL run is collapsing, each with the step where it began and the setting to try.

Learning a task with one right answer also lowers entropy and length, and raises KL. So such a change is an alarm only
with harm beside it: a reward that is no better than at the start, or answers that ignore their prompts.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from ..config.ppo import PpoSettings

Row = Mapping[str, float]

#: Steps that a figure is averaged over.
WINDOW = 3
#: A length or an entropy has collapsed when it has fallen to this share of its start.
FALLEN = 0.3
#: The KL per token and per answer beyond which a reward model's scores cannot be trusted.
KL_PER_TOKEN, KL_PER_ANSWER = 1.0, 20.0
#: A rise in `sameness` or `repetition` that no task explains.
RISEN = 0.3
#: Above this `sameness`, nearly every prompt gets the same answer. A task with two right answers gives 0.5.
ONE_ANSWER = 0.85
#: Shorter answers have too few trigrams for `repetition` to mean anything.
REPEATING_LENGTH = 10
#: A sign began when its figure left the start for good, by this share of the way to where it is now.
ONSET = 0.25


@dataclass(frozen=True)
class Trend:
    """A run's first step, and the mean of its last few."""

    first: Row
    now: Row
    ppo: PpoSettings
    sync_tolerance: float

    def has_fallen(self, name: str) -> bool:
        return self.now[name] < FALLEN * self.first[name]

    def has_risen(self, name: str, by: float = RISEN) -> bool:
        return self.now[name] > self.first[name] + by

    @property
    def harm(self) -> str:
        """What has gone wrong beside a figure's change, or nothing."""
        noise = 2 * self.first["reward_std"] / math.sqrt(self.ppo.rollout_batch_size)
        if not self.has_risen("reward", noise):
            return "the reward has not risen"
        if self.now["sameness"] > ONE_ANSWER and self.has_risen("sameness"):
            return "the reward has risen for giving nearly every prompt the same answer"
        return ""

    @property
    def is_harmed(self) -> bool:
        return bool(self.harm)


@dataclass(frozen=True)
class Sign:
    name: str
    #: The column of `plots/ppo.json` that shows it.
    figure: str
    holds: Callable[[Trend], bool]
    #: `{first}` and `{now}` are the figure's values, `{harm}` the harm, and `{tie}` what holds the policy back.
    finding: str
    remedy: str


SIGNS = [
    Sign(
        "entropy",
        "entropy",
        lambda t: t.has_fallen("entropy") and t.is_harmed,
        "Entropy has collapsed from {first:.2f} to {now:.2f}, and {harm}",
        "Lower ppo.learning_rate, set ppo.entropy_coef to about 0.01, or {tie}",
    ),
    Sign(
        "entropy rise",
        "entropy",
        lambda t: t.now["entropy"] > max(1.0, t.first["entropy"]) / FALLEN and t.is_harmed,
        "Entropy has exploded from {first:.2f} to {now:.2f}, so the answers are turning into noise",
        "Lower ppo.learning_rate or ppo.entropy_coef",
    ),
    Sign(
        "kl",
        "kl",
        lambda t: t.now["kl"] > KL_PER_TOKEN * t.now["length"] and (t.now["kl"] > KL_PER_ANSWER or t.is_harmed),
        "KL to the first policy has run away, to {now:.1f} for each answer",
        "Lower ppo.learning_rate, or {tie}",
    ),
    Sign(
        "negative kl",
        "kl",
        lambda t: t.now["kl"] < -0.05 * t.now["length"],
        "KL stays negative ({now:.2f}), so the answers are not drawn from the policy that is scored",
        "Try roles.sampler.engine: builtin, or a higher precision",
    ),
    Sign(
        "length",
        "length",
        lambda t: t.has_fallen("length") and t.is_harmed,
        "Length has collapsed from {first:.0f} tokens to {now:.0f}",
        "Check with `rlhf samples ppo` whether the reward favours short answers, and {tie}",
    ),
    Sign(
        "truncation",
        "truncated",
        lambda t: t.has_risen("truncated", 0.5),
        "Length has run into its limit: {now:.0%} of the answers are cut off, against {first:.0%} at first",
        "Raise ppo.max_new_tokens, or set ppo.missing_eos_penalty or ppo.overlong_share",
    ),
    Sign(
        "repetition",
        "repetition",
        lambda t: t.has_risen("repetition") and t.now["length"] >= REPEATING_LENGTH,
        "Repetition has risen from {first:.0%} of an answer's trigrams to {now:.0%}",
        "Check with `rlhf samples ppo` whether the reward pays for it, and {tie}",
    ),
    Sign(
        "sampler drift",
        "sampler_gap",
        lambda t: t.now["sampler_gap"] > max(t.sync_tolerance / 2, 3 * t.first["sampler_gap"]),
        "The sampler is drifting from the trainer: their log-probs differ by {now:.2g}, against {first:.2g} at first",
        "Set precision to fp16 or fp32, or lower ppo.importance_cap",
    ),
]


@dataclass(frozen=True)
class Alarm:
    sign: str
    began: int
    text: str


def _onset(history: Sequence[Row], figure: str, now: float) -> int:
    first = history[0][figure]
    moved = [(row[figure] - first) * (now - first) >= ONSET * (now - first) ** 2 for row in history]
    index = max(at for at, has_moved in enumerate(moved) if has_moved)
    while index and moved[index - 1]:
        index -= 1
    return int(history[index]["step"])


class Watch:
    def __init__(self, ppo: PpoSettings, sync_tolerance: float) -> None:
        self.ppo, self.sync_tolerance = ppo, sync_tolerance

    def _constant_reward(self, history: Sequence[Row]) -> list[Alarm]:
        is_constant = all(row["reward_std"] == 0 for row in history[:WINDOW])
        if len(history) > WINDOW or not is_constant or self.ppo.needs.teacher or self.ppo.rollout_batch_size == 1:
            return []
        text = (
            f"The reward is constant: every answer of step 1 got {history[0]['reward']:g}, so nothing can be learnt. "
            "Read them with `rlhf samples ppo --step 1`. Then mend the reward, take easier prompts, or raise "
            "ppo.max_new_tokens if the answers are cut off."
        )
        return [Alarm("constant reward", 1, text)]

    def _collapses(self, history: Sequence[Row]) -> list[Alarm]:
        if len(history) <= WINDOW:
            return []
        shared = set(history[0]).intersection(*history[-WINDOW:])
        now = {name: fmean(row[name] for row in history[-WINDOW:]) for name in shared}
        trend = Trend(history[0], now, self.ppo, self.sync_tolerance)
        tie = "raise ppo.kl_coef" if self.ppo.first_kl_coef else "add a KL penalty with ppo.kl_coef"
        alarms = []
        for sign in [sign for sign in SIGNS if sign.figure in now and sign.holds(trend)]:
            began = _onset(history, sign.figure, now[sign.figure])
            finding = sign.finding.format(first=history[0][sign.figure], now=now[sign.figure], harm=trend.harm)
            alarms.append(
                Alarm(sign.name, began, f"{finding}. It began at step {began}. {sign.remedy.format(tie=tie)}.")
            )
        return alarms

    def alarms(self, history: Sequence[Row]) -> list[Alarm]:
        """Look at the last steps. Those that lack the figures, as when no answer was scored, are left out."""
        history = [row for row in history if "sameness" in row and "reward" in row]
        return [*self._constant_reward(history), *self._collapses(history)] if history else []
