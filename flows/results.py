"""A workspace's metrics and samples, and the tables that close a run."""

import itertools
import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from rlhf_core.rounds.history import name_of, read_outcomes, standing, tag_of

from .display import plain

SHOWN_SAMPLES = 4
SHOWN_CHARACTERS = 240
COLUMNS = ("reward", "judge", "win_rate", "kl", "length")
#: The models that may have answered in a row of samples.
MODEL_NAMES = {"baseline": "SFT", "champion": "Champion", "policy": "New"}
SHOWN_ROUNDS = 10


def read_metrics(root: Path, stages: Iterable[str]) -> dict[str, dict[str, Any]]:
    paths = {stage: root / "metrics" / f"{stage}.json" for stage in stages}
    return {stage: json.loads(path.read_text(encoding="utf-8")) for stage, path in paths.items() if path.exists()}


def read_samples(root: Path, stage: str, count: int = SHOWN_SAMPLES) -> list[dict[str, Any]]:
    if not (path := root / "samples" / f"{stage}.jsonl").exists():
        return []
    with path.open(encoding="utf-8") as lines:
        return [json.loads(line) for line in itertools.islice(lines, count)]


def _short(text: str) -> Any:
    text = " ".join(text.split())
    return plain(text if len(text) <= SHOWN_CHARACTERS else text[:SHOWN_CHARACTERS] + "…")


def figures_of(metrics: Mapping[str, Any]) -> list[str]:
    return ["-" if metrics[column] is None else f"{metrics[column]:.2f}" for column in COLUMNS]


def print_rounds(console: Console, root: Path) -> None:
    if outcomes := read_outcomes(root)[-SHOWN_ROUNDS:]:
        table = Table("model", *COLUMNS, "verdict", box=box.SIMPLE_HEAD)
        table.add_row("SFT", *figures_of(outcomes[-1].metrics["baseline"]))
        for outcome in outcomes:
            failed = ", ".join(check.name for check in outcome.checks if not check.passed)
            verdict = f"rejected: {failed}" if failed else "promoted"
            table.add_row(tag_of(outcome.number), *figures_of(outcome.metrics), verdict)
        console.print(table, f"The champion is {name_of(standing(root).champion)}.")


def print_results(console: Console, root: Path, metrics: dict[str, dict[str, Any]]) -> None:
    if "accuracy" in metrics.get("reward", {}):
        reward = metrics["reward"]
        console.print(f"\nReward model: accuracy {reward['accuracy']:.2f} on {reward['held_out_pairs']} held-out pairs")
    evaluated = {stage: values for stage, values in metrics.items() if "baseline" in values}
    if not evaluated:
        return
    names = {stage: stage.removeprefix("evaluate_").upper() for stage in evaluated}
    first = next(iter(evaluated.values()))
    figures = Table("model", *COLUMNS, title=f"On {first['prompts']} held-out prompts", box=box.SIMPLE_HEAD)
    baseline = None
    for stage, values in evaluated.items():
        # The two evaluations share a baseline unless their answers have different length limits.
        if values["baseline"] != baseline:
            figures.add_row("SFT", *figures_of(values["baseline"]))
        figures.add_row(names[stage], *figures_of(values))
        baseline = values["baseline"]
    answers = Table("prompt", "before (SFT)", *(f"after {name}" for name in names.values()), show_lines=True)
    for rows in zip(*(read_samples(root, stage) for stage in evaluated), strict=False):
        texts = [rows[0]["prompt"], rows[0]["baseline"]["text"], *(row["policy"]["text"] for row in rows)]
        answers.add_row(*map(_short, texts))
    console.print()
    console.print(figures, answers)
