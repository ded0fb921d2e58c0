"""Gives each item of a benchmark one number, so that two models can be compared item by item.

The mean of those numbers is the benchmark's score. That is plain for an accuracy. A metric of the whole corpus, such as
BLEU or a perplexity, is first split into each item's contribution.
"""

import hashlib
import json
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from ..errors import RunError

#: The jackknife computes a metric once for each block of items that it leaves out.
JACKKNIFE_BLOCKS = 100
#: The filter of a task that names none.
_NO_FILTER = "none"

#: What the harness has logged for one item under one filter.
Sample = Mapping[str, Any]


class BenchmarkResult(TypedDict):
    """One model's result on one benchmark, as JSON values."""

    #: As it stands in the metrics: `score`, `metric`, `higher_is_better`, `items`, `id`, and all `metrics`.
    summary: dict[str, Any]
    #: By the item's id: its `score`, which is negated if lower is better, and any `text` that the model wrote.
    items: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class ScoredTask:
    """One task of a benchmark, under the benchmark's main metric and filter."""

    name: str
    #: Those that have the metric.
    samples: Sequence[Sample]
    aggregate: Callable[[list[Any]], float]
    #: Its relative share of the benchmark's score.
    weight: float


def _as_they_are(values: list[Any]) -> np.ndarray:
    return np.array(values, dtype=float)


def _losses(log_probs: list[Any]) -> np.ndarray:
    return -np.array(log_probs, dtype=float)


def _losses_per_unit(values: list[Any]) -> np.ndarray:
    """Split a corpus's loss per word or byte. Each value is a document's log-prob, and its number of those units."""
    log_probs, units = np.array(values, dtype=float).T
    return -log_probs / units.mean()


def _bits_per_unit(values: list[Any]) -> np.ndarray:
    return _losses_per_unit(values) / math.log(2)


#: The harness's aggregations that are a mean of contributions, or the exponential of one.
_CONTRIBUTIONS: dict[str, Callable[[list[Any]], np.ndarray]] = {
    "mean": _as_they_are,
    "perplexity": _losses,
    "weighted_perplexity": _losses_per_unit,
    "bits_per_byte": _bits_per_unit,
}
#: Those for which the score is the metric's logarithm.
_EXPONENTIAL = ("perplexity", "weighted_perplexity")


def _built_in_name(aggregate: Callable[..., Any]) -> str | None:
    if getattr(aggregate, "__module__", None) != "lm_eval.api.metrics":
        return None
    return aggregate.__name__


def jackknife_values(values: list[Any], aggregate: Callable[[list[Any]], float]) -> np.ndarray:
    """Return a number for each block of items, so that their mean is the metric and their spread gives its error.

    These are Tukey's pseudo-values, centred on the metric itself. Item `i` is in block `i % JACKKNIFE_BLOCKS`.
    """
    whole = float(aggregate(values))
    blocks = min(len(values), JACKKNIFE_BLOCKS)
    if blocks < 2:
        return np.array([whole])

    without = np.zeros(blocks)
    for block in range(blocks):
        without[block] = aggregate([value for place, value in enumerate(values) if place % blocks != block])
    return whole + (blocks - 1) * (without.mean() - without)


def _task_items(task: ScoredTask, metric: str) -> dict[str, dict[str, Any]]:
    """Return a task's items with their contributions to the metric, or its blocks of items."""
    values = [sample[metric] for sample in task.samples]
    split = _CONTRIBUTIONS.get(_built_in_name(task.aggregate) or "")
    if split:
        scores = split(values)
    else:
        scores = jackknife_values(values, task.aggregate)
    if not np.isfinite(scores).all():
        raise RunError(f"The benchmark {task.name} gave a NaN or infinite value for {metric}.")

    if len(scores) < len(values):
        return {f"{task.name}/block-{block}": {"score": float(score)} for block, score in enumerate(scores)}

    items = {}
    for sample, score in zip(task.samples, scores, strict=True):
        item: dict[str, Any] = {"score": float(score)}
        response = sample["resps"][0][0]
        if isinstance(response, str):
            item["text"] = response
        items[f"{task.name}/{sample['doc_id']}"] = item
    return items


def metric_name(metric: str, filter_name: str) -> str:
    """Name a metric under a filter as the harness does, but without the filter `none`."""
    if filter_name == _NO_FILTER:
        return metric
    return f"{metric},{filter_name}"


def _reported_metrics(reported: Mapping[str, Any]) -> dict[str, float | None]:
    """Pick the metrics from what the harness reports of a task or a group. JSON has no NaN, so that becomes None."""
    metrics: dict[str, float | None] = {}
    for key, value in reported.items():
        metric, _, filter_name = key.partition(",")
        if not filter_name or not isinstance(value, int | float | np.number):
            continue
        metrics[metric_name(metric, filter_name)] = None
        if math.isfinite(value):
            metrics[metric_name(metric, filter_name)] = float(value)
    return metrics


def _benchmark_id(tasks: Sequence[ScoredTask], metric: str, max_length: int) -> str:
    """Hash what a model was asked and how it was measured. Two scores with the same id can be compared."""
    digest = hashlib.sha256(json.dumps([metric, max_length]).encode())
    for task in tasks:
        for sample in task.samples:
            digest.update(json.dumps([task.name, sample["arguments"], sample["target_hash"]], default=str).encode())
    return digest.hexdigest()[:16]


def score_benchmark(
    tasks: Sequence[ScoredTask], metric: str, higher_is_better: bool, reported: Mapping[str, Any], max_length: int
) -> BenchmarkResult:
    """Put a benchmark's result together. `reported` is what the harness has aggregated for it."""
    items_by_task = [_task_items(task, metric) for task in tasks]
    count = sum(len(task_items) for task_items in items_by_task)
    total_weight = sum(task.weight for task in tasks)
    sign = 1
    if not higher_is_better:
        sign = -1

    items = {}
    for task, task_items in zip(tasks, items_by_task, strict=True):
        # This is 1, unless a group gives its tasks other weights than their sizes.
        scale = (task.weight * count) / (total_weight * len(task_items))
        for key, item in task_items.items():
            items[key] = item | {"score": sign * scale * item["score"]}

    name = metric_name(metric, tasks[0].samples[0]["filter"])
    if _built_in_name(tasks[0].aggregate) in _EXPONENTIAL:
        name = f"log_{name}"
    summary = {
        "score": sign * math.fsum(item["score"] for item in items.values()) / count,
        "metric": name,
        "higher_is_better": higher_is_better,
        "items": sum(len(task.samples) for task in tasks),
        "metrics": _reported_metrics(reported),
        "id": _benchmark_id(tasks, name, max_length),
    }
    return {"summary": summary, "items": items}
