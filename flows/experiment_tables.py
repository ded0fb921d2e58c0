"""Prints the table of a workspace's experiments, and the tables that close a sweep."""

import itertools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rich.console import Console

from rlhf_core.rounds.ranking import conclude
from rlhf_core.workspace.experiments.grid import SEED, settings_text
from rlhf_core.workspace.experiments.reading import Experiment, differing_keys, read_experiment
from rlhf_core.workspace.experiments.standings import rank_settings

from .display import plain
from .experiment_types import CellResult
from .tables import print_whole_table

#: The figures that may sum up a run, as a stage and a key of its metrics. The first that a run has is shown.
_HEADLINES = (
    ("evaluate_dpo", "reward"),
    ("evaluate_dpo", "judge"),
    ("evaluate_ppo", "reward"),
    ("evaluate_ppo", "judge"),
    ("dpo", "loss"),
    ("ppo", "validation_reward"),
    ("ppo", "reward"),
    ("reward", "accuracy"),
    ("sft", "held_out_loss"),
    ("sft", "loss"),
)


def _headline(metrics: Mapping[str, Mapping[str, Any]]) -> str:
    """Return the main figure of a run's last stage, such as `evaluate_ppo reward 0.412`."""
    for stage, key in _HEADLINES:
        value = metrics.get(stage, {}).get(key)
        if isinstance(value, int | float):
            return f"{stage} {key} {value:.4g}"
    return ""


def _lines_of(settings: Mapping[str, Any]) -> list[str]:
    return [settings_text({key: value}) for key, value in settings.items()]


def _print_runs(console: Console, runs: Sequence[tuple[str, Mapping[str, Any], str]]) -> None:
    """Print each run's name, its settings and its result. Each setting has a line."""
    rows: list[Sequence[str]] = []
    for name, settings, result in runs:
        rows += itertools.zip_longest([name], _lines_of(settings), [result], fillvalue="")
    print_whole_table(console, ["experiment", "settings", "result"], rows)


def print_experiments(console: Console, experiments: Sequence[Experiment]) -> None:
    """Print each experiment with its main figure, and with the settings in which the experiments differ."""
    keys = differing_keys(experiments)
    rows = []
    for experiment in experiments:
        settings = {key: experiment.settings[key] for key in keys if key in experiment.settings}
        rows.append((experiment.name, settings, _headline(experiment.metrics)))
    _print_runs(console, rows)


def _print_ranking(console: Console, root: Path, finished: Sequence[CellResult]) -> None:
    """Rank the settings by their evaluations, with paired intervals, or say how to get a ranking."""
    runs = defaultdict(list)
    for result in finished:
        values = {key: value for key, value in result.settings.items() if key != SEED}
        runs[settings_text(values)].append(read_experiment(root, result.name))
    if len(runs) < 2:
        return

    stages = [stage for stage in ("evaluate_dpo", "evaluate_ppo") if stage in finished[0].metrics]
    ranked = rank_settings(root, runs, stages[0]) if stages else []
    if not ranked:
        command = " ".join(["rlhf compare", *(result.name for result in finished)])
        console.print(plain(f"\nTo score them on the same prompts by the same reward, run: {command}"), soft_wrap=True)
        return

    rows = []
    for entry in ranked:
        score = "" if entry.overall.score is None else f"{entry.overall.score:.4g}"
        difference = entry.overall.difference
        gain = ["", ""]
        if difference and entry is not ranked[0]:
            gain = [difference.text, difference.words]
        rows.append([entry.name, str(entry.seeds), score, *gain])
    console.print()
    print_whole_table(console, ["settings", "seeds", "score", "gain over the best", "verdict"], rows)
    for sentence in conclude(ranked):
        console.print(plain(sentence), soft_wrap=True)


def print_sweep(console: Console, root: Path, results: Sequence[CellResult]) -> None:
    """Print a sweep's cells, the ranking of their settings, and why any cell failed."""
    rows = [
        (result.name, result.settings, "failed" if result.error else _headline(result.metrics)) for result in results
    ]
    console.print()
    _print_runs(console, rows)
    _print_ranking(console, root, [result for result in results if not result.error])

    for result in results:
        if result.error:
            text = f"\n{result.name} failed: {result.error}\n`rlhf explain` in {result.folder} says more."
            console.print(plain(text, "red"), soft_wrap=True)
