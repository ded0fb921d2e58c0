"""Reads a workspace's metrics and samples, and prints the tables that close a run."""

import itertools
import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from rlhf_core.diagnostics.training import NOTHING_LEARNT
from rlhf_core.rounds.history import tag_of
from rlhf_core.stages.table import STAGES

from .comparisons import (
    COLUMNS,
    ComparedModel,
    Comparison,
    Evaluations,
    format_columns,
    format_gain,
    format_pass_at_k,
    merge_comparisons,
    samples_file,
)
from .conclusion import Conclusion, conclude_from_rounds, conclude_from_stages
from .display import plain

SHOWN_SAMPLES = 4
SHOWN_CHARACTERS = 240
SHOWN_ROUNDS = 5


@dataclass(frozen=True)
class SideBySide:
    """A prompt, and each model's answer to it."""

    prompt: str
    answers: list[tuple[ComparedModel, dict[str, Any]]] = field(default_factory=list)
    task: str | None = None


def read_metrics(root: Path, stages: Iterable[str]) -> dict[str, dict[str, Any]]:
    """Read the metrics of these stages, by stage. A stage that has none is left out."""
    metrics = {}
    for stage in stages:
        path = root / "metrics" / f"{stage}.json"
        if path.exists():
            metrics[stage] = json.loads(path.read_text(encoding="utf-8"))
    return metrics


def read_samples(root: Path, stage: str, count: int = SHOWN_SAMPLES) -> list[dict[str, Any]]:
    """Read the first row of samples for each of `count` prompts of an evaluation: the first ones of each task."""
    path = samples_file(root, stage)
    if not path.exists():
        return []

    rows_by_task: dict[str | None, list[dict[str, Any]]] = {}
    last_group = None
    with path.open(encoding="utf-8") as lines:
        for number, line in enumerate(lines):
            row = json.loads(line)
            if "benchmark" in row:  # those come last
                break
            rows = rows_by_task.setdefault(row.get("task"), [])
            group = row.get("group", number)
            if group != last_group and len(rows) < count:
                rows.append(row)
            last_group = group
            if len(rows) == count and "task" not in row:
                break

    turns = itertools.zip_longest(*rows_by_task.values())
    return [row for turn in turns for row in turn if row][:count]


def read_side_by_side(root: Path, comparison: Comparison, count: int = SHOWN_SAMPLES) -> list[SideBySide]:
    """Read the answers to a comparison's first `count` prompts, from every model whose answers are stored."""
    prompts: list[SideBySide] = []
    for model in comparison.all_models:
        if not model.answers:
            continue
        for number, row in enumerate(read_samples(root, model.answers.stage, count)):
            if number == len(prompts):
                prompts.append(SideBySide(row["prompt"], task=row.get("task")))
            prompts[number].answers.append((model, row[model.answers.key]))
    return prompts


def _shortened(text: str) -> Text:
    text = " ".join(text.split())
    if len(text) > SHOWN_CHARACTERS:
        text = text[:SHOWN_CHARACTERS] + "…"
    return plain(text)


def _table_of_parts(comparison: Comparison) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for heading in ("task or benchmark", "model", comparison.baseline.title, "score", "gain", ""):
        table.add_column(plain(heading), overflow="fold")
    for part in comparison.parts:
        scores = ["-" if score is None else f"{score:.2f}" for score in (part.baseline_score, part.score)]
        table.add_row(plain(part.name), plain(part.model), *scores, format_gain(part.gain), part.verdict)
    return table


def _print_metrics(console: Console, comparison: Comparison) -> None:
    """Print a comparison's table of metrics and, if it has them, those of its tasks, benchmarks and pass@k."""
    gain_heading = f"gain over {comparison.baseline.title}"
    table = Table("model", gain_heading, *COLUMNS, box=box.SIMPLE_HEAD, show_edge=False, padding=(0, 1, 0, 0))
    for model in comparison.all_models:
        gain = "baseline" if model is comparison.baseline else format_gain(model.gain)
        table.add_row(plain(model.title), gain, *format_columns(model.metrics))
    console.print(plain(f"\nOn {comparison.caption}:"), table)

    if comparison.parts:
        console.print("", _table_of_parts(comparison))

    ks = comparison.pass_ks
    if ks:
        headings = [f"pass@{k} (interval)" for k in ks]
        pass_table = Table("model", *headings, box=box.SIMPLE_HEAD)
        for model in comparison.all_models:
            cells = [format_pass_at_k(model.metrics, k) for k in ks]
            pass_table.add_row(plain(model.title), *cells)
        console.print(pass_table)


def _print_answers(console: Console, root: Path, comparison: Comparison) -> None:
    """Print the models' answers to a comparison's first prompts, side by side."""
    rows = read_side_by_side(root, comparison)
    if not rows:
        return

    table = Table("prompt", show_lines=True)
    for model, _ in rows[0].answers:
        if model is comparison.baseline:
            table.add_column(plain(f"before ({model.title})"))
        else:
            table.add_column(plain(f"after {model.title}"))

    for row in rows:
        answers = [_shortened(answer["text"]) for _, answer in row.answers]
        prompt = _shortened(row.prompt)
        if row.task:
            prompt = Text.assemble(plain(f"{row.task}\n", "bold"), prompt)
        table.add_row(prompt, *answers)
    console.print("", table)


def _print_conclusion(console: Console, conclusion: Conclusion, table_count: int) -> None:
    if table_count > 1:
        console.print("\nFigures can be compared only within one table.")
    text = " ".join([conclusion.headline, *conclusion.sentences])
    console.print(plain(f"\n{text}"), soft_wrap=True)


def print_rounds(console: Console, root: Path) -> None:
    """Print the last rounds and the champion. Rounds share a table only if they were measured alike."""
    evaluations = Evaluations(root, read_metrics(root, STAGES))
    last_rounds = list(evaluations.of_rounds.values())[-SHOWN_ROUNDS:]
    comparisons = merge_comparisons(last_rounds)

    for comparison in comparisons:
        _print_metrics(console, comparison)
        for outcome in comparison.outcomes:
            console.print(plain(f"{tag_of(outcome.number)} was {outcome.verdict}"), soft_wrap=True)

    if comparisons:
        _print_conclusion(console, conclude_from_rounds(evaluations), len(comparisons))


def print_results(console: Console, root: Path, metrics: dict[str, dict[str, Any]]) -> None:
    """Print the results of the stages in `metrics`. Evaluations share a table only if they were measured alike."""
    reward = metrics.get("reward", {})
    if "accuracy" in reward:
        console.print(f"\nReward model: accuracy {reward['accuracy']:.2f} on {reward['held_out_pairs']} held-out pairs")

    evaluations = Evaluations(root, metrics)
    comparisons = merge_comparisons(evaluations.of_stages.values())
    for comparison in comparisons:
        _print_metrics(console, comparison)
        _print_answers(console, root, comparison)

    # Where there are rounds, the promotion gate decides which model is the best.
    if comparisons and not evaluations.outcomes:
        _print_conclusion(console, conclude_from_stages(evaluations), len(comparisons))

    alarm = rl_alarms(metrics).get(NOTHING_LEARNT)
    if alarm:
        console.print(plain(f"warning: ppo: {alarm['text']}", "yellow"), soft_wrap=True)


def rl_alarms(metrics: Mapping[str, Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Return the signs of collapse that the stage `ppo` recorded, by name, given the stages' metrics."""
    return metrics.get("ppo", {}).get("alarms", {})
