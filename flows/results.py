"""A workspace's metrics and samples, and the tables that close a run."""

import itertools
import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlhf_core.diagnostics.training import NOTHING_LEARNT
from rlhf_core.rounds.history import tag_of
from rlhf_core.stages.table import STAGES

from . import conclusion
from .comparisons import COLUMNS, Comparison, Entry, Evaluations, figures_of, gain_figures, merged, pass_figures
from .display import plain

SHOWN_SAMPLES = 4
SHOWN_CHARACTERS = 240
#: The models that may have answered in a row of samples.
MODEL_NAMES = {"baseline": "Baseline", "champion": "Champion", "policy": "New"}
SHOWN_ROUNDS = 5

#: A prompt, and each model's answer to it.
SideBySide = tuple[str, list[tuple[Entry, dict[str, Any]]]]


def read_metrics(root: Path, stages: Iterable[str]) -> dict[str, dict[str, Any]]:
    paths = {stage: root / "metrics" / f"{stage}.json" for stage in stages}
    return {stage: json.loads(path.read_text(encoding="utf-8")) for stage, path in paths.items() if path.exists()}


def read_samples(root: Path, stage: str, count: int = SHOWN_SAMPLES) -> list[dict[str, Any]]:
    """Read the first answers to each of an evaluation's first `count` prompts."""
    if not (path := root / "samples" / f"{stage}.jsonl").exists():
        return []
    with path.open(encoding="utf-8") as lines:
        groups = itertools.groupby(enumerate(map(json.loads, lines)), lambda pair: pair[1].get("group", pair[0]))
        return [next(rows)[1] for _, rows in itertools.islice(groups, count)]


def side_by_side(root: Path, comparison: Comparison, count: int = SHOWN_SAMPLES) -> list[SideBySide]:
    """Read the answers to a comparison's first prompts, of those of its models whose answers are stored."""
    prompts: dict[int, SideBySide] = {}
    for entry in comparison.entries:
        if entry.answers:
            for number, row in enumerate(read_samples(root, entry.answers.stage, count)):
                _, answers = prompts.setdefault(number, (row["prompt"], []))
                answers.append((entry, row[entry.answers.key]))
    return list(prompts.values())


def _short(text: str) -> Text:
    text = " ".join(text.split())
    return plain(text if len(text) <= SHOWN_CHARACTERS else text[:SHOWN_CHARACTERS] + "…")


def _print_figures(console: Console, comparison: Comparison) -> None:
    gains = f"gain over {comparison.baseline.title}"
    figures = Table("model", gains, *COLUMNS, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    passes = Table("model", *(f"pass@{k} (interval)" for k in comparison.ks), box=box.SIMPLE_HEAD)
    for entry in comparison.entries:
        gain = "baseline" if entry is comparison.baseline else gain_figures(entry.gain)
        figures.add_row(plain(entry.title), gain, *figures_of(entry.figures))
        passes.add_row(plain(entry.title), *(pass_figures(entry.figures, k) for k in comparison.ks))
    console.print(plain(f"\nOn {comparison.caption}:"), figures)
    if comparison.ks:
        console.print(passes)


def _print_answers(console: Console, root: Path, comparison: Comparison) -> None:
    if prompts := side_by_side(root, comparison):
        table = Table("prompt", show_lines=True)
        for entry, _ in prompts[0][1]:
            table.add_column(
                plain(f"before ({entry.title})" if entry is comparison.baseline else f"after {entry.title}")
            )
        for prompt, answers in prompts:
            table.add_row(_short(prompt), *(_short(answer["text"]) for _, answer in answers))
        console.print("", table)


def _print_conclusion(console: Console, found: conclusion.Conclusion, tables: int) -> None:
    if tables > 1:
        console.print("\nFigures can be compared only within one table.")
    console.print(plain("\n" + " ".join([found.headline, *found.sentences])), soft_wrap=True)


def print_rounds(console: Console, root: Path) -> None:
    """Print the last rounds and the champion. Rounds share a table only if they were measured alike."""
    evaluations = Evaluations(root, read_metrics(root, STAGES))
    comparisons = merged(list(evaluations.of_rounds.values())[-SHOWN_ROUNDS:])
    for comparison in comparisons:
        _print_figures(console, comparison)
        for outcome in comparison.outcomes:
            console.print(plain(f"{tag_of(outcome.number)} was {outcome.verdict}"), soft_wrap=True)
    if comparisons:
        _print_conclusion(console, conclusion.of_champion(evaluations), len(comparisons))


def print_results(console: Console, root: Path, metrics: dict[str, dict[str, Any]]) -> None:
    """Print what these stages found. Evaluations share a table only if they were measured alike."""
    if "accuracy" in metrics.get("reward", {}):
        reward = metrics["reward"]
        console.print(f"\nReward model: accuracy {reward['accuracy']:.2f} on {reward['held_out_pairs']} held-out pairs")
    evaluations = Evaluations(root, metrics)
    comparisons = merged(evaluations.of_stages.values())
    for comparison in comparisons:
        _print_figures(console, comparison)
        _print_answers(console, root, comparison)
    # Where there are rounds, the gate decides which model is the best.
    if comparisons and not evaluations.outcomes:
        _print_conclusion(console, conclusion.of_stages(evaluations), len(comparisons))
    if alarm := metrics.get("ppo", {}).get("alarms", {}).get(NOTHING_LEARNT):
        console.print(plain(f"warning: ppo: {alarm['text']}", "yellow"), soft_wrap=True)
