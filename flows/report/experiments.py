"""Ranks the experiments for the report, from their stored evaluations, and overlays their curves.

Two experiments share a table only if one scorer has scored their answers to the same prompts.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlhf_core.rounds import ranking
from rlhf_core.rounds.ranking import ModelScores, RankedEntry
from rlhf_core.workspace.experiments.reading import (
    Experiment,
    differing_keys,
    list_experiments,
    read_curve,
    read_evaluation_samples,
)

from . import charts

#: Only the latest experiments are shown.
SHOWN_EXPERIMENTS = 100
#: What each evaluation measures.
EVALUATIONS = {"evaluate_ppo": "RL", "evaluate_dpo": "DPO"}
#: The title of each curve that is overlaid, by stage and metric. Each task's reward is added.
CURVES = {
    "sft": {"loss": "SFT: loss"},
    "reward": {"loss": "Reward model: loss"},
    "ppo": {
        "reward": "RL: reward",
        "validation_reward": "RL: validation reward",
        "kl": "RL: KL",
        "length": "RL: length",
    },
    "dpo": {"loss": "DPO: loss", "margin": "DPO: margin"},
}


@dataclass(frozen=True)
class _Run:
    """An experiment, as `group_by_setting` takes it."""

    experiment: Experiment
    setting: str
    seeds: tuple[Any, ...]


@dataclass(frozen=True)
class SettingRow:
    """One setting in a table: its figures over its seeds."""

    entry: RankedEntry
    #: The values of the settings that differ between the table's rows, as `key=value`.
    settings: list[str]


@dataclass(frozen=True)
class ExperimentTable:
    """Experiments that were measured alike, the best first."""

    caption: str
    rows: list[SettingRow]
    #: Each benchmark's metric and direction, by its name.
    benchmarks: Mapping[str, Mapping[str, Any]]
    conclusion: list[str]


@dataclass(frozen=True)
class UnpairedRow:
    """An experiment that shares a table with no other."""

    name: str
    settings: list[str]
    #: The metrics of its evaluations, by what they measure.
    evaluations: Mapping[str, Mapping[str, Any]]


@dataclass(frozen=True)
class ExperimentsView:
    """All that the page shows of the experiments."""

    tables: list[ExperimentTable]
    unpaired: list[UnpairedRow]
    curves: list[charts.Chart]
    #: The colour of each setting's curves, by the setting's name.
    legend: dict[str, str]
    #: How many older experiments are not shown.
    left_out: int


def _hashes(experiment: Experiment, stage: str, *prefixes: str) -> dict[str, Any]:
    """Return the hashes of those inputs of a stage whose paths begin in one of these ways."""
    dependencies = experiment.records.get(stage, {}).get("deps", ())
    return {each["path"]: each.get("md5") for each in dependencies if each["path"].startswith(prefixes)}


def _by_setting(experiments: Sequence[Experiment]) -> dict[str, list[Experiment]]:
    """Group the experiments that differ in their seed and in nothing else, not even in their data or code."""
    runs = []
    for experiment in experiments:
        settings = dict(experiment.settings)
        seed = settings.pop("seed", None)
        inputs = {stage: _hashes(experiment, stage, "data/prepared", "data/links") for stage in experiment.records}
        runs.append(_Run(experiment, json.dumps([settings, inputs], sort_keys=True, default=str), (seed,)))

    groups = [[run.experiment for run in group] for group in ranking.group_by_setting(runs)]
    return {ranking.setting_title([experiment.name for experiment in group]): group for group in groups}


def _scorer_of(metrics: Mapping[str, Any]) -> str:
    if metrics["reward"] is None and metrics["judge"] is not None:
        return "judge"
    return "reward"


def _reward_identity(experiment: Experiment, stage: str) -> list[Any]:
    """Return what decides the reward of an answer. `reward_id` would not do, since any other seed changes it."""
    identity: list[Any] = [_hashes(experiment, stage, "data/links/scoring")]
    if experiment.metrics.get("reward", {}).get("steps"):  # a reward model was trained
        identity.append(_hashes(experiment, stage, "models/reward"))
    else:
        identity.append(_hashes(experiment, "reward", "data/links/reward"))
    if stage == "evaluate_ppo":
        identity += [
            experiment.settings.get("ppo.environment"),
            _hashes(experiment, "ppo", "data/links/ppo_environment"),
        ]
    agent = experiment.settings.get("ppo.agent")
    if stage == "evaluate_ppo" and agent:
        identity += [agent, _hashes(experiment, "ppo", "data/links/ppo_imports")]

    for key, value in sorted(experiment.settings.items()):
        is_tasks_reward = key.startswith("tasks.") and key.endswith((".reward", ".environment", ".agent"))
        if is_tasks_reward or key.startswith("scoring.") or key == "reward.from":
            identity.append([key, value])
    return identity


def _conditions(experiment: Experiment, stage: str) -> str:
    """Return what has to be equal for the answers of two experiments to be paired."""
    metrics = experiment.metrics[stage]
    scorer: Any = metrics.get("judge_id")
    if _scorer_of(metrics) == "reward":
        scorer = _reward_identity(experiment, stage)
    benchmarks = {name: about["id"] for name, about in metrics.get("benchmarks", {}).items()}
    answers_per_prompt = experiment.settings.get("evaluate.samples_per_prompt")
    return json.dumps([stage, metrics["prompts_id"], answers_per_prompt, scorer, benchmarks], default=str)


def _assignments(experiment: Experiment, keys: Sequence[str]) -> list[str]:
    assignments = []
    for key in keys:
        value = experiment.settings.get(key)
        text = value if isinstance(value, str) else json.dumps(value, default=str)
        assignments.append(f"{key}={text}")
    return assignments


def _with_weights_of(scores: ModelScores, other: ModelScores) -> ModelScores:
    tasks = {name: replace(task, weight=other.tasks[name].weight) for name, task in scores.tasks.items()}
    return replace(scores, tasks=tasks)


def _table(stage: str, experiments: Sequence[Experiment], scores: Mapping[str, ModelScores]) -> ExperimentTable:
    """Rank experiments that were measured alike. Tasks are weighted as in the first, so that all means are alike."""
    first = experiments[0]
    groups = _by_setting(experiments)
    entrants = {}
    for title, group in groups.items():
        joined = ranking.over_seeds([scores[experiment.name] for experiment in group])
        entrants[title] = _with_weights_of(joined, scores[first.name])
    ranked = ranking.rank(entrants)

    keys = differing_keys(experiments)
    keys_without_seed = [key for key in keys if key != "seed"]
    rows = []
    for entry in ranked:
        shown_keys = keys if entry.seeds == 1 else keys_without_seed
        rows.append(SettingRow(entry, _assignments(groups[entry.name][0], shown_keys)))

    metrics = first.metrics[stage]
    caption = f"After {EVALUATIONS[stage]}, by the {_scorer_of(metrics)} on {metrics['prompts']:,} held-out prompts."
    if any(key.startswith("tasks.") and key.endswith(".weight") for key in keys):
        caption += f" In every row, the tasks are weighted as in {first.name}."
    return ExperimentTable(caption, rows, metrics.get("benchmarks", {}), ranking.conclude(ranked))


def _is_evaluated(experiment: Experiment, stage: str) -> bool:
    return "prompts_id" in experiment.metrics.get(stage, {})


def _measured_alike(
    root: Path, experiments: Sequence[Experiment], stage: str
) -> list[tuple[ExperimentTable, set[str]]]:
    """Make a table for each set of experiments whose answers can be paired. Each comes with their names."""
    scores = {}
    alike: dict[str, list[Experiment]] = {}
    for experiment in experiments:
        if not _is_evaluated(experiment, stage):
            continue
        rows = read_evaluation_samples(root, experiment, stage)
        if rows:  # a clone may not have pulled them
            scores[experiment.name] = ranking.scores_of(rows, "policy", _scorer_of(experiment.metrics[stage]))
            alike.setdefault(_conditions(experiment, stage), []).append(experiment)

    groups = [group for group in alike.values() if len(group) > 1]
    return [(_table(stage, group, scores), {experiment.name for experiment in group}) for group in groups]


def _overlaid_curves(root: Path, stage: str, groups: Sequence[Sequence[Experiment]]) -> list[charts.Chart]:
    """Draw a stage's curves, with a colour for each setting. A run that all experiments share is not drawn."""
    runs = [[read_curve(root, experiment, stage) for experiment in group] for group in groups]
    curves = [steps for group in runs for steps in group if steps]
    if all(steps == curves[0] for steps in curves):
        return []

    recorded = {metric for steps in curves for step in steps for metric in step}
    titles = {metric: title for metric, title in CURVES[stage].items() if metric in recorded}
    titles |= charts.task_curve_titles(recorded)
    return [charts.draw_overlaid(title, runs, metric) for metric, title in titles.items()]


def view_experiments(root: Path) -> ExperimentsView | None:
    """Gather the tables and curves of the workspace's experiments, if it has any."""
    all_experiments = list_experiments(root)
    experiments = all_experiments[-SHOWN_EXPERIMENTS:]
    if not experiments:
        return None

    tables = []
    paired: set[str] = set()
    for stage in EVALUATIONS:
        for table, names in _measured_alike(root, experiments, stage):
            tables.append(table)
            paired |= names

    keys = differing_keys(experiments)
    unpaired = []
    for experiment in experiments:
        if experiment.name not in paired:
            stages = [stage for stage in EVALUATIONS if _is_evaluated(experiment, stage)]
            evaluations = {EVALUATIONS[stage]: experiment.metrics[stage] for stage in stages}
            unpaired.append(UnpairedRow(experiment.name, _assignments(experiment, keys), evaluations))

    drawn = dict(list(_by_setting(experiments).items())[-len(charts.PALETTE) :])
    curves = [chart for stage in CURVES for chart in _overlaid_curves(root, stage, list(drawn.values()))]
    legend = dict(zip(drawn, charts.PALETTE, strict=False))
    return ExperimentsView(tables, unpaired, curves, legend, len(all_experiments) - len(experiments))
