"""Gathers what the report shows, and renders it. The template escapes all of it, and the page may run no script."""

import functools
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
from rlhf_core.rounds.ranking import benchmark_score
from rlhf_core.stages.table import STAGES
from rlhf_core.storage.journal import Journal
from rlhf_core.storage.samples import TRAINING, VALIDATION

from .. import samples
from ..comparisons import (
    COLUMNS,
    ComparedModel,
    Comparison,
    Evaluations,
    format_columns,
    format_gain,
    format_pass_at_k,
    merge_comparisons,
    samples_file,
    stored_gain,
)
from ..conclusion import Conclusion, conclude_from_rounds, conclude_from_stages
from ..results import SideBySide, read_metrics, read_side_by_side
from ..text_direction import split_by_direction
from . import charts
from .experiments import ExperimentsView, view_experiments
from .next_steps import next_steps
from .people import summarise_feedback
from .timeline import list_rounds

#: How many prompts of a comparison are shown with their answers.
SHOWN_ANSWERS = 20
#: How many of a step's best answers are shown, and how many of its worst.
EXTREMES = 3
#: The most steps of RL whose answers are shown.
SHOWN_STEPS = 20
#: How many of the last rounds may join a table of results. Each round also has a table of its own.
MERGED_ROUNDS = 8
#: The title of each training curve, by stage and metric.
CURVES = {
    "sft": {"loss": "SFT: loss"},
    "reward": {"loss": "Reward model: loss", "accuracy": "Reward model: training accuracy"},
    "ppo": {
        "reward": "RL: reward",
        "validation_reward": "RL: validation reward",
        "kl": "RL: KL",
        "entropy": "RL: entropy",
        "length": "RL: length",
        "branches": "RL: branches of an agent's episode",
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
    winner: ComparedModel | None
    charts: list[charts.Chart]
    answers: list[SideBySide]


def _read_json(path: Path) -> Any:
    """Read a JSON file, or return None if it does not exist."""
    if not path.exists():
        return None
    return json.loads(path.read_bytes())


def _view_of(root: Path, comparison: Comparison, conclusion: Conclusion) -> ComparisonView:
    """Draw a comparison's charts, and read its answers."""
    winner = None
    if conclusion.winner:
        models_by_title = {model.title: model for model in comparison.models}
        winner = models_by_title.get(conclusion.winner.title)

    comparison_charts = []
    if any(model.gain for model in comparison.models):
        comparison_charts.append(charts.draw_gains(comparison, winner))
    if comparison.baseline.metrics["reward"] is not None:
        comparison_charts.append(charts.draw_reward_against_kl(comparison, winner))

    answers = read_side_by_side(root, comparison, SHOWN_ANSWERS)
    return ComparisonView(comparison, winner, comparison_charts, answers)


def _result_views(evaluations: Evaluations, conclusion: Conclusion) -> list[ComparisonView]:
    """Return the comparison that the conclusion rests on, and then those of the stages' present results."""
    evidence = conclusion.evidence
    comparisons = list(evaluations.of_rounds.values())[-MERGED_ROUNDS:]
    if evidence and evidence.outcomes and evidence not in comparisons:  # the champion was last measured long ago
        comparisons.insert(0, evidence)
    comparisons += [comparison for comparison in evaluations.of_stages.values() if not comparison.outcomes]

    views: list[ComparisonView] = []
    for comparison in merge_comparisons(comparisons):
        if evidence and comparison.conditions == evidence.conditions:
            views.insert(0, _view_of(evaluations.root, comparison, conclusion))
        elif any(model.answers for model in comparison.models):
            views.append(_view_of(evaluations.root, comparison, conclusion))
    return views


def _training_curves(root: Path, stage: str) -> list[charts.Chart]:
    """Draw the curves of a stage's last run: those in `CURVES`, and one for each part of the reward and task."""
    steps = _read_json(root / "plots" / f"{stage}.json") or []
    recorded: dict[str, float] = {}
    for step in steps:
        recorded.update(step)

    titles = dict(CURVES[stage])
    for metric in recorded:
        if metric.startswith("reward/"):
            titles[metric] = f"RL: {metric}"
    titles |= charts.task_curve_titles(recorded)

    curves = [charts.draw_curve(title, steps, metric) for metric, title in titles.items() if metric in recorded]
    if any("kl" in step and "reward" in step for step in steps):
        curves.append(charts.draw_training_path(steps))
    return curves


def _ranked_answers(root: Path, comparisons: Mapping[str, Comparison]) -> list[samples.RankedAnswers]:
    """Read the answers of each stage's evaluation, and of steps that are spread evenly over the RL run."""
    rankings = []
    for stage, comparison in comparisons.items():
        if comparison.prompts and samples_file(root, stage).exists():
            title = f"{comparison.models[-1].title}, on held-out prompts"
            rankings.append(replace(samples.read_evaluation_answers(root, stage), title=title))

    log = samples.current_log(root)
    if log:
        for kind in (TRAINING, VALIDATION):
            steps = log.steps(kind)
            positions = np.linspace(0, len(steps) - 1, min(len(steps), SHOWN_STEPS)).round()
            for position in positions:
                rankings.append(samples.read_step_answers(log, steps[int(position)], kind))
    return rankings


def _memory_charts(root: Path) -> list[charts.Chart]:
    """Draw the stages' peaks of host memory and of GPU memory, where any were measured."""
    peaks = {}
    for stage in STAGES:
        peak = _read_json(Journal(root, stage).folder / "memory.json")
        if peak:
            peaks[stage] = peak

    memory_charts = []
    for place in ("host", "device"):
        if any(peak[f"measured_{place}_bytes"] for peak in peaks.values()):
            memory_charts.append(charts.draw_memory(place, peaks))
    return memory_charts


def _conclude_from_experiments(experiments: ExperimentsView) -> Conclusion:
    """Open the page with the experiments, in a workspace that has no other evaluation."""
    sentences = []
    if len(experiments.tables) == 1:
        sentences = [sentence.replace("`", "") for sentence in experiments.tables[0].conclusion]
    if not sentences:
        return Conclusion("The results are those of the experiments.", [])
    return Conclusion(sentences[0], sentences[1:])


def _template_values(root: Path) -> dict[str, Any]:
    """Gather everything that the template shows."""
    params = load_settings(root).params
    metrics = read_metrics(root, STAGES)
    evaluations = Evaluations(root, metrics)
    experiments = view_experiments(root)
    if not metrics and not evaluations.outcomes and not experiments:
        raise InputError(
            "No stage has finished in this workspace, so there is nothing to report. `rlhf run` runs them."
        )

    conclude = conclude_from_rounds if evaluations.outcomes else conclude_from_stages
    conclusion = conclude(evaluations)
    if experiments and not evaluations.outcomes and not evaluations.of_stages:
        conclusion = _conclude_from_experiments(experiments)
    reward_metrics = metrics.get("reward", {})
    feedback = summarise_feedback(root, reward_metrics)

    curves = []
    for stage in CURVES:
        curves += _training_curves(root, stage)
    rankings = _ranked_answers(root, evaluations.of_stages)

    return {
        "name": root.name,
        "model": params.sft.from_ or params.model.name,
        "version": __version__,
        "written": datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC"),
        "conclusion": conclusion,
        "steps": next_steps(evaluations, params, metrics, feedback),
        "results": _result_views(evaluations, conclusion),
        "experiments": experiments,
        "reward": reward_metrics,
        "timeline": list_rounds(evaluations),
        "champion": evaluations.standing.champion,
        "rejected": [number for number, outcome in evaluations.outcomes.items() if not outcome.promoted],
        "people": feedback,
        "curves": curves,
        "rl": metrics.get("ppo", {}),
        "extremes": [(ranking.title, ranking.extremes(EXTREMES)) for ranking in rankings],
        "memory": _memory_charts(root),
    }


@functools.cache
def _load_template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        answer_text=samples.answer_text,
        benchmark_score=benchmark_score,
        columns=COLUMNS,
        format_columns=format_columns,
        format_gain=format_gain,
        format_pass_at_k=format_pass_at_k,
        format_scores=samples.format_scores,
        name_of=name_of,
        other_conversations=samples.other_conversations,
        stored_gain=stored_gain,
        tag_of=tag_of,
    )
    environment.filters["split_by_direction"] = split_by_direction
    return environment.get_template("page.html.jinja")


def render(root: Path) -> str:
    """Return the workspace's report as one HTML page."""
    return _load_template().render(_template_values(root))
