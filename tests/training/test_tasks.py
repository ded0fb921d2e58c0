"""A mix of tasks, through the real stages."""

from collections import Counter

import pytest
from environment_kit import make_game
from feedback_kit import questions_of
from rig import copy_workspace
from workspace_kit import curve, metrics, write_rows

from rlhf_core.config.files import update_settings
from rlhf_core.datasets.prepared import PreparedRow, PreparedSplit, write_prepared
from rlhf_core.errors import RunError
from rlhf_core.rl.trial_answers import varied_prompts
from rlhf_core.trajectories import Group
from rlhf_core.workspace.labelling import pair_sampling

REWARDS = """
def many_a(completions, kind):
    assert set(kind) == {"long"}
    return [text.count("a") for text in completions]


def hundred(completions, bonus):
    return bonus


def broken(completions, bonus):
    raise ValueError("no")
"""
TASKS = {
    "long": {"prompts": "data/long.jsonl", "reward": "mine.py:many_a", "weight": 2},
    "short": {"prompts": "data/short.jsonl", "reward": "mine.py:hundred", "max_new_tokens": 2},
    "game": {"prompts": "data/game.jsonl", "environment": "games.py:Letters", "max_turns": 2},
}


@pytest.fixture(scope="module")
def mixed(in_process, tmp_path_factory):
    settings = {"ppo.environment": None, "reward.from": None, "ppo.steps": 2, "ppo.samples_per_prompt": 4}
    settings |= {"rollout.prompts": 16, "rollout.max_new_tokens": 64, "evaluate.judge": None}
    root = make_game(tmp_path_factory.mktemp("mixed") / "workspace", settings)
    (root / "mine.py").write_text(REWARDS)
    write_rows(root / "data/long.jsonl", [{"prompt": f"{i}:", "kind": "long"} for i in range(60)])
    write_rows(root / "data/short.jsonl", [{"prompt": f"{i}:", "bonus": 100} for i in range(100, 130)])
    write_rows(root / "data/game.jsonl", [{"prompt": f"{i}:"} for i in range(200, 230)])
    update_settings(root, {"tasks": TASKS, "ppo.environment": None})
    in_process.run(root, "prepare", "sft", "reward")
    return root


@pytest.fixture
def mix(mixed, tmp_path):
    return copy_workspace(mixed, tmp_path / "workspace")


def test_each_task_has_its_own_share_reward_environment_and_limits(workers, mix):
    workers.run(mix, "ppo")
    assert metrics(mix, "reward")["steps"] == 0
    assert [curve(mix, "ppo", f"task/{name}/answers") for name in TASKS] == [[16, 16], [8, 8], [8, 8]]
    assert curve(mix, "ppo", "task/short/reward") == [100, 100]
    assert curve(mix, "ppo", "task/long/reward") == pytest.approx(curve(mix, "ppo", "reward/many_a"))
    assert curve(mix, "ppo", "task/game/reward") == pytest.approx(curve(mix, "ppo", "reward/environment"))
    assert curve(mix, "ppo", "task/short/length") == [2, 2]
    assert min(curve(mix, "ppo", "task/long/length")) > 2
    assert curve(mix, "ppo", "task/game/turns") == [2, 2]
    assert curve(mix, "ppo", "task/long/turns") == [None, None]
    assert metrics(mix, "ppo")["unscored"] == 0


def test_a_reward_model_scores_only_the_tasks_that_name_no_reward(workers, mix):
    workers.run(mix, "prepare", "reward", "ppo", settings={"tasks.long.reward": None, "tasks.game.reward": "none"})
    assert metrics(mix, "reward")["steps"] > 0
    assert curve(mix, "ppo", "task/long/reward") == pytest.approx(curve(mix, "ppo", "reward/model"))
    assert curve(mix, "ppo", "task/short/reward") == [100, 100]
    assert metrics(mix, "ppo")["unscored"] == 0


def test_rollout_pairs_answers_and_episodes_and_names_a_task_that_gives_none(workers, mix):
    events = workers.run(mix, "rollout", "dpo")
    by_task = metrics(mix, "rollout")["tasks"]
    assert {name: by_task[name]["prompts"] for name in TASKS} == {"long": 8, "short": 4, "game": 4}
    assert by_task["short"]["pairs"] == 0
    assert any("short gave no pair" in event.get("text", "") for event in events)

    pairs = PreparedSplit(mix / "data/rollout/pairs", "train")
    episodes = pairs.take(pairs.rows_by_task()["game"])
    assert len(episodes) == by_task["game"]["pairs"] > 0
    for row in episodes:
        assert [message["role"] for message in row.answers[0]] == ["assistant", "user", "assistant"]
        assert not all(row.group.trained[0]) and row.group.trained[0][0] and row.group.trained[0][-1]


def test_pairs_for_labellers_follow_each_tasks_weight_reward_environment_and_limit(workers, mix, monkeypatch):
    monkeypatch.setattr(pair_sampling, "run_job", lambda root: workers.run(root, "ask"))
    params = update_settings(mix, {"tasks.short.max_new_tokens": 5}).params  # enough for its answers to differ
    pair_sampling.sample_batch(mix, params, "models/sft", 8)
    asked = list(questions_of(mix).values())
    assert Counter(each.task for each in asked) == {"long": 4, "short": 2, "game": 2}
    for each in asked:
        if each.task == "long":
            assert each.rewards == tuple(answer.count("a") for answer in each.answers)
        elif each.task == "short":
            assert (each.rewards, each.finished) == ((100, 100), (False, False))
        else:
            assert [turn["role"] for turn in each.prompt + each.answers[0]] == ["user", "assistant"] * 2


def test_a_reward_is_tried_on_held_out_prompts_only_for_a_task_that_has_no_others(tmp_path):
    def rows(task, count):
        return [PreparedRow(Group([1], []), [{"role": "user", "content": "?"}], [], None, {}, task)] * count

    write_prepared(tmp_path / "data/prepared/prompts", rows("trained", 1), rows("trained", 3) + rows("evaluated", 5))
    assert Counter(row.task for row in varied_prompts(tmp_path)) == {"trained": 1, "evaluated": 2}


def test_a_tasks_broken_reward_is_found_on_its_own_rows_before_any_model_loads(workers, mix):
    workers.started = {}
    with pytest.raises(RunError, match=r"mine\.py:broken raised ValueError.*This was a trial"):
        workers.run(mix, "ppo", settings={"tasks.short.reward": "mine.py:broken"})
    assert not workers.started
