"""Turns an `Evaluation` into each model's metrics, and into rows that put the models' answers side by side."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ..config.params import EvaluateSettings
from ..rewards.pass_rates import pass_rates, wilson_interval
from ..rewards.totals import part_means
from ..rl.metrics import episode_metrics
from ..rl.reward_inputs import prompt_text
from ..rounds.evaluations import effective_count
from ..rounds.prompts import prompt_id_of
from ..storage.samples import Answer, stored_fields
from .evaluator import Evaluation

Figures = dict[str, Any]

#: The values of an answer that are averaged.
_AVERAGED = ("reward", "kl", "length", "judge", "finished", "repetition")


def _mean(values: Iterable[float | None]) -> float | None:
    """Return the mean of the values that are not None, if there are any."""
    known = [value for value in values if value is not None]
    if not known:
        return None
    return float(np.mean(known))


def _win_rate(answers: list[Answer], baseline: list[Answer], score: str) -> float | None:
    """Return the share of answers that beat the baseline's answer with the same seed. A tie counts as half."""
    outcomes = []
    for answer, baseline_answer in zip(answers, baseline, strict=True):
        if answer[score] is not None and baseline_answer[score] is not None:
            outcomes.append((np.sign(answer[score] - baseline_answer[score]) + 1) / 2)
    return _mean(outcomes)


def _pass_rates(answers: list[Answer], settings: EvaluateSettings, score: str) -> Figures:
    if settings.pass_part:
        values = [answer.get("parts", {}).get(settings.pass_part) for answer in answers]
    else:
        values = [answer[score] for answer in answers]

    size = settings.samples_per_prompt
    passes_by_prompt = []
    for start in range(0, len(values), size):
        known = [value for value in values[start : start + size] if value is not None]
        passes_by_prompt.append([value >= settings.pass_score for value in known])
    return pass_rates(passes_by_prompt, size)


def answer_figures(
    answers: list[Answer], baseline: list[Answer], score_names: Sequence[str], settings: EvaluateSettings
) -> Figures:
    """Return the metrics of some answers of one model. The win rate and pass@k go by the first of `score_names`.

    An answer that lacks a score is counted as unscored, and left out of that score's mean and of the win rate.
    """
    figures: Figures = {}
    sound_answers = [answer for answer in answers if not answer.get("problem")]
    for name in _AVERAGED:
        figures[name] = _mean(answer[name] for answer in sound_answers)

    figures["win_rate"] = None
    figures["unscored"] = sum(1 for answer in answers if answer.get("unscored"))
    figures["parts"] = part_means([answer.get("parts", {}) for answer in answers])
    if score_names:
        figures["win_rate"] = _win_rate(answers, baseline, score_names[0])
        figures |= _pass_rates(answers, settings, score_names[0])
    return figures | episode_metrics(answers)


def _task_figures(evaluation: Evaluation, model: str) -> dict[str, Figures]:
    """Return a model's metrics on each named task that has prompts."""
    size = evaluation.settings.samples_per_prompt
    answers = evaluation.answers[model]
    baseline = next(iter(evaluation.answers.values()))

    by_task = {}
    for task in evaluation.tasks:
        indices = [index for index in range(len(answers)) if evaluation.records[index // size].task == task.name]
        if task.name and indices:
            own = [answers[index] for index in indices]
            paired = [baseline[index] for index in indices]
            figures = answer_figures(own, paired, evaluation.score_names, evaluation.settings)
            by_task[task.name] = {"prompts": len(indices) // size, "weight": task.weight, **figures}
    return by_task


def _weighted_mean(tasks: Sequence[Figures], name: str) -> float | None:
    known = [task for task in tasks if task[name] is not None]
    if not known:
        return None
    return float(np.average([task[name] for task in known], weights=[task["weight"] for task in known]))


def _weighted_pass_rates(tasks: Sequence[Figures], sizes: Iterable[str]) -> Figures:
    rates = {}
    intervals = {}
    for k in sizes:
        known = [task for task in tasks if k in task["pass_at_k"]]
        if known:
            weights = [task["weight"] for task in known]
            rates[k] = float(np.average([task["pass_at_k"][k] for task in known], weights=weights))
            count = effective_count([task["prompts"] for task in known], weights)
            intervals[k] = wilson_interval(rates[k], round(count))
    return {"pass_at_k": rates, "pass_at_k_interval": intervals}


def _weighted_figures(pooled: Figures, by_task: Mapping[str, Figures]) -> Figures:
    """Replace the means over all answers by the weighted means over the tasks. Counts and parts stay as they are."""
    tasks = [task for task in by_task.values() if task["weight"]]
    figures = dict(pooled)
    for name in (*_AVERAGED, "win_rate"):
        figures[name] = _weighted_mean(tasks, name)
    if "pass_at_k" in pooled:
        figures |= _weighted_pass_rates(tasks, pooled["pass_at_k"])
    return figures


def model_metrics(evaluation: Evaluation, model: str) -> Figures:
    """Return a model's metrics, with `tasks` and `benchmarks` if there are any. `with_gains` adds the gains."""
    baseline = next(iter(evaluation.answers.values()))
    metrics = answer_figures(evaluation.answers[model], baseline, evaluation.score_names, evaluation.settings)

    by_task = _task_figures(evaluation, model)
    if by_task:
        metrics = _weighted_figures(metrics, by_task)
        metrics["tasks"] = by_task
    if evaluation.benchmarks[model]:
        metrics["benchmarks"] = {name: result["summary"] for name, result in evaluation.benchmarks[model].items()}
    return metrics


def _prompt_rows(evaluation: Evaluation) -> list[dict[str, Any]]:
    size = evaluation.settings.samples_per_prompt
    weights = {task.name: task.weight for task in evaluation.tasks}
    rows = []
    for number, record in enumerate(evaluation.records):
        shared: dict[str, Any] = {"group": number, "id": prompt_id_of(record), "prompt": prompt_text(record)}
        shared["fields"] = stored_fields(record.fields)
        if record.task:
            shared |= {"task": record.task, "weight": weights[record.task]}
        for index in range(number * size, (number + 1) * size):
            rows.append(shared | {model: answers[index] for model, answers in evaluation.answers.items()})
    return rows


def _benchmark_rows(evaluation: Evaluation) -> list[dict[str, Any]]:
    """Make a row for each item that all models have a score for."""
    rows = []
    for name, baseline in next(iter(evaluation.benchmarks.values())).items():
        items_by_model = {model: results[name]["items"] for model, results in evaluation.benchmarks.items()}
        for item in baseline["items"]:
            if all(item in items for items in items_by_model.values()):
                scores = {model: items[item] for model, items in items_by_model.items()}
                rows.append({"benchmark": name, "item": item, **scores})
    return rows


def sample_rows(evaluation: Evaluation) -> list[dict[str, Any]]:
    """Make a row for each prompt and seed, and then one for each item of a benchmark, with every model's answer."""
    return _prompt_rows(evaluation) + _benchmark_rows(evaluation)
