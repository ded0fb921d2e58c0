"""Gathering what the report shows. The template escapes all of it, and the page may run no script."""

import json
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2
import numpy as np

from rlhf_core import __version__
from rlhf_core.config.files import load_settings
from rlhf_core.errors import InputError
from rlhf_core.rounds.history import Outcome, last_run, name_of, read_outcomes, standing, tag_of
from rlhf_core.stages.table import STAGES
from rlhf_core.storage.journal import Journal
from rlhf_core.storage.samples import TRAINING, VALIDATION
from rlhf_core.workspace.graph import freshness

from .. import samples
from ..results import COLUMNS, baseline_of, figures_of, model_title, pass_figures, read_metrics, read_samples, shown_ks
from . import charts

SHOWN_ANSWERS = 20
#: The best and the worst answers that are shown of a step, and the most steps.
EXTREMES, SHOWN_STEPS = 3, 20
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


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else None


def _answers(
    root: Path, names: dict[str, str], baselines: dict[str, str]
) -> tuple[list[str], list[tuple[str, list[Any]]]]:
    """Return the answer table: column titles, and each prompt with its answers (None where a model gave none)."""
    titles: dict[str, None] = {}
    by_prompt: dict[str, dict[str, Any]] = {}
    for stage, name in names.items():
        for row in read_samples(root, stage, SHOWN_ANSWERS):
            for key, title in (("baseline", baselines[stage]), ("champion", "DPO's parent"), ("policy", name)):
                if key in row:
                    titles[title] = None
                    by_prompt.setdefault(row["prompt"], {}).setdefault(title, row[key])
    return list(titles), [(prompt, [own.get(title) for title in titles]) for prompt, own in by_prompt.items()]


def _curves(stage: str, history: list[dict[str, float]]) -> list[charts.Chart]:
    names = dict.fromkeys(name for row in history for name in row)
    parts = {name: f"RL: {name}" for name in names if name.startswith("reward/")}
    return [charts.curve(title, history, name) for name, title in (CURVES[stage] | parts).items() if name in names]


def _extremes(root: Path, evaluations: Iterable[str]) -> list[samples.Shown]:
    """Collect the evaluations, and RL steps from the first to the last."""
    stored = [stage for stage in evaluations if (root / "samples" / f"{stage}.jsonl").exists()]
    shown = [samples.of_evaluation(root, stage) for stage in stored]
    if log := samples.current_log(root):
        for kind in (TRAINING, VALIDATION):
            steps = log.steps(kind)
            chosen = np.linspace(0, len(steps) - 1, min(len(steps), SHOWN_STEPS)).round()
            shown += [samples.of_step(log, steps[int(index)], kind) for index in chosen]
    return shown


def _summary(models: dict[str, Any], outcomes: list[Outcome], champion: int) -> dict[str, Any]:
    """Return the results table's rows. The champion replaces the latest round's model, which may have been rejected."""
    rows = {name: row for name, row in models.items() if not any(row == outcome.metrics for outcome in outcomes)}
    return rows | {f"Champion, {tag_of(o.number)}": o.metrics for o in outcomes if o.number == champion}


def _baseline_title(root: Path, evaluation: dict[str, Any]) -> str:
    baseline = baseline_of(evaluation)
    return "SFT" if baseline == "sft" else f"{model_title(root, baseline)}, RL's start"


def _gather(root: Path) -> dict[str, Any]:
    metrics, outcomes, params = read_metrics(root, STAGES), read_outcomes(root), load_settings(root).params
    if not metrics and not outcomes:
        raise InputError(
            "No stage has finished in this workspace, so there is nothing to report. `rlhf run` runs them."
        )
    evaluated = [stage for stage in metrics if "baseline" in metrics[stage]]
    names = {stage: model_title(root, stage.removeprefix("evaluate_")) for stage in evaluated}
    baselines = {stage: _baseline_title(root, metrics[stage]) for stage in evaluated}
    # A clone that has not pulled its metrics still has the rounds' own.
    evaluations = [metrics[stage] for stage in names] + [outcome.metrics for outcome in reversed(outcomes)]
    models: dict[str, Any] = {}
    for evaluation in evaluations:
        models.setdefault(_baseline_title(root, evaluation), evaluation["baseline"])
    models |= {name: metrics[stage] for stage, name in names.items()}
    histories = {stage: _read(root / "plots" / f"{stage}.json") or [] for stage in CURVES}
    peaks = {stage: peak for stage in STAGES if (peak := _read(Journal(root, stage).folder / "memory.json"))}
    # The latest round's candidate is among the rounds already.
    dots = {
        name: row
        for name, row in models.items()
        if row["reward"] is not None and not any(row == outcome.metrics for outcome in outcomes)
    }
    overview = [charts.reward_against_kl(histories["ppo"], dots, outcomes)] if dots or outcomes else []
    champion = standing(root).champion
    return {
        "name": root.name,
        "model": params.sft.from_ or params.model.name,
        "stale": [stage for stage, state in freshness(root).items() if state == "stale" and stage in metrics],
        "reward": metrics.get("reward", {}),
        "models": _summary(models, outcomes, champion),
        "prompts": evaluations[0]["prompts"] if evaluations else 0,
        "outcomes": outcomes,
        "champion": champion,
        "stopped": last_run(root).stopped,
        "overview": overview + ([charts.gains(outcomes)] if outcomes else []),
        "curves": [chart for stage, history in histories.items() for chart in _curves(stage, history)],
        "rl": metrics.get("ppo", {}),
        "ks": shown_ks(models.values()),
        "extremes": [(shown.title, shown.extremes(EXTREMES)) for shown in _extremes(root, names)],
        "answers": _answers(root, names, baselines),
        "memory": [
            charts.memory(place, peaks)
            for place in ("host", "device")
            if any(peak[f"measured_{place}_bytes"] for peak in peaks.values())
        ],
    }


def render(root: Path) -> str:
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    environment = jinja2.Environment(
        loader=loader, autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.globals.update(columns=COLUMNS, figures_of=figures_of, name_of=name_of, tag_of=tag_of)
    environment.globals.update(pass_figures=pass_figures, scores_of=samples.figures_of)
    written = datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
    return environment.get_template("page.html.jinja").render(_gather(root), version=__version__, written=written)
