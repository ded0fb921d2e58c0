"""What `rlhf compare` does: it has each model scored, and works out the gains and whether there is a winner."""

import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlhf_core.config.files import Settings, load_settings
from rlhf_core.errors import InputError
from rlhf_core.rounds import ranking
from rlhf_core.rounds.evaluations import prompt_rows
from rlhf_core.rounds.ranking import Figure, ModelScores, RankedEntry
from rlhf_core.runtime import fork_server
from rlhf_core.stage_inputs.evaluation_requests import ANSWER
from rlhf_core.stage_inputs.model_locations import REWARD_MODEL
from rlhf_core.storage.journal import BusyError
from rlhf_core.workspace.dvc.repository import freshness
from rlhf_core.workspace.dvc.repro import reproduce
from rlhf_core.workspace.generation_rewards import shared_reward
from rlhf_core.workspace.locks import between_runs
from rlhf_core.workspace.model_scoring import ScoredModel, score_models
from rlhf_core.workspace.scoring_inputs import refresh_without_training
from rlhf_core.workspace.upgrade import needs_upgrade

from .api_types import Compared, ComparedBenchmark, ComparedEntry, ComparedFigure, ComparedTask
from .display import Display
from .terminal import Screen, escaped


def _say(text: str) -> None:
    print(escaped(text), file=sys.stderr)


def _settings_with(root: Path, changes: Mapping[str, Any]) -> Settings:
    """Return the settings with changes that last for this comparison. They cannot change the prepared prompts."""
    stored = load_settings(root).params
    settings = load_settings(root, changes)
    changed = settings.params
    if (changed.model, changed.data, changed.task_sources) != (stored.model, stored.data, stored.task_sources):
        raise InputError("--set cannot change `model`, `data` or a task's prompts here. Change them in params.yaml.")
    return settings


def _bring_prompts_up_to_date(root: Path, settings: Settings) -> None:
    """Run `prepare` if it has to, and warn if the reward model is out of date."""
    try:
        with between_runs(root):
            refresh_without_training(root, _say)
            if freshness(root)["prepare"] != "done":
                with Display("prepare", Screen(sys.stderr)) as display:
                    reproduce(root, "prepare", ["prepare"], display)
    except BusyError:  # beside a run, the prompts are those that it has prepared
        if freshness(root)["prepare"] != "done":
            raise

    if shared_reward(root, settings.params) == REWARD_MODEL and freshness(root)["reward"] == "stale":
        _say("warning: The reward model is out of date, and is used as it is. `rlhf run reward` trains it again.")


def _gain(figure: Figure, is_first: bool) -> ComparedFigure:
    difference = figure.difference
    if difference is None:
        return {"gain": None, "gain_interval": None, "verdict": "unscored"}
    if is_first:
        return {"gain": 0.0, "gain_interval": [0.0, 0.0], "verdict": "baseline"}

    interval = list(difference.interval) if difference.interval else None
    return {"gain": difference.gain, "gain_interval": interval, "verdict": difference.verdict}


def _entry(ranked: RankedEntry, model: ScoredModel, is_first: bool) -> ComparedEntry:
    """Put the figures of a model, or of its setting, into the form of the JSON."""
    tasks: dict[str, ComparedTask] = {}
    for name, figure in ranked.tasks.items():
        tasks[name] = {"reward": figure.score, **_gain(figure, is_first)}

    benchmarks: dict[str, ComparedBenchmark] = {}
    for name, figure in ranked.benchmarks.items():
        about = model.metrics["benchmarks"][name]
        benchmarks[name] = {
            "score": ranking.benchmark_score(figure, about),
            "metric": about["metric"],
            "higher_is_better": about["higher_is_better"],
            "items": about["items"],
            **_gain(figure, is_first),
        }
    return {"reward": ranked.overall.score, **_gain(ranked.overall, is_first), "tasks": tasks, "benchmarks": benchmarks}


def _entries(groups: Sequence[Sequence[ScoredModel]], scores: Sequence[ModelScores]) -> list[ComparedEntry]:
    """Compare each group of models with the first group."""
    entries: list[ComparedEntry] = []
    for group, group_scores in zip(groups, scores, strict=True):
        ranked = ranking.compare_with(group[0].name, group_scores, scores[0], max(1, len(groups) - 1))
        entries.append(_entry(ranked, group[0], is_first=not entries))
    return entries


def summarise(models: Sequence[ScoredModel]) -> Compared:
    """Work out each model's gains over the first, those of their settings, and the conclusion."""
    scored_by = "reward"
    if all(model.metrics["reward"] is None for model in models) and any(model.metrics["judge"] for model in models):
        scored_by = "judge"
    scores = {model.name: ranking.scores_of(model.rows, ANSWER, scored_by) for model in models}

    by_model = {}
    for model, entry in zip(models, _entries([[model] for model in models], list(scores.values())), strict=True):
        entry["metrics"] = model.metrics
        by_model[model.name] = entry

    groups = ranking.group_by_setting(models)
    by_setting = {}
    for group in groups:
        names = [model.name for model in group]
        by_setting[ranking.setting_title(names)] = ranking.over_seeds([scores[name] for name in names])

    settings = []
    if len(groups) < len(models):
        settings = _entries(groups, list(by_setting.values()))
        for group, entry in zip(groups, settings, strict=True):
            entry["models"] = [model.name for model in group]

    return {
        "models": by_model,
        "settings": settings,
        "prompts": len({row["group"] for row in prompt_rows(models[0].rows)}),
        "scored_by": scored_by,
        "conclusion": ranking.conclude(ranking.rank(by_setting)),
    }


def compare_models(root: Path, names: Sequence[str], changes: Mapping[str, Any], fresh: bool) -> Compared:
    """Score the models under the workspace's settings with `changes`. Progress goes to standard error."""
    if needs_upgrade(root):
        raise InputError("The workspace is of an earlier release. Run `rlhf upgrade` first.")
    settings = _settings_with(root, changes)
    with fork_server.shared():
        _bring_prompts_up_to_date(root, settings)
        models = score_models(root, list(dict.fromkeys(names)), settings, fresh, _say)
    return summarise(models)
