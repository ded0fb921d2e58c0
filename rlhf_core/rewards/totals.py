"""Adding rewards up, when some do not apply to an answer or are unknown for it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np


class RewardPart(NamedTuple):
    weight: float
    rewards: Sequence[float | None]
    #: Whether None means that this reward does not apply. Otherwise it is unknown.
    may_not_apply: bool = False


@dataclass(frozen=True)
class Reward:
    """One answer's reward. `total` is None if it is unscored. `parts` are by name, before their weights."""

    total: float | None
    parts: dict[str, float]


def weighted_sum(parts: Sequence[RewardPart]) -> np.ndarray:
    """Sum each answer's rewards. It is NaN, for "unscored", if one of them is unknown or none applies."""
    counted = [part for part in parts if part.weight]
    values = np.array([part.weight * np.array(part.rewards, dtype=float) for part in counted])
    is_missing = np.isnan(values)
    is_unknown = is_missing[[not part.may_not_apply for part in counted]].any(axis=0)
    return np.where(is_unknown | is_missing.all(axis=0), np.nan, np.nansum(values, axis=0))


def rewards_from(parts: Mapping[str, RewardPart], count: int) -> list[Reward]:
    """Sum the named parts into the rewards of `count` answers."""
    sums = weighted_sum(list(parts.values())) if parts else np.full(count, np.nan)
    rewards = [Reward(None if np.isnan(total) else float(total), {}) for total in sums]
    for name, part in parts.items():
        for reward, value in zip(rewards, part.rewards, strict=True):
            if value is not None:
                reward.parts[name] = float(value)
                reward.parts.update({f"{name}/{key}": x for key, x in getattr(value, "details", {}).items()})
    return rewards


def totals(rewards: Sequence[Reward]) -> np.ndarray:
    """Each answer's total, or NaN for an unscored one."""
    return np.array([reward.total for reward in rewards], dtype=float)


def part_means(parts: Sequence[Mapping[str, float]]) -> dict[str, float]:
    """Average each part over the answers that have it."""
    names = dict.fromkeys(name for own in parts for name in own)
    return {name: float(np.mean([own[name] for own in parts if name in own])) for name in names}


def with_neutral_scores(scores: np.ndarray, group_size: int) -> np.ndarray:
    """Give each unscored answer the mean of its prompt's other answers or, if none has a score, that of the batch.

    If no answer at all has a score, all get 0, and nothing may be learnt from that.
    """
    groups = np.ma.masked_invalid(scores.reshape(-1, group_size))
    if not groups.count():
        return np.zeros_like(scores)
    # The mean of equal numbers can round to another number, which would then look like a better answer.
    lowest, highest = groups.min(axis=1, keepdims=True), groups.max(axis=1, keepdims=True)
    of_prompts = np.ma.clip(groups.mean(axis=1, keepdims=True), lowest, highest)
    of_batch = np.clip(groups.mean(), groups.min(), groups.max())
    return np.where(np.ma.getmaskarray(groups), of_prompts.filled(of_batch), groups.data).flatten()
