"""The real RL stage on a mix of tasks with a curriculum, and what `rlhf samples` shows of it."""

import json
from collections import Counter

import pytest
from rig import copy_workspace
from typer.testing import CliRunner
from workspace_kit import metrics, write_rows

import rlhf_flows
from rlhf_core.config.files import build_settings, update_settings
from rlhf_core.datasets.prepared import PreparedSplit
from rlhf_core.errors import InputError
from rlhf_flows.cli import build_app

from .test_resume import assert_identical, result, resumed_after, stop_after

REWARDS = """
def starts_right(completions, wanted):
    return [float(text.strip().startswith(letter)) for text, letter in zip(completions, wanted)]

def large(completions):
    return [1000 + 100 * text.count("b") for text in completions]
"""
SETTINGS = {
    "data.held_out": 0.25,
    "tasks": {
        "letter": {"prompts": "letter.jsonl", "reward": "mine.py:starts_right", "weight": 3},
        "large": {"prompts": "large.jsonl", "reward": "mine.py:large", "max_new_tokens": 4},
    },
    "ppo": {
        "algorithm": "grpo",
        "steps": 6,
        "samples_per_prompt": 4,
        "minibatches": 1,
        "learning_rate": 0.0003,
        "schedule": "constant",
        "warmup": 0,
        "curriculum": "difficulty",
        "max_staleness": 1,
        "max_resamples": 1,
        "normalise_reward": True,
        "validate_every": 3,
    },
}


@pytest.fixture(scope="module")
def prepared(in_process, trained, tmp_path_factory):
    """One in three of the prompts of `letter` can be solved."""
    root = copy_workspace(trained, tmp_path_factory.mktemp("mix") / "workspace")
    (root / "data/raw/prompts/rows.jsonl").unlink()
    (root / "mine.py").write_text(REWARDS)
    rows = [{"prompt": f"[{number}]:", "wanted": ["a", "zebra", "zebra"][number % 3]} for number in range(40)]
    write_rows(root / "letter.jsonl", rows)
    write_rows(root / "large.jsonl", [{"prompt": f"{number}?"} for number in range(16)])
    in_process.run(root, "prepare", "reward", settings=SETTINGS)
    return root


@pytest.fixture(scope="module")
def finished(in_process, prepared, tmp_path_factory):
    root = copy_workspace(prepared, tmp_path_factory.mktemp("finished") / "workspace")
    in_process.run(root, "ppo")
    return root


@pytest.fixture
def samples(finished, monkeypatch):
    monkeypatch.chdir(finished)

    def invoke(*options):
        arguments = ("samples", "ppo", *options)
        return CliRunner().invoke(build_app(arguments), arguments, catch_exceptions=False).output

    return invoke


def test_every_step_keeps_the_weights_and_gives_its_figures_by_task(finished):
    rows = result(finished, "ppo")[1]
    assert {(row["task/letter/answers"], row["task/large/answers"]) for row in rows} == {(24, 8)}
    assert max(row["batches"] for row in rows) == 2 and max(row["revisited"] for row in rows) > 0
    for row in rows:
        assert row["reward"] == pytest.approx(0.75 * row["task/letter/reward"] + 0.25 * row["task/large/reward"])
    assert rows[0]["shaped_reward"] == pytest.approx(0, abs=1e-3)

    results = metrics(finished, "ppo")
    letter, large = (results["tasks"][task]["validation_reward"] for task in ("letter", "large"))
    assert letter <= 1 and large >= 1000 and results["validation_reward"] == pytest.approx(0.75 * letter + 0.25 * large)


def test_a_run_that_is_stopped_and_then_extended_equals_a_whole_one(in_process, prepared, finished, tmp_path):
    root = copy_workspace(prepared, tmp_path / "workspace")
    update_settings(root, {"ppo.steps": 3})
    stop_after(in_process, root, "ppo", 2)
    assert resumed_after(in_process.run(root, "ppo")) == 2
    assert resumed_after(in_process.run(root, "ppo", settings={"ppo.steps": 6})) == 3
    assert_identical(result(root, "ppo"), result(finished, "ppo"))
    assert rlhf_flows.never_solved(root) == rlhf_flows.never_solved(finished)


def test_samples_shows_one_task_and_follows_a_prompt_by_its_id_or_text(samples):
    answers = json.loads(samples("--task", "letter", "--json"))["answers"]
    assert Counter(answer["task"] for answer in answers) == {"letter": 24}
    assert answers == rlhf_flows.read_samples(task="letter")
    best = answers[0]
    assert best["fields"] == {"wanted": "a"} and best["id"] in samples("--task", "letter")

    history = json.loads(samples("--prompt", best["id"], "--json"))
    assert history == json.loads(samples("--prompt", best["prompt"][:-1], "--json"))
    assert history["prompt"] == best["prompt"] and len(history["visits"]) > 1
    assert history["visits"][-1]["step"] == 6 and best in history["visits"][-1]["answers"]
    assert best["prompt"] in samples("--prompt", best["id"])

    with pytest.raises(InputError, match="These tasks have some: large, letter"):
        samples("--task", "lettre")
    with pytest.raises(InputError, match="prompts have the text"):
        samples("--prompt", "[")


def test_the_prompts_that_were_never_solved_include_those_that_were_replaced(samples, finished):
    found = json.loads(samples("--never-solved", "--json"))
    hard = [prompt for prompt in found["prompts"] if prompt["fields"] == {"wanted": "zebra"}]
    assert {prompt["task"] for prompt in found["prompts"]} == {"letter"} and len(hard) > 0.8 * len(found["prompts"])
    assert hard[0]["prompt"] in samples("--never-solved")
    rows = PreparedSplit(finished / "data/prepared/prompts", "train").rows_by_task()["letter"]
    assert len(rlhf_flows.never_solved(finished, task="letter", pass_score=2).prompts) == len(rows)
    assert rlhf_flows.never_solved(finished, validation=True, pass_score=2).prompts[0].steps == [0, 3, 6]


def test_a_curriculum_with_one_answer_to_each_prompt_is_refused():
    with pytest.raises(InputError, match="curriculum compares answers"):
        build_settings({"ppo.algorithm": "ppo", "ppo.curriculum": "difficulty"})
