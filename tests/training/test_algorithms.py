"""GRPO's successors in the real stage."""

import pytest
import torch
from workspace_kit import curve, metrics

from rlhf_core.algorithms.advantages import overlong_share
from rlhf_core.config.ppo import PpoSettings

from .test_resume import assert_identical, result, resumed_after, stop_after

REWARDS = """
def for_every_third_prompt(prompts, completions):
    return [text.count("a") * (int(prompt[:-1]) % 3 == 0) for prompt, text in zip(prompts, completions)]

def constant(completions):
    return [1.0] * len(completions)
"""


@pytest.mark.parametrize("algorithm", ["dapo", "dr_grpo", "gspo", "cispo"])
def test_it_raises_the_reward_with_no_kl_penalty_and_resumes_exactly(workers, root, algorithm):
    workers.run(root, "ppo", settings={"ppo": {"algorithm": algorithm, "steps": 5}})
    expected, rewards = result(root, "ppo"), curve(root, "ppo", "reward")
    assert rewards[-1] > rewards[0] + 0.3 and set(curve(root, "ppo", "kl_coef")) == {0}
    assert not metrics(root, "ppo")["alarms"]
    stop_after(workers, root, "ppo", 1, {"checkpoint_every_steps": 3})
    assert resumed_after(workers.run(root, "ppo")) == 3
    assert_identical(result(root, "ppo"), expected)


def test_groups_with_equal_rewards_are_replaced_a_bounded_number_of_times(workers, root):
    (root / "mine.py").write_text(REWARDS)
    settings = {"algorithm": "dapo", "steps": 2, "max_resamples": 20, "samples_per_prompt": 4}
    workers.run(root, "reward", "ppo", settings={"reward.from": "mine.py:for_every_third_prompt", "ppo": settings})
    assert all(1 < batches < 10 for batches in curve(root, "ppo", "batches"))
    assert min(curve(root, "ppo", "equal_groups")) > 0.2
    workers.run(root, "reward", "ppo", settings={"reward.from": "mine.py:constant", "ppo.max_resamples": 2})
    assert curve(root, "ppo", "batches") == [3, 3] and curve(root, "ppo", "equal_groups") == [1, 1]


def test_the_parts_are_settings_that_replace_the_algorithms_own():
    assert PpoSettings(algorithm="dapo").clip_bounds == (0.2, 0.28) and PpoSettings(
        clip=0.1, clip_high=0.3
    ).clip_bounds == (0.1, 0.3)
    assert PpoSettings(algorithm="dapo", max_resamples=0).resolved("max_resamples") == 0
    assert [PpoSettings(algorithm="gspo", kl_penalty=on).first_kl_coef for on in (None, True)] == [0, 0.02]
    assert overlong_share(torch.tensor([1, 80, 90, 100]), 100, 0.2).tolist() == [0, 0, 0.5, 1]
