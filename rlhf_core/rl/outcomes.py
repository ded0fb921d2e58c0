"""Sums up the rewards of each prompt's answers, for the curriculum and for `rlhf samples`."""

from collections.abc import Sequence

import numpy as np

from ..datasets.prepared import PreparedRow
from ..rewards.totals import Reward, totals
from ..rounds.prompts import prompt_id_of
from ..storage.samples import Outcome
from .prompt_source import Draw
from .state import Metrics


def outcomes_of(rows: Sequence[int], records: Sequence[PreparedRow], rewards: Sequence[Reward]) -> list[Outcome]:
    """Return each prompt's outcome. `rewards` lists the same number of answers for each prompt, prompt after prompt."""
    scores_by_prompt = totals(rewards).reshape(len(records), -1)
    return [_outcome(*prompt) for prompt in zip(rows, records, scores_by_prompt, strict=True)]


def _outcome(row: int, record: PreparedRow, scores: np.ndarray) -> Outcome:
    known = scores[~np.isnan(scores)]
    if not len(known):
        return Outcome(prompt_id_of(record), record.task, row, scored=0, mean=None, best=None, spread=0.0)

    spread = 0.0
    if np.ptp(known):  # rounding would give equal scores a deviation above 0
        spread = float(known.std())
    return Outcome(prompt_id_of(record), record.task, row, len(known), float(known.mean()), float(known.max()), spread)


def curriculum_metrics(draws: Sequence[Draw], outcomes: Sequence[Outcome]) -> Metrics:
    """Return the share of prompts that were revisits, and the mean reward of the others.

    Revisits keep a step's reward in the middle, however well the policy learns. The other prompts show its progress.
    """
    metrics = {"revisited": float(np.mean([draw.is_revisit for draw in draws]))}
    explored = []
    for draw, outcome in zip(draws, outcomes, strict=True):
        if not draw.is_revisit and outcome.mean is not None:
            explored.append(outcome.mean)
    if explored:
        metrics["explored_reward"] = float(np.mean(explored))
    return metrics
