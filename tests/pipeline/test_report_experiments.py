"""Experiments, tasks and benchmarks in `rlhf report`, from stored results that are made up."""

import json
import re

import numpy as np
import pytest
from report_kit import evaluate, record, write

import rlhf_flows
from rlhf_core.workspace.experiments.reading import Experiment
from rlhf_flows.report import experiments, next_steps
from rlhf_flows.report.page import render

ARC = {"score": 0.5, "metric": "acc", "higher_is_better": True, "items": 40, "id": "arc"}


def made_up(name, level, seed, reward="rewards.py:mine", **settings):
    """Return an experiment and its rows. On task `b` it scores minus its level."""
    rng = np.random.default_rng([seed, *name.encode()])
    rows = []
    for number in range(60):
        task, weight, sign = ("a", 3, 1) if number < 30 else ("b", 1, -1)
        answer = {"reward": sign * level + 5 * (number % 2) + 0.1 * rng.normal(), "judge": None}
        rows.append({"group": number, "task": task, "weight": weight, "baseline": answer, "policy": answer})
    rows += [{"benchmark": "arc", "item": n, "baseline": {}, "policy": {"score": n % 2}} for n in range(40)]

    evaluation = {"reward": level, "judge": None, "prompts": 60, "prompts_id": "same", "benchmarks": {"arc": ARC}}
    evaluation |= {"gain": {"mean": level}, "baseline": {}}
    settings = {"seed": seed, "reward.from": reward, **settings}
    return Experiment(name, settings, {"evaluate_ppo": evaluation}, "commit", {}), rows


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(next_steps, "freshness", lambda root: {})
    return rlhf_flows.init(tmp_path / "workspace", blank=True)


def store(monkeypatch, runs):
    rows = {experiment.name: own_rows for experiment, own_rows in runs}

    def read_curve(root, experiment, stage):
        level = experiment.metrics["evaluate_ppo"]["reward"]
        return [{"step": step, "reward": level * step**0.5} for step in range(20) if stage == "ppo"]

    monkeypatch.setattr(experiments, "list_experiments", lambda root: [experiment for experiment, _ in runs])
    monkeypatch.setattr(experiments, "read_evaluation_samples", lambda root, experiment, stage: rows[experiment.name])
    monkeypatch.setattr(experiments, "read_curve", read_curve)


def text_of(page):
    return " ".join(re.sub(r"<[^>]*>", " ", page).split())


def test_seeds_are_pooled_and_only_experiments_with_one_scorer_are_paired(root, monkeypatch):
    levels = {"slow": (0.0, 0.02, 0.04), "lucky": (0.6, 1.1, 1.9), "<b>": (1.0, 1.02, 1.04)}
    runs = [made_up(f"{name}{seed}", levels[name][seed], seed, kind=name) for name in levels for seed in range(3)]
    store(monkeypatch, [*runs, made_up("other", 9.0, 0, reward="rewards.py:lenient")])

    view = experiments.view_experiments(root)
    (table,) = view.tables
    assert [(row.entry.seeds, row.settings) for row in table.rows] == [
        (3, ["kind=lucky"]),
        (3, ["kind=<b>"]),
        (3, ["kind=slow"]),
    ]
    second = table.rows[1].entry.overall
    assert second.score == pytest.approx(2.5 + (0.75 - 0.25) * 1.02, abs=0.03)
    assert second.difference.verdict == "within the noise"
    assert table.conclusion[0] == "There is no clear winner." and "not measured" not in table.conclusion[-1]
    assert [row.name for row in view.unpaired] == ["other"]
    assert [chart.title for chart in view.curves] == ["RL: reward"]

    page = render(root)
    assert "<h1>There is no clear winner.</h1>" in page
    assert "kind=&lt;b&gt;" in page and "kind=<b>" not in page


def test_with_one_seed_each_a_winner_is_named_with_what_it_loses_on_and_what_is_unmeasured(root, monkeypatch):
    store(monkeypatch, [made_up("low", 1.0, 0, kind=1), made_up("high", 1.9, 0, kind=2)])
    (table,) = experiments.view_experiments(root).tables
    assert table.conclusion == [
        "high is the best, by more than the noise.",
        "low is clearly better than high on b.",
        "The noise between seeds is not measured for any of them: that takes runs that differ only in `seed`.",
    ]


def test_an_evaluation_is_shown_by_task_and_benchmark(root):
    record(root, "sft")
    rows, metrics = evaluate(root, "evaluate_dpo", {"baseline": 0.0, "policy": 1.0})
    loss = {"mean": -0.25, "low": -0.4, "high": -0.1}
    metrics["baseline"] |= {"tasks": {"maths": {"reward": 0.5, "prompts": 40}}, "benchmarks": {"arc": ARC}}
    metrics["tasks"] = {"maths": {"reward": 0.25, "prompts": 40, "gain": loss}}
    metrics["benchmarks"] = {"arc": {**ARC, "score": 0.55, "gain": {"mean": 0.05, "low": -0.1, "high": 0.2}}}
    write(root / "metrics/evaluate_dpo.json", json.dumps(metrics))
    item = {"benchmark": "arc", "item": "0", "baseline": {"score": 0}, "policy": {"score": 1}}
    write(root / "samples/evaluate_dpo.jsonl", "".join(json.dumps(row) + "\n" for row in [*rows[:3], item]))

    text = text_of(render(root))
    assert "maths reward, 40 prompts DPO 0.500 0.250 -0.25 (-0.40 to -0.10) worse" in text
    assert "arc acc, 40 items DPO 0.500 0.550 +0.05 (-0.10 to +0.20) within the noise" in text
    assert "It is worse than SFT on maths." in text
