"""Computes a model's gain from an evaluation's samples, and ids for the scorers and prompts that it was measured by.

In a mix, an overall figure is the mean of the tasks' own figures, weighted as the tasks are in training. So it does
not depend on how many held-out prompts each task happens to have.
"""

import hashlib
import json
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from pydantic import BaseModel

from ..config.files import PARAMS_FILE
from ..config.tasks import Task
from ..storage.lineage import TARGETS_FILE
from .intervals import weighted_interval

CONFIDENCE = 0.95

#: The rows of an evaluation's samples. Each holds a prompt, and an answer under `baseline`, `policy` and `champion`.
#: In a mix it also has a `task`, and that task's `weight`. The rows of benchmarks come last. Each has a `benchmark` and
#: an `item`, and a `score` for each model, of which more is always better.
Rows = Sequence[Mapping[str, Any]]

_MEASURES = {"reward": "reward", "judge": "the score of the judge", "benchmark": "the benchmark's score"}


class Gain(BaseModel, frozen=True):
    """How much higher one model scores than another, averaged over the prompts that both answered."""

    by: Literal["reward", "judge", "benchmark"] = "reward"
    mean: float
    #: The paired confidence interval, if there is one.
    low: float | None = None
    high: float | None = None
    confidence: float = CONFIDENCE

    @property
    def is_clear(self) -> bool:
        """Whether the whole interval lies above 0."""
        return self.low is not None and self.low > 0

    @property
    def text(self) -> str:
        """The gain in words, such as `+0.250 in reward (95% interval +0.100 to +0.400)`."""
        gain = f"{self.mean:+.3f} in {_MEASURES[self.by]}"
        if self.low is None:
            return gain
        return f"{gain} ({100 * self.confidence:g}% interval {self.low:+.3f} to {self.high:+.3f})"


def are_too_few(prompts: float, confidence: float) -> bool:
    """Return whether there are so few prompts that even a win on every one could be chance."""
    chance_of_winning_all = 0.5**prompts
    return chance_of_winning_all > (1 - confidence) / 2


def prompt_rows(rows: Rows) -> list[Mapping[str, Any]]:
    """Return the rows that hold answers to held-out prompts, without those of benchmarks."""
    return [row for row in rows if "benchmark" not in row]


def rows_by(rows: Rows, key: Literal["task", "benchmark"]) -> dict[str, Rows]:
    """Return the rows of each named task, or of each benchmark."""
    by_name = defaultdict(list)
    for row in rows:
        if key in row:
            by_name[row[key]].append(row)
    return dict(sorted(by_name.items()))


def _weighted_tasks(rows: Rows) -> list[tuple[float, Rows]]:
    """Return the weight and the rows of each task that counts overall. A job without `tasks` has one."""
    tasks = rows_by(rows, "task").values()
    if not tasks:
        return [(1.0, prompt_rows(rows))]
    weighted = [(task_rows[0].get("weight", 1.0), task_rows) for task_rows in tasks]
    return [(weight, task_rows) for weight, task_rows in weighted if weight]


def answer_of(row: Mapping[str, Any], model: str) -> Mapping[str, Any]:
    """Return a model's answer in a row. A champion that is the SFT model has only answered as the baseline."""
    return row.get(model, row["baseline"])


def metric_values(rows: Rows, model: str, metric: str) -> np.ndarray:
    """Return one metric of each of a model's answers. It is NaN where it is None, or where the episode failed.

    The metric `problem` is 1 for a failed episode, and 0 for any other.
    """
    answers = [answer_of(row, model) for row in rows]
    if metric == "problem":
        return np.array([bool(answer.get("problem")) for answer in answers], dtype=float)

    values = [None if answer.get("problem") else answer[metric] for answer in answers]
    return np.array(values, dtype=float)


def overall_mean(rows: Rows, model: str, metric: str) -> float:
    """Return the mean of one metric of a model's answers, with the tasks weighted. It is NaN if no answer has it."""
    means = []
    weights = []
    for weight, task_rows in _weighted_tasks(rows):
        values = metric_values(task_rows, model, metric)
        if not np.isnan(values).all():
            means.append(np.nanmean(values))
            weights.append(weight)

    if not means:
        return math.nan
    return float(np.average(means, weights=weights))


def means_by_prompt(rows: Rows, values: np.ndarray) -> np.ndarray:
    """Average a value for each row over the rows of each prompt. A NaN is left out."""
    by_prompt = defaultdict(list)
    for number, value in enumerate(values):
        if not np.isnan(value):
            prompt = rows[number].get("group", number)
            by_prompt[prompt].append(value)
    return np.array([np.mean(prompt_values) for prompt_values in by_prompt.values()])


def paired_differences(rows: Rows, metric: str, over: str, model: str = "policy") -> np.ndarray:
    """Return, for each prompt, how much higher `model` scores than the model `over`.

    A prompt with several rows gets their mean. A row in which either answer is unscored is left out.
    """
    return means_by_prompt(rows, metric_values(rows, model, metric) - metric_values(rows, over, metric))


@dataclass(frozen=True)
class PairedGains:
    """How much higher one model scores than another on each prompt, task by task."""

    by_task: list[np.ndarray]
    weights: list[float]

    @property
    def prompts(self) -> int:
        """The number of prompts."""
        return sum(len(gains) for gains in self.by_task)

    @property
    def mean(self) -> float:
        """The weighted mean of the tasks' means. It is NaN if there are no prompts."""
        if not self.by_task:
            return math.nan
        return float(np.average([gains.mean() for gains in self.by_task], weights=self.weights))

    def are_too_few(self, confidence: float) -> bool:
        """Return whether the prompts are too few for an interval. A heavy task with few of them counts for little."""
        counts = [len(gains) for gains in self.by_task]
        return are_too_few(effective_count(counts, self.weights), confidence)

    def interval(self, confidence: float) -> tuple[float, float]:
        """Return the confidence interval for the mean."""
        return weighted_interval(self.by_task, self.weights, confidence)


def effective_count(counts: Sequence[int], weights: Sequence[float]) -> float:
    """Return how many prompts of equal weight would measure as precisely as tasks of these sizes and weights do."""
    shares = np.array(weights) / sum(weights)
    return round(1 / float(np.sum(shares**2 / np.array(counts))), 6)


def paired_gains(rows: Rows, metric: str, over: str, model: str = "policy") -> PairedGains:
    """Pair two models' answers prompt by prompt, in each task that counts overall and has scores for both."""
    by_task = []
    weights = []
    for weight, task_rows in _weighted_tasks(rows):
        gains = paired_differences(task_rows, metric, over, model)
        if len(gains):
            by_task.append(gains)
            weights.append(weight)
    return PairedGains(by_task, weights)


def _summarise(gains: PairedGains, by: Literal["reward", "judge", "benchmark"]) -> Gain:
    if gains.are_too_few(CONFIDENCE):
        return Gain(by=by, mean=gains.mean)
    low, high = gains.interval(CONFIDENCE)
    return Gain(by=by, mean=gains.mean, low=low, high=high)


def gain_over_baseline(rows: Rows, model: str = "policy") -> Gain | None:
    """Measure a model's gain over the baseline by the reward or, if there is none, by the LLM judge."""
    for scorer in ("reward", "judge"):
        gains = paired_gains(rows, scorer, over="baseline", model=model)
        if gains.prompts:
            return _summarise(gains, scorer)
    return None


def task_gain(task_rows: Rows, model: str = "policy") -> Gain | None:
    """Measure a model's gain over the baseline on one task, whatever its weight."""
    return gain_over_baseline([{**row, "weight": 1.0} for row in task_rows], model)


def benchmark_gain(benchmark_rows: Rows, model: str = "policy") -> Gain | None:
    """Measure a model's gain over the baseline on one benchmark, item by item. Above 0 is better."""
    gains = paired_differences(benchmark_rows, "score", over="baseline", model=model)
    if len(gains) == 0:
        return None
    return _summarise(PairedGains([gains], [1.0]), "benchmark")


def _with_gain(metrics: Mapping[str, Any], gain: Gain | None) -> dict[str, Any]:
    if gain is None:
        return dict(metrics)
    return {**metrics, "gain": gain.model_dump(exclude_none=True)}


def with_gains(metrics: Mapping[str, Any], rows: Rows, model: str) -> dict[str, Any]:
    """Copy a model's metrics, and add its gain over the baseline: overall, by task and by benchmark."""
    result = _with_gain(metrics, gain_over_baseline(rows, model))
    if "tasks" in metrics:
        by_task = rows_by(rows, "task")
        result["tasks"] = {}
        for name, figures in metrics["tasks"].items():
            result["tasks"][name] = _with_gain(figures, task_gain(by_task.get(name, []), model))
    if "benchmarks" in metrics:
        by_benchmark = rows_by(rows, "benchmark")
        result["benchmarks"] = {}
        for name, figures in metrics["benchmarks"].items():
            result["benchmarks"][name] = _with_gain(figures, benchmark_gain(by_benchmark.get(name, []), model))
    return result


def algorithm_of(record: Mapping[str, Any]) -> str:
    """Name the algorithm that made a model, from its record. For a user's own loss, name the stage."""
    stage = record["stage"]
    settings = record["settings"]

    algorithm = None
    if stage == "ppo":
        algorithm = settings.get("ppo", {}).get("algorithm")
    elif stage == "dpo":
        algorithm = settings.get("dpo", {}).get("loss")

    if not algorithm or ":" in algorithm:  # a user's loss is written `file.py:function`
        return stage
    return algorithm


def _id_of(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def _link_identity(inputs: Mapping[str, Any], link: str) -> list[Any]:
    """Return what identifies a link in `data/links`: its target, its content's hash and its imports' hash."""
    target = inputs.get(TARGETS_FILE, {}).get(link)
    return [target, inputs.get(f"data/links/{link}"), inputs.get(f"data/links/{link}_imports")]


def _task_identity(task: Task) -> list[Any]:
    """Return what decides a task's share of the overall reward. The links of `scoring` have its code's hashes."""
    identity = [task.name, task.weight, task.reward]
    if task.has_episodes:
        identity += [task.environment or task.agent, task.max_turns]
    if task.has_episodes and task.max_turn_tokens:
        identity.append(task.max_turn_tokens)
    return identity


def _prompt_identity(row: Mapping[str, Any]) -> Any:
    if "task" in row:
        return [row["task"], row["prompt"]]
    return row["prompt"]


def with_gains_and_ids(
    metrics: Mapping[str, Any],
    rows: Rows,
    inputs: Mapping[str, Any],
    environment: Any = None,
    tasks: Sequence[Task] = (),
) -> dict[str, Any]:
    """Copy an evaluation's metrics, and add each model's gains and the ids of the reward, the judge and the prompts.

    `inputs` is what DVC knows of the stage's dependencies. `environment` identifies `ppo.environment` or
    `ppo.agent`, if that adds to the reward.
    """
    settings = inputs.get(PARAMS_FILE, {})
    reward = [inputs.get("models/reward"), settings.get("scoring"), _link_identity(inputs, "scoring"), environment]
    reward += [_task_identity(task) for task in tasks if task.name]
    judge_settings = settings.get("evaluate", {}).get("judge")

    ids = {
        "reward_id": _id_of(reward),
        "judge_id": _id_of(judge_settings, _link_identity(inputs, "judge")),
        "prompts_id": _id_of([_prompt_identity(row) for row in prompt_rows(rows)]),
    }
    result = with_gains({**metrics, **ids}, rows, "policy")
    if "champion" in metrics:
        result["champion"] = with_gains(metrics["champion"], rows, "champion")
    return result
