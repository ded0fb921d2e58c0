"""Gathering what the report shows. The template escapes all of it, and the page may run no script."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from rlhf_core import __version__
from rlhf_core.config.files import load_settings
from rlhf_core.errors import InputError
from rlhf_core.rounds.history import name_of, tag_of
from rlhf_core.stages.table import STAGES
from rlhf_core.storage.journal import Journal
from rlhf_core.storage.samples import TRAINING, VALIDATION

from .. import conclusion, samples
from ..comparisons import COLUMNS, Comparison, Entry, Evaluations, figures_of, gain_figures, merged, pass_figures
from ..results import SideBySide, read_metrics, side_by_side
from ..text_direction import paragraphs
from . import charts
from .next_steps import next_steps
from .people import read_people
from .timeline import timeline

SHOWN_ANSWERS = 20
#: The best and the worst answers that are shown of a step, and the most steps.
EXTREMES, SHOWN_STEPS = 3, 20
#: How many of the last rounds may join a table of results. Each round also has a table of its own.
MERGED_ROUNDS = 8
CURVES = {
    "sft": {"loss": "SFT: loss"},
    "reward": {"loss": "Reward model: loss", "accuracy": "Reward model: training accuracy"},
    "ppo": {
        "reward": "RL: reward",
        "validation_reward": "RL: validation reward",
        "kl": "RL: KL",
        "entropy": "RL: entropy",
        "length": "RL: length",
        "truncated": "RL: share of answers cut off",
        "repetition": "RL: repetition",
        "equal_groups": "RL: share of groups with equal rewards",
        "clipped": "RL: share of tokens clipped",
        "grad_norm": "RL: gradient norm",
        "sampler_gap": "RL: gap to the sampler",
        "value_loss": "RL: critic's loss",
    },
    "dpo": {"loss": "DPO: loss", "margin": "DPO: margin"},
}


@dataclass(frozen=True)
class ComparisonView:
    """A comparison with all that the page shows of it."""

    comparison: Comparison
    winner: Entry | None
    charts: list[charts.Chart]
    answers: list[SideBySide]


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else None


def _results(evaluations: Evaluations, found: conclusion.Conclusion) -> list[ComparisonView]:
    """Collect the comparison that the conclusion rests on, and then those of the stages' present results."""
    leading = [found.evidence] if found.evidence else []
    recent = list(evaluations.of_rounds.values())[-MERGED_ROUNDS:]
    earlier = [each for each in leading if each.outcomes and each not in recent]
    unjudged = [each for each in evaluations.of_stages.values() if not each.outcomes]
    results: list[ComparisonView] = []
    for comparison in merged([*earlier, *recent, *unjudged]):
        is_evidence = any(comparison.conditions == each.conditions for each in leading)
        answers = side_by_side(evaluations.root, comparison, SHOWN_ANSWERS)
        if not is_evidence and not any(entry.answers for entry in comparison.models):
            continue
        winner = next((each for each in comparison.models if found.winner and each.title == found.winner.title), None)
        drawn = []
        if any(entry.gain for entry in comparison.models):
            drawn.append(charts.gains(comparison, winner))
        if comparison.baseline.figures["reward"] is not None:
            drawn.append(charts.reward_against_kl(comparison, winner))
        results.insert(0 if is_evidence else len(results), ComparisonView(comparison, winner, drawn, answers))
    return results


def _curves(root: Path, stage: str) -> list[charts.Chart]:
    history = _read(root / "plots" / f"{stage}.json") or []
    names = dict.fromkeys(name for row in history for name in row)
    parts = {name: f"RL: {name}" for name in names if name.startswith("reward/")}
    drawn = [charts.curve(title, history, name) for name, title in (CURVES[stage] | parts).items() if name in names]
    if any("kl" in row and "reward" in row for row in history):
        drawn.append(charts.training_path(history))
    return drawn


def _extremes(root: Path, evaluations: Mapping[str, Comparison]) -> list[samples.Shown]:
    """Collect the evaluations, and RL steps from the first to the last."""
    stored = [stage for stage in evaluations if (root / "samples" / f"{stage}.jsonl").exists()]
    titles = {stage: f"{evaluations[stage].models[-1].title}, on held-out prompts" for stage in stored}
    shown = [replace(samples.of_evaluation(root, stage), title=title) for stage, title in titles.items()]
    if log := samples.current_log(root):
        for kind in (TRAINING, VALIDATION):
            steps = log.steps(kind)
            chosen = np.linspace(0, len(steps) - 1, min(len(steps), SHOWN_STEPS)).round()
            shown += [samples.of_step(log, steps[int(index)], kind) for index in chosen]
    return shown


def _memory(root: Path) -> list[charts.Chart]:
    peaks = {stage: peak for stage in STAGES if (peak := _read(Journal(root, stage).folder / "memory.json"))}
    places = [place for place in ("host", "device") if any(peak[f"measured_{place}_bytes"] for peak in peaks.values())]
    return [charts.memory(place, peaks) for place in places]


def _gather(root: Path) -> dict[str, Any]:
    params = load_settings(root).params
    metrics = read_metrics(root, STAGES)
    evaluations = Evaluations(root, metrics)
    if not metrics and not evaluations.outcomes:
        raise InputError(
            "No stage has finished in this workspace, so there is nothing to report. `rlhf run` runs them."
        )
    found = conclusion.of_champion(evaluations) if evaluations.outcomes else conclusion.of_stages(evaluations)
    people = read_people(root, metrics.get("reward", {}))
    return {
        "name": root.name,
        "model": params.sft.from_ or params.model.name,
        "conclusion": found,
        "steps": next_steps(evaluations, params, metrics, people),
        "results": _results(evaluations, found),
        "reward": metrics.get("reward", {}),
        "timeline": timeline(evaluations),
        "champion": evaluations.standing.champion,
        "people": people,
        "curves": [chart for stage in CURVES for chart in _curves(root, stage)],
        "rl": metrics.get("ppo", {}),
        "extremes": [(shown.title, shown.extremes(EXTREMES)) for shown in _extremes(root, evaluations.of_stages)],
        "memory": _memory(root),
    }


def render(root: Path) -> str:
    """Write the workspace's report as one HTML page."""
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals.update(columns=COLUMNS, figures_of=figures_of, name_of=name_of, tag_of=tag_of)
    environment.globals.update(gain_figures=gain_figures, pass_figures=pass_figures, scores_of=samples.figures_of)
    environment.filters.update(paragraphs=paragraphs)
    written = datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
    return environment.get_template("page.html.jinja").render(_gather(root), version=__version__, written=written)
