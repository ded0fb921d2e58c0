"""A workspace's metrics and samples, and the tables that close a run."""

import itertools
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from rlhf_core.diagnostics.training import NOTHING_LEARNT
from rlhf_core.rounds.history import name_of, read_outcomes, standing, tag_of
from rlhf_core.storage.lineage import read_record

from .display import plain

SHOWN_SAMPLES = 4
SHOWN_CHARACTERS = 240
COLUMNS = ("reward", "judge", "win_rate", "kl", "length")
#: The models that may have answered in a row of samples.
MODEL_NAMES = {"baseline": "Baseline", "champion": "Champion", "policy": "New"}
SHOWN_ROUNDS = 10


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


def algorithm_of(record: Mapping[str, Any]) -> str:
    """Name the algorithm that made a model, from its record. A loss of the user's goes by its stage."""
    stage, settings = record["stage"], record["settings"]
    name = {"ppo": settings.get("ppo", {}).get("algorithm"), "dpo": settings.get("dpo", {}).get("loss")}.get(stage)
    return name if name and ":" not in name else stage


def model_title(root: Path, model: str) -> str:
    """What tables call a model in `models/`, such as GRPO for `ppo`."""
    if model == "champion":
        return "Champion"
    record = read_record(root / "models" / model)
    return (algorithm_of(record) if record else model).upper()


def baseline_of(metrics: Mapping[str, Any]) -> str:
    """The model in `models/` that an evaluation compares with."""
    return metrics.get("baseline_model", "sft")


def _short(text: str) -> Any:
    text = " ".join(text.split())
    return plain(text if len(text) <= SHOWN_CHARACTERS else text[:SHOWN_CHARACTERS] + "…")


def figures_of(metrics: Mapping[str, Any]) -> list[str]:
    return ["-" if metrics[column] is None else f"{metrics[column]:.2f}" for column in COLUMNS]


def pass_figures(metrics: Mapping[str, Any], k: str) -> str:
    if k not in metrics.get("pass_at_k", {}):
        return "-"
    low, high = metrics["pass_at_k_interval"][k]
    return f"{metrics['pass_at_k'][k]:.2f} ({low:.2f} to {high:.2f})"


def shown_ks(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    """The k for which pass@k is shown: all, if several answers were sampled or the reward is just right or wrong."""
    rates = [(row["pass_at_k"], row["reward"]) for row in rows if row.get("pass_at_k")]
    is_telling = any(len(own) > 1 or (own["1"] and math.isclose(own["1"], reward or 0)) for own, reward in rates)
    return sorted({k for own, _ in rates for k in own}, key=int) if is_telling else []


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
    if evaluated := {stage: values for stage, values in metrics.items() if "baseline" in values}:
        _print_evaluations(console, root, evaluated)
    if alarm := metrics.get("ppo", {}).get("alarms", {}).get(NOTHING_LEARNT):
        console.print(plain(f"warning: ppo: {alarm['text']}", "yellow"), soft_wrap=True)


def _print_evaluations(console: Console, root: Path, evaluated: dict[str, dict[str, Any]]) -> None:
    names = {stage: model_title(root, stage.removeprefix("evaluate_")) for stage in evaluated}
    first = next(iter(evaluated.values()))
    figures = Table("model", *COLUMNS, title=f"On {first['prompts']} held-out prompts", box=box.SIMPLE_HEAD)
    baseline, rows = None, []
    for stage, values in evaluated.items():
        # The two evaluations share a baseline unless they began with other models, or have other length limits.
        if values["baseline"] != baseline:
            rows.append((model_title(root, baseline_of(values)), values["baseline"]))
        rows.append((names[stage], values))
        baseline = values["baseline"]
    ks = shown_ks(values for _, values in rows)
    passes = Table("model", *(f"pass@{k}" for k in ks), title="With 95% intervals", box=box.SIMPLE_HEAD)
    for name, values in rows:
        figures.add_row(name, *figures_of(values))
        passes.add_row(name, *(pass_figures(values, k) for k in ks))
    answers = Table("prompt", f"before ({rows[0][0]})", *(f"after {name}" for name in names.values()), show_lines=True)
    for same in zip(*(read_samples(root, stage) for stage in evaluated), strict=False):
        texts = [same[0]["prompt"], same[0]["baseline"]["text"], *(row["policy"]["text"] for row in same)]
        answers.add_row(*map(_short, texts))
    console.print()
    console.print(figures, *([passes] if ks else []), answers)
