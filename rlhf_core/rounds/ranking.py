"""Compares several models, or several settings with their seeds: overall, by task and by benchmark.

All of them must have answered the same prompts in the same order, and one scorer must have scored the answers.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol, TypeVar

import numpy as np

from ..config.tasks import UNNAMED
from .differences import Difference, Scores, measure_difference
from .evaluations import Rows, metric_values, prompt_rows, rows_by

ONE_SEED = "The noise between seeds is not measured for {}: that takes runs that differ only in `seed`."


@dataclass(frozen=True)
class ModelScores:
    """The scores of one model, or of one setting over its seeds. A job without `tasks` has one, with no name."""

    tasks: Mapping[str, Scores]
    #: More is always better here, whatever the benchmark's own metric.
    benchmarks: Mapping[str, Scores]
    seeds: int = 1


@dataclass(frozen=True)
class Figure:
    """A mean score, and how it differs from that of the reference."""

    score: float | None
    difference: Difference | None


@dataclass(frozen=True)
class RankedEntry:
    """The figures of one model, or of one setting over its seeds."""

    name: str
    seeds: int
    overall: Figure
    tasks: dict[str, Figure]
    benchmarks: dict[str, Figure]


class SeededRun(Protocol):
    """A trained model, with what says whether another differs from it only in the seed."""

    @property
    def setting(self) -> str | None:
        """Identifies all that went into it except the seeds. None if that is not known."""

    @property
    def seeds(self) -> tuple[Any, ...]:
        """The seeds of its training."""


Run = TypeVar("Run", bound=SeededRun)


def scores_of(rows: Rows, key: str, scorer: str) -> ModelScores:
    """Collect a model's scores from an evaluation's samples, which hold its answers under `key`.

    `scorer` is `reward` or `judge`.
    """
    tasks = {}
    for name, task_rows in (rows_by(rows, "task") or {UNNAMED: prompt_rows(rows)}).items():
        if task_rows:
            prompts = [row.get("group", number) for number, row in enumerate(task_rows)]
            tasks[name] = Scores(metric_values(task_rows, key, scorer)[None], prompts, task_rows[0].get("weight", 1.0))

    benchmarks = {}
    for name, item_rows in rows_by(rows, "benchmark").items():
        benchmarks[name] = Scores(metric_values(item_rows, key, "score")[None], [row["item"] for row in item_rows])
    return ModelScores(tasks, benchmarks)


def group_by_setting(runs: Sequence[Run]) -> list[list[Run]]:
    """Group the runs that differ only in their seeds. One that repeats another's seeds is no further sample."""
    groups: list[list[Run]] = []
    for run in runs:
        for group in groups:
            has_same_setting = run.setting is not None and run.setting == group[0].setting
            if has_same_setting and all(run.seeds != other.seeds for other in group):
                group.append(run)
                break
        else:
            groups.append([run])
    return groups


def setting_title(names: Sequence[str]) -> str:
    """Name a setting by its runs."""
    return " + ".join(names)


def _stacked(runs: Sequence[Mapping[str, Scores]]) -> dict[str, Scores]:
    """Join the runs' scores for each task or benchmark that all of them have, with the same prompts."""
    joined = {}
    for name, first in runs[0].items():
        if all(name in run and run[name].prompts == first.prompts for run in runs):
            joined[name] = replace(first, values=np.vstack([run[name].values for run in runs]))
    return joined


def over_seeds(runs: Sequence[ModelScores]) -> ModelScores:
    """Join the scores of runs that differ only in their seed."""
    return ModelScores(_stacked([run.tasks for run in runs]), _stacked([run.benchmarks for run in runs]), len(runs))


def _mean(tasks: Iterable[Scores]) -> float | None:
    """Return the weighted mean of the tasks' means, as an evaluation does."""
    scored = [task for task in tasks if task.weight and not np.isnan(task.values).all()]
    if not scored:
        return None
    return float(np.average([np.nanmean(task.values) for task in scored], weights=[task.weight for task in scored]))


def _figure(own: Mapping[str, Scores], reference: Mapping[str, Scores], comparisons: int) -> Figure:
    """Return the mean over these tasks, and its difference from the reference if that has the same prompts."""
    if any(name not in reference or reference[name].prompts != own[name].prompts for name in own):
        return Figure(_mean(own.values()), None)
    others = [reference[name] for name in own]
    return Figure(_mean(own.values()), measure_difference(list(own.values()), others, comparisons))


def _figures_by_name(own: Mapping[str, Scores], reference: Mapping[str, Scores], comparisons: int) -> dict[str, Figure]:
    """Return a figure for each named task or benchmark, whatever its weight. Each counts as a further comparison."""
    figures = {}
    for name, scores in own.items():
        if name != UNNAMED:
            figures[name] = _figure({name: replace(scores, weight=1.0)}, reference, comparisons * len(own))
    return figures


def compare_with(name: str, scores: ModelScores, reference: ModelScores, comparisons: int = 1) -> RankedEntry:
    """Return a model's figures, with its differences from the reference. `comparisons` are judged together."""
    overall = _figure(scores.tasks, reference.tasks, comparisons)
    tasks = _figures_by_name(scores.tasks, reference.tasks, comparisons)
    benchmarks = _figures_by_name(scores.benchmarks, reference.benchmarks, comparisons)
    return RankedEntry(name, scores.seeds, overall, tasks, benchmarks)


def rank(entrants: Mapping[str, ModelScores]) -> list[RankedEntry]:
    """Return the figures of several models or settings, the best first, with their differences from the best.

    The best was picked by its result, so any pair could have been compared, and the verdicts allow for all pairs.
    """

    def mean_score(name: str) -> float:
        score = _mean(entrants[name].tasks.values())
        return -math.inf if score is None else score

    order = sorted(entrants, key=mean_score, reverse=True)
    pairs = max(1, math.comb(len(order), 2))
    return [compare_with(name, entrants[name], entrants[order[0]], pairs) for name in order]


def benchmark_score(figure: Figure, about: Mapping[str, Any]) -> float:
    """Return a figure's score in the benchmark's own metric. `about` is the benchmark's entry in the metrics."""
    assert figure.score is not None
    if about["higher_is_better"]:
        return figure.score
    return -figure.score


def listed(names: Sequence[str]) -> str:
    """Join names as in `a, b and c`."""
    if len(names) == 1:
        return names[0]
    return f"{', '.join(names[:-1])} and {names[-1]}"


def _about_the_best(best: RankedEntry, others: Sequence[RankedEntry]) -> list[str]:
    close = []
    for other in others:
        difference = other.overall.difference
        if difference is None or difference.interval is None:
            return ["There is no clear winner.", "Too few prompts have a score to tell a difference from noise."]
        if difference.verdict != "worse":
            close.append(other.name)

    if close:
        lead = f"its lead over {listed(close)} is within the noise"
        return ["There is no clear winner.", f"{best.name} scores highest, but {lead}."]
    return [f"{best.name} is the best, by more than the noise."]


def conclude(ranked: Sequence[RankedEntry]) -> list[str]:
    """Say in sentences whether there is a winner, and what is not known. `ranked` is from `rank`."""
    best, *others = ranked
    if best.overall.score is None:
        return ["No held-out prompt has a score from a reward or a judge, so there is no overall ranking."]
    if not others:
        return []

    sentences = _about_the_best(best, others)
    for other in others:
        figures = [*other.tasks.items(), *other.benchmarks.items()]
        wins = [name for name, figure in figures if figure.difference and figure.difference.verdict == "better"]
        if wins:
            sentences.append(f"{other.name} is clearly better than {best.name} on {listed(wins)}.")

    single = [entry.name for entry in ranked if entry.seeds == 1]
    if len(single) == len(ranked):
        sentences.append(ONE_SEED.format("any of them"))
    elif single:
        sentences.append(ONE_SEED.format(listed(single)))
    return sentences
