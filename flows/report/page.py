"""Gathering what the report shows. The template escapes all of it, and the page may run no script."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import jinja2

from rlhf_core import __version__
from rlhf_core.config.files import load_settings
from rlhf_core.errors import InputError
from rlhf_core.rounds.history import Outcome, last_run, name_of, read_outcomes, standing, tag_of
from rlhf_core.stages.table import STAGES
from rlhf_core.storage.journal import Journal
from rlhf_core.workspace.graph import freshness

from ..results import COLUMNS, figures_of, read_metrics, read_samples
from . import charts

SHOWN_ANSWERS = 20
CURVES = {
    "sft": {"loss": "SFT: loss"},
    "reward": {"loss": "Reward model: loss", "accuracy": "Reward model: training accuracy"},
    "ppo": {"reward": "PPO: reward", "kl": "PPO: KL", "length": "PPO: length", "value_loss": "PPO: critic's loss"},
    "dpo": {"loss": "DPO: loss", "margin": "DPO: margin"},
}


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.exists() else None


def _answers(root: Path, names: dict[str, str]) -> tuple[list[str], list[tuple[str, list[Any]]]]:
    """Return the answer table: column titles, and each prompt with its answers (None where a model gave none)."""
    titles: dict[str, None] = {}
    by_prompt: dict[str, dict[str, Any]] = {}
    for stage, name in names.items():
        for row in read_samples(root, stage, SHOWN_ANSWERS):
            for key, title in (("baseline", "SFT"), ("champion", "DPO's parent"), ("policy", name)):
                if key in row:
                    titles[title] = None
                    by_prompt.setdefault(row["prompt"], {}).setdefault(title, row[key])
    return list(titles), [(prompt, [own.get(title) for title in titles]) for prompt, own in by_prompt.items()]


def _summary(models: dict[str, Any], outcomes: list[Outcome], champion: int) -> dict[str, Any]:
    """Return the results table's rows. The champion replaces the latest round's model, which may have been rejected."""
    rows = dict(models)
    if "DPO" in rows and any(rows["DPO"] == outcome.metrics for outcome in outcomes):
        del rows["DPO"]
    return rows | {f"Champion, {tag_of(o.number)}": o.metrics for o in outcomes if o.number == champion}


def _gather(root: Path) -> dict[str, Any]:
    metrics, outcomes, params = read_metrics(root, STAGES), read_outcomes(root), load_settings(root).params
    if not metrics and not outcomes:
        raise InputError(
            "No stage has finished in this workspace, so there is nothing to report. `rlhf run` runs them."
        )
    names = {stage: stage.removeprefix("evaluate_").upper() for stage in metrics if "baseline" in metrics[stage]}
    # A clone that has not pulled its metrics still has the rounds' own.
    evaluations = [metrics[stage] for stage in names] + [outcome.metrics for outcome in reversed(outcomes)]
    models = {"SFT": evaluations[0]["baseline"]} if evaluations else {}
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
        "curves": [
            charts.curve(title, histories[stage], name)
            for stage, titles in CURVES.items()
            for name, title in titles.items()
            if any(name in row for row in histories[stage])
        ],
        "answers": _answers(root, names),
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
    written = datetime.now(UTC).strftime("%Y-%m-%d %H:%M UTC")
    return environment.get_template("page.html.jinja").render(_gather(root), version=__version__, written=written)
