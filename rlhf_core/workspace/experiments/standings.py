"""Ranks experiments by the evaluations that they have stored, with the runs that differ only in `seed` pooled."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ...rounds.ranking import RankedEntry, over_seeds, rank, scores_of
from .reading import Experiment, read_evaluation_samples

#: The keys of an evaluation's metrics that say what was asked, and who scored it.
_CONDITIONS = ("prompts_id", "reward_id", "judge_id")


def rank_settings(root: Path, runs: Mapping[str, Sequence[Experiment]], stage: str) -> list[RankedEntry]:
    """Rank settings, each of which has a run for each seed, by their answers in an evaluation stage.

    The result is empty unless all have answered the same prompts, and the same reward or judge has scored them.
    """
    evaluations = [run.metrics.get(stage, {}) for own_runs in runs.values() for run in own_runs]
    conditions = {tuple(metrics.get(key) for key in _CONDITIONS) for metrics in evaluations}
    if len(conditions) != 1 or not all(metrics.get("prompts") for metrics in evaluations):
        return []

    scorer = "judge" if evaluations[0].get("reward") is None else "reward"
    entrants = {}
    for title, own_runs in runs.items():
        samples = [read_evaluation_samples(root, run, stage) for run in own_runs]
        if not all(samples):
            return []
        entrants[title] = over_seeds([scores_of(rows, "policy", scorer) for rows in samples])
    return rank(entrants)
