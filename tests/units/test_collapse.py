import pytest

from rlhf_core.config.ppo import PpoSettings
from rlhf_core.diagnostics.collapse import CollapseWatch
from rlhf_core.rl.metrics import sameness
from rlhf_core.trajectories import Trajectory

START = {"reward": 0.1, "reward_std": 0.3, "kl": 0.0, "length": 20, "entropy": 2.0, "sampler_gap": 0.01}
START |= dict.fromkeys(("sameness", "repetition", "truncated"), 0.0)


def alarms(*rows, **settings):
    history = [{"step": step, **START, **row} for step, row in enumerate(rows, start=1)]
    return {alarm.sign: alarm for alarm in CollapseWatch(PpoSettings(**settings), 0.12).alarms(history)}


@pytest.mark.parametrize(
    ("later", "sign", "setting"),
    [
        ({"entropy": 0.2}, "entropy", "ppo.entropy_coef"),
        ({"entropy": 0.2, "reward": 0.9, "sameness": 0.9}, "entropy", "ppo.kl_coef"),
        ({"entropy": 9}, "entropy rise", "ppo.learning_rate"),
        ({"kl": 50, "reward": 0.9}, "kl", "ppo.kl_coef"),
        ({"kl": -2}, "negative kl", "roles.sampler.engine"),
        ({"length": 3}, "length", "ppo.kl_coef"),
        ({"truncated": 0.9}, "truncation", "ppo.max_new_tokens"),
        ({"repetition": 0.7}, "repetition", "ppo.kl_coef"),
        ({"sampler_gap": 0.08}, "sampler drift", "precision"),
    ],
)
def test_each_sign_is_named_with_its_first_step_and_a_setting(later, sign, setting):
    found = alarms(*[{}] * 5, *[later] * 3)
    assert list(found) == [sign] and found[sign].began == 6
    assert "began at step 6" in found[sign].text and setting in found[sign].text


def test_a_slow_slide_began_long_before_its_alarm_and_a_blip_is_no_beginning():
    slide = [{"entropy": 2.0 - 0.1 * step} for step in range(17)]
    assert not alarms(*slide[:15])
    assert alarms({}, {"entropy": 0.5}, *slide)["entropy"].began == 7


@pytest.mark.parametrize("same", [0.02, 0.5, 0.7])
def test_learning_short_right_answers_is_no_collapse_however_few_there_are(same):
    assert not alarms({}, *[{"reward": 0.9, "entropy": 0.1, "length": 4, "kl": 9, "sameness": same}] * 5)


def test_an_algorithm_without_a_kl_penalty_is_told_to_turn_it_on():
    assert "add a KL penalty" in alarms({}, *[{"kl": 50}] * 3, algorithm="dapo")["kl"].text


def test_a_constant_reward_is_told_at_once_unless_a_teacher_teaches():
    assert "got 0.1" in alarms({"reward_std": 0})["constant reward"].text
    assert not alarms({"reward_std": 0}, algorithm="distill", teacher="big")


def test_sameness_compares_only_answers_to_different_prompts():
    a, b, c = (Trajectory.of([token], [0.0]) for token in range(3))
    assert [sameness(x) for x in ([[a, a], [b, b]], [[a, a], [a, a]], [[a, b], [a, c]], [[a, a]])] == [0, 1, 0.25, 0]


def test_an_entropy_alarm_says_what_harm_came_with_it():
    assert "reward has not risen" in alarms({}, *[{"entropy": 0.2}] * 3)["entropy"].text
    assert "the same answer" in alarms({}, *[{"entropy": 0.2, "reward": 0.9, "sameness": 0.9}] * 3)["entropy"].text
