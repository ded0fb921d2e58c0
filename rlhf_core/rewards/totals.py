"""Adds up the weighted parts of a reward, of which some may not apply to an answer or may be unknown for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .interface import DetailedReward


class RewardPart(NamedTuple):
    """One source's rewards for a batch of answers, and their weight in the sum."""

    weight: float
    rewards: Sequence[float | None]
    #: Whether None means that this reward does not apply. Otherwise it means that the reward is unknown.
    may_not_apply: bool = False
    #: For each answer, whether its task has this part. Those of other tasks have None as their reward.
    covers: Sequence[bool] | None = None

    def is_unknown(self) -> np.ndarray:
        """Return, for each answer, whether it should have this part and does not."""
        if self.may_not_apply:
            return np.zeros(len(self.rewards), dtype=bool)
        is_missing = np.isnan(np.array(self.rewards, dtype=float))
        if self.covers is None:
            return is_missing
        return is_missing & np.array(self.covers, dtype=bool)


@dataclass(frozen=True)
class Reward:
    """The reward of one answer."""

    #: The weighted sum, or None if the answer is unscored.
    total: float | None
    #: Each part by name, before its weight is applied.
    parts: dict[str, float]


def weighted_sum(parts: Sequence[RewardPart]) -> np.ndarray:
    """Return each answer's weighted sum. It is NaN, for "unscored", if a part is unknown or if no part applies."""
    counted_parts = [part for part in parts if part.weight]
    if not counted_parts:
        return np.full(len(parts[0].rewards), np.nan)
    # The array is [parts, answers], with NaN in place of None.
    values = np.array([part.weight * np.array(part.rewards, dtype=float) for part in counted_parts])

    has_unknown_part = np.any([part.is_unknown() for part in counted_parts], axis=0)
    has_no_part = np.isnan(values).all(axis=0)
    return np.where(has_unknown_part | has_no_part, np.nan, np.nansum(values, axis=0))


def combine_parts(parts: Mapping[str, RewardPart], count: int) -> list[Reward]:
    """Combine the named parts into one `Reward` for each of `count` answers."""
    if not parts:
        return [Reward(None, {}) for _ in range(count)]

    rewards = []
    for total in weighted_sum(list(parts.values())):
        rewards.append(Reward(None if np.isnan(total) else float(total), {}))

    for name, part in parts.items():
        for reward, value in zip(rewards, part.rewards, strict=True):
            if value is not None:
                reward.parts[name] = float(value)
            if isinstance(value, DetailedReward):
                for key, detail in value.details.items():
                    reward.parts[f"{name}/{key}"] = detail
    return rewards


def totals(rewards: Sequence[Reward]) -> np.ndarray:
    """Return each answer's total as an array, with NaN for an unscored answer."""
    return np.array([reward.total for reward in rewards], dtype=float)


def part_means(parts: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Average each part over the answers that have it. `parts` holds the `Reward.parts` of each answer."""
    values_by_name: dict[str, list[float]] = {}
    for answer_parts in parts:
        for name, value in answer_parts.items():
            values_by_name.setdefault(name, []).append(value)
    return {name: float(np.mean(values)) for name, values in values_by_name.items()}


def with_neutral_scores(scores: np.ndarray, group_size: int) -> np.ndarray:
    """Replace each NaN with the mean score of its prompt's other answers, or of the batch if those have none.

    If no answer at all has a score, all get 0, and the caller must not train on them.
    """
    groups = np.ma.masked_invalid(scores.reshape(-1, group_size))
    if not groups.count():
        return np.zeros_like(scores)

    # The means are clipped, because the mean of equal numbers can round to another number. That would look like a
    # better or worse answer.
    lowest = groups.min(axis=1, keepdims=True)
    highest = groups.max(axis=1, keepdims=True)
    prompt_means = np.ma.clip(groups.mean(axis=1, keepdims=True), lowest, highest)
    batch_mean = np.clip(groups.mean(), groups.min(), groups.max())

    is_unscored = np.ma.getmaskarray(groups)
    return np.where(is_unscored, prompt_means.filled(batch_mean), groups.data).flatten()
