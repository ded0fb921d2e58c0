"""Agents that branch, in the real stages."""

import shutil

import pytest
from agent_kit import QUICK_PYTHON, assert_exact_branches, make_agent_game
from rig import copy_workspace
from workspace_kit import curve, metrics

import rlhf_flows
from rlhf_core.config.files import update_settings
from rlhf_core.workspace.dvc.repository import freshness
from rlhf_flows.samples import read_rl_answers

from .test_resume import assert_identical, result, resumed_after, stop_after

REWARDS = """
def one(completions, messages):
    said = [[each["content"] for each in all_of] for all_of in messages]
    return [float(texts == ["7:", text]) for texts, text in zip(said, completions)]


def two(completions):
    return [2.0] * len(completions)
"""


@pytest.fixture(scope="module")
def taught(in_process, tmp_path_factory):
    root = make_agent_game(tmp_path_factory.mktemp("game") / "workspace")
    in_process.run(root, "prepare", "sft", "reward")
    return root


@pytest.fixture
def game(taught, tmp_path):
    return copy_workspace(taught, tmp_path / "game")


@pytest.mark.actors
def test_the_trainer_reads_exactly_what_was_sampled_on_every_branch(workers, taught):
    assert_exact_branches(workers, taught)


def test_an_agent_is_learnt_from_validated_evaluated_and_gated(workers, flows, game):
    ppo = {"ppo.steps": 6, "ppo.validate_every": 6, "ppo.validation_prompts": 4, "ppo.rollout_batch_size": 24}
    gate = dict.fromkeys(("max_repetition_rise", "max_kl", "max_length_ratio"))
    settings = {**ppo, "rounds": {"candidate": "ppo", "gate": gate}}
    (outcome,) = rlhf_flows.run_rounds(game, 1, settings=settings)["rounds"]
    found = metrics(game, "evaluate_ppo")
    assert outcome["promoted"] and found["reward"] > found["baseline"]["reward"] + 0.05
    assert found["turns"] == 5 and found["parts"] == {"environment": found["reward"]}
    assert curve(game, "ppo", "validation_turns")[-1] == 5 and max(curve(game, "ppo", "sampler_gap")) < 1e-4
    (game / "agent.py").write_text((game / "agent.py").read_text() + "# edited\n")
    assert freshness(game)["ppo"] != "done" and freshness(game)["sft"] == "done"


# The critic passes credit back in time, so its agent makes its calls in turn. The others' calls race.
@pytest.mark.parametrize(("algorithm", "words"), [("ppo", ["in-turn"]), ("gspo", []), ("distill", [])])
def test_an_agents_stale_episodes_resume_bit_for_bit(workers, game, tmp_path, algorithm, words):
    shutil.copytree(game / "models/sft", game / "teacher")
    settings = {"algorithm": algorithm, "max_staleness": 1, "rollout_batch_size": 8, "steps": 3, "minibatches": 1}
    settings |= {"agent": [*QUICK_PYTHON, "agent.py", *words]}
    settings |= {"teacher": "teacher"} if algorithm == "distill" else {}
    update_settings(game, {f"ppo.{key}": value for key, value in settings.items()})
    workers.run(whole := copy_workspace(game, tmp_path / "whole"), "ppo")
    stop_after(workers, game, "ppo", 1)
    assert resumed_after(workers.run(game, "ppo")) == 1
    assert_identical(result(game, "ppo"), result(whole, "ppo"))


def test_a_mix_has_an_agent_an_environment_and_plain_answers(workers, game):
    (game / "mine.py").write_text(REWARDS)
    tasks = {
        "agent": {"agent": [*QUICK_PYTHON, "agent.py"], "reward": "mine.py:one"},
        "game": {"environment": "games.py:Letters"},
        "plain": {"reward": "mine.py:two"},
    }
    tasks = {name: {"prompts": "data/raw/prompts", **task} for name, task in tasks.items()}
    settings = {"tasks": tasks, "ppo.agent": None, "ppo.steps": 1, "ppo.rollout_batch_size": 12, "ppo.minibatches": 1}
    workers.run(game, "prepare", "reward", "ppo", settings=settings)
    answers = {answer["task"]: answer for answer in read_rl_answers(game, 1, False).answers}
    assert (answers["agent"]["turns"], answers["game"]["turns"], answers["plain"]["reward"]) == (5, 3, 2)
    assert answers["agent"]["reward"] == pytest.approx(1 + answers["agent"]["parts"]["environment"])
