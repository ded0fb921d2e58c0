"""Adding rewards up, when some do not apply to an answer or are unknown for it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..errors import RunError


class Part(NamedTuple):
    weight: float
    rewards: Sequence[float | None]
    #: Whether None means that this reward does not apply. Otherwise it is unknown.
    may_not_apply: bool = False


def weighted_sum(parts: Sequence[Part]) -> np.ndarray:
    """Sum each answer's rewards. It is NaN, for "unscored", if one of them is unknown or none applies."""
    counted = [part for part in parts if part.weight]
    values = np.array([part.weight * np.array(part.rewards, dtype=float) for part in counted])
    is_missing = np.isnan(values)
    is_unknown = is_missing[[not part.may_not_apply for part in counted]].any(axis=0)
    return np.where(is_unknown | is_missing.all(axis=0), np.nan, np.nansum(values, axis=0))


def with_neutral_scores(scores: np.ndarray, group_size: int) -> np.ndarray:
    """Give each unscored answer the mean of its prompt's other answers or, if none has a score, that of the batch."""
    groups = np.ma.masked_invalid(scores.reshape(-1, group_size))
    if not groups.count():
        raise RunError(f"None of a step's {len(scores)} answers has a reward: each function gave None for them.")
    means = groups.mean(axis=1, keepdims=True).filled(groups.mean())
    return np.where(np.ma.getmaskarray(groups), means, groups.data).flatten()


def as_json(scores: np.ndarray) -> list[float | None]:
    return [None if np.isnan(score) else float(score) for score in scores]
