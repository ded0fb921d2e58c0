"""The user's own losses and advantages, through the stages."""

import pytest
import torch
from workspace_kit import curve, weights

from rlhf_core.errors import InputError, RunError
from rlhf_core.workspace.dvc.repository import freshness

OWN = """
import torch
from torch.nn.functional import logsigmoid


def dpo(chosen, rejected, reference_chosen, reference_rejected, beta):
    return -logsigmoid(beta * ((chosen - reference_chosen) - (rejected - reference_rejected)))


def hinge(chosen, rejected):
    return torch.relu(1 - (chosen - rejected))


def late_nan(chosen, rejected):
    return (rejected - chosen) * (torch.nan if len(chosen) != 3 else 1)


def standardised(rewards, group_size):
    groups = rewards.view(-1, group_size)
    return ((groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)).flatten()


def clipped(log_probs, old_log_probs, advantages, clip):
    ratio = (log_probs - old_log_probs).exp()
    return -torch.minimum(ratio * advantages, ratio.clamp(1 - clip, 1 + clip) * advantages)


def backwards(advantages, ratio, mask):
    return (advantages * ratio).sum(1) / mask.sum(1)


def centred(rewards, group_size):
    return rewards - rewards.view(-1, group_size).mean(1).repeat_interleave(group_size)


def typo(reward):
    return reward
"""
OFFLINE = {"pairs": "data/prepared/preference", "max_steps": 4}


@pytest.fixture(autouse=True)
def own(root):
    (root / "own.py").write_text(OWN)


def test_dpo_as_the_users_own_function_trains_the_same_weights_and_is_a_dependency(workers, root):
    workers.run(root, "dpo", settings={"dpo": OFFLINE})
    built_in = weights(root / "models/dpo")
    workers.run(root, settings={"dpo.loss": "own.py:dpo"})
    workers.reproduce(root, "dpo")
    torch.testing.assert_close(weights(root / "models/dpo"), built_in, atol=0, rtol=0)
    assert freshness(root)["dpo"] == "done"
    (root / "own.py").write_text(OWN + "# edited\n")
    assert freshness(root)["dpo"] == "stale"


def test_a_loss_that_names_no_reference_loads_none(workers, root):
    workers.run(root, "dpo", settings={"dpo": {**OFFLINE, "loss": "own.py:hinge", "max_steps": 12}})
    assert set(workers.started) == {"policy"} and curve(root, "dpo", "margin")[-1] > curve(root, "dpo", "margin")[0]


def test_grpo_as_the_users_own_functions_trains_the_same_weights(workers, root):
    workers.run(root, "ppo", settings={"ppo": {"algorithm": "grpo", "steps": 2}})
    built_in = weights(root / "models/ppo")
    workers.run(
        root, settings={"ppo": {"algorithm": "rloo", "loss": "own.py:clipped", "advantage": "own.py:standardised"}}
    )
    workers.reproduce(root, "ppo")
    torch.testing.assert_close(weights(root / "models/ppo"), built_in, atol=1e-6, rtol=0)
    (root / "own.py").write_text(OWN + "# edited\n")
    assert freshness(root)["ppo"] == "stale"


def test_a_loss_for_each_answer_is_what_the_policy_follows(workers, root):
    workers.run(root, "ppo", settings={"ppo": {"algorithm": "grpo", "loss": "own.py:backwards", "kl_coef": 0}})
    assert curve(root, "ppo", "reward")[-1] < curve(root, "ppo", "reward")[0] - 0.3


def test_an_advantage_that_compares_an_answer_with_itself_gets_a_warning(workers, root):
    events = workers.run(root, "ppo", settings={"ppo": {"advantage": "own.py:centred", "steps": 1}})
    assert any("Every advantage is 0" in event.get("text", "") for event in events)


def test_a_mistake_is_found_before_any_worker_starts(workers, root):
    workers.started = {}
    with pytest.raises(InputError, match=r"ppo\.advantage function own\.py:typo asks for `reward`.*rewards"):
        workers.run(root, "ppo", settings={"ppo.advantage": "own.py:typo"})
    assert not workers.started


def test_nan_in_training_names_the_function(workers, root):
    # With two pairs, both ranks meet the fault, and neither is left waiting for the other.
    with pytest.raises(RunError, match=r"dpo\.loss function own\.py:late_nan gave a value that is NaN"):
        workers.run(root, "dpo", settings={"dpo": {**OFFLINE, "loss": "own.py:late_nan", "batch_size": 2}})
    assert not (root / "models/dpo").exists()
