"""Each loss against values worked out with plain arithmetic."""

from math import exp, log, sqrt

import numpy as np
import pytest
import torch
from model_kit import CPU, random_groups
from torch import tensor

from rlhf_core.algorithms import advantages, dpo, losses, objectives, rl_objectives
from rlhf_core.algorithms.schedule import rate_factor
from rlhf_core.algorithms.selection import preference_loss, rl_function
from rlhf_core.config.optimisation import Optimisation
from rlhf_core.config.params import DpoSettings
from rlhf_core.config.ppo import PpoSettings
from rlhf_core.modeling.experts import balance_loss
from rlhf_core.modeling.networks import NetworkOutput
from rlhf_core.modeling.packing import pack
from rlhf_core.rewards.totals import with_neutral_scores
from rlhf_core.trajectories import Group

# One pair: a chosen answer of two tokens and a rejected one of three.
PAIR = pack(random_groups((2, 2, 3)), CPU)
LOG_PROBS = NetworkOutput(tensor([-1.0, -2.0, -1.0, -3.0, -2.0], requires_grad=True))


def softplus(x):
    return log(1 + exp(x))


def odds(p):
    return p / (1 - p)


def close(actual, expected):
    torch.testing.assert_close(actual, tensor(expected, dtype=actual.dtype), atol=1e-4, rtol=1e-4)


def test_language_modelling_divides_by_the_whole_steps_tokens():
    loss, shares = objectives.LanguageModelling(tokens=10, weight=0.5)(LOG_PROBS, PAIR, {})
    close(loss, 0.45)
    close(shares["loss"], 0.9)


def test_bradley_terry():
    loss, shares = objectives.RankingObjective(pairs=4)(
        NetworkOutput(tensor([]), tensor([2.0, 0.5, -1.0, 1.0])), PAIR, {}
    )
    close(loss, (softplus(-1.5) + softplus(2)) / 4)
    close(shares["accuracy"], 0.25)


# The policy gives the answers -3 and -6, and the reference -4 and -4.5: log-ratios of 1 and -1.5.
@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, softplus(-0.25)),
        ({"label_smoothing": 0.2}, 0.8 * softplus(-0.25) + 0.2 * softplus(0.25)),
        ({"nll_coef": 0.5}, softplus(-0.25) + 0.5 * 3 / 2),
        ({"loss": "ipo"}, (1 / 2 + 1.5 / 3 - 5) ** 2),
        ({"loss": "simpo", "beta": 2.0, "margin": 0.3}, softplus(-(2 * (-1.5 + 2) - 0.3))),
        ({"loss": "orpo"}, 1.5 + 0.1 * softplus(-log(odds(exp(-1.5)) / odds(exp(-2))))),
    ],
)
def test_preference_losses(settings, expected):
    objective = objectives.PreferenceObjective(
        *preference_loss(None, DpoSettings(**settings)), DpoSettings(**settings), pairs=1, chosen_tokens=2
    )
    close(objective(LOG_PROBS, PAIR, {"reference": tensor([-4.0, -4.5])})[0], expected)


def test_the_policy_loss_clips_only_where_that_is_pessimistic():
    ratio, advantage = tensor([1.5, 1.5, 0.5, 0.5, 1.1]), tensor([2.0, -2.0, 2.0, -2.0, 1.0])
    close(losses.clipped_policy_loss(ratio, advantage, 0.2, 0.2), [-2.4, 3.0, -1.0, 1.6, -1.1])


def test_importance_weights_and_the_kl_loss():
    given = {
        "old_log_probs": tensor([-1.1]),
        "advantages": tensor([2.0]),
        "sampled_log_probs": tensor([-1.1 + log(2)]),
        "reference_log_probs": tensor([-1.5]),
    }
    objective = rl_objectives.PolicyGradient(
        rl_function(None, PpoSettings(), "loss"), PpoSettings(), tokens=2, answers=1, kl_coef=0.1
    )
    loss, _ = objective(NetworkOutput(tensor([-1.0], requires_grad=True)), pack(random_groups((2, 1)), CPU), given)
    close(loss, (-0.5 * exp(0.1) * 2 + 0.1 * (exp(-0.5) - 1 + 0.5)) / 2)


def test_the_value_loss_takes_the_worse_of_clipped_and_unclipped():
    close(losses.clipped_value_loss(tensor([1.0, 1.0]), tensor([0.0, 0.0]), tensor([2.0, -1.0]), 0.2), [1.62, 2.0])


def test_balance_loss_is_taken_over_each_answer_and_its_prompt():
    batch = pack([Group([0], [[0], [0]]), Group([0], [[0]])], torch.device("cpu"))
    logits = tensor([[0.75, 0.25], [0.6, 0.4], [0.25, 0.75], [0.9, 0.1], [0.8, 0.2]]).log()
    close(balance_loss([logits], batch, top_k=1), [2 * 0.675, 1.0, 2 * 0.85])


@pytest.mark.parametrize(("gamma", "lam"), [(1.0, 1.0), (1.0, 0.95), (0.9, 0.0)])
def test_gae_over_long_answers_is_the_sum_taken_token_by_token(gamma, lam):
    rewards, values = torch.randn(2, 3, 1000, generator=torch.Generator().manual_seed(0)).double()
    running, later_value, expected = 0, 0, []
    for t in reversed(range(1000)):
        running = rewards[:, t] + gamma * later_value - values[:, t] + gamma * lam * running
        later_value = values[:, t]
        expected.insert(0, running)
    torch.testing.assert_close(advantages.gae(rewards, values, gamma, lam)[0], torch.stack(expected, 1))


MASK = tensor([[True, True, True], [True, False, False]])
KL = tensor([[1.0, 2.0, 3.0], [4.0, 0.0, 0.0]])
SCORES = tensor([1.0, -1.0])


def advantages_of(ppo, scores, kl, mask, values=None):
    rewards = advantages.token_rewards(scores, kl, mask, 0.1)
    return rl_objectives.estimate_advantages(
        rl_function(None, ppo, "advantage"), ppo, scores, rewards, mask, values=values
    )


def test_the_score_lands_on_the_last_token():
    close(advantages.token_rewards(SCORES, KL, MASK, 0.1), [[-0.1, -0.2, 0.7], [-1.4, 0.0, 0.0]])


def test_ppo_computes_returns_before_it_whitens_advantages_over_real_tokens():
    values = tensor([[0.5, 0.4, 0.3], [0.2, 0.0, 0.0]])
    third = 0.7 - 0.3
    second = (-0.2 + 0.9 * 0.3 - 0.4) + 0.9 * 0.8 * third
    first = (-0.1 + 0.9 * 0.4 - 0.5) + 0.9 * 0.8 * second
    raw = [first, second, third, -1.4 - 0.2]
    mean = sum(raw) / 4
    whitened = [(x - mean) / sqrt(sum((y - mean) ** 2 for y in raw) / 4) for x in raw]
    advantage = advantages_of(PpoSettings(gamma=0.9, lam=0.8), SCORES, KL, MASK, values)
    _, returns = advantages.gae(advantages.token_rewards(SCORES, KL, MASK, 0.1), values, 0.9, 0.8)
    close(returns, [[first + 0.5, second + 0.4, third + 0.3], [-1.4, 0.0, 0.0]])
    close(advantage, [whitened[:3], [whitened[3], 0.0, 0.0]])


@pytest.mark.parametrize(
    ("algorithm", "expected"),
    [
        ("grpo", [[1 / sqrt(2)] * 3, [-1 / sqrt(2), 0.0, 0.0]]),
        ("rloo", [[0.4 + 1.4] * 3, [-1.4 - 0.4, 0.0, 0.0]]),
        # Rewards to go are 0.4, 0.5, 0.7 and -1.4: mean 0.05, variance 0.7125.
        ("reinforce++", [[x / sqrt(0.7125) for x in (0.35, 0.45, 0.65)], [-1.45 / sqrt(0.7125), 0.0, 0.0]]),
    ],
)
def test_advantages_without_a_critic(algorithm, expected):
    ppo = PpoSettings(algorithm=algorithm, samples_per_prompt=2)
    close(advantages_of(ppo, SCORES, KL, MASK), expected)


@pytest.mark.parametrize("algorithm", ["ppo", "grpo", "rloo", "reinforce++"])
def test_equal_rewards_and_single_tokens_stay_finite(algorithm):
    ppo, zeros = PpoSettings(algorithm=algorithm, samples_per_prompt=2), torch.zeros(2, 1)
    close(advantages_of(ppo, torch.ones(2), zeros, zeros == 0, zeros), [[0.0], [0.0]])
    close(advantages.whiten(tensor([[3.0]]), tensor([[True]])), [[0.0]])


@pytest.mark.parametrize("log_ratio", [100.0, -100.0])
def test_a_huge_log_ratio_gives_a_finite_loss_and_gradient(log_ratio):
    x, zero = tensor([log_ratio], requires_grad=True), tensor([0.0])
    loss = losses.clipped_policy_loss(losses.probability_ratio(x, zero), tensor([-1.0]), 0.2, 0.2)
    loss = loss + losses.kl_loss(x, zero) + dpo.loss(x, zero, zero, zero, 10.0, 0.1)
    loss.backward()
    assert loss.isfinite() and x.grad.isfinite()


def test_the_kl_coefficient_moves_towards_the_target_by_a_bounded_step():
    assert advantages.adapted_kl_coef(0.1, kl=60, target=6, answers=100, horizon=1000) == pytest.approx(0.102)
    assert advantages.adapted_kl_coef(0.1, kl=5.4, target=6, answers=100, horizon=1000) == pytest.approx(0.099)


def test_running_moments_equal_those_of_all_rewards():
    moments = advantages.Moments().including(tensor([1.0, 2.0])).including(tensor([6.0, 7.0, 9.0]))
    assert (moments.count, moments.mean, moments.variance) == pytest.approx((5, 5.0, 9.2))


def test_the_rate_warms_up_and_decays_to_a_tenth():
    settings = Optimisation(schedule="linear", warmup=0.25)
    expected = [1 / 3, 2 / 3, 1.0, 0.82, 0.64, 0.46, 0.28, 0.1]
    assert [rate_factor(settings, step, 8) for step in range(8)] == pytest.approx(expected)


@pytest.mark.parametrize("algorithm", ["grpo", "dr_grpo", "rloo", "reinforce++"])
@pytest.mark.parametrize("reward", [7.3, 0.1, -1234.567])
def test_equal_rewards_give_advantages_of_exactly_zero(algorithm, reward):
    ppo = PpoSettings(algorithm=algorithm, samples_per_prompt=7, rollout_batch_size=14, minibatches=1)
    scores = with_neutral_scores(np.array([reward] * 6 + [np.nan] * 8), 7)
    rewards, mask = torch.tensor(scores, dtype=torch.float32), torch.ones(14, 3, dtype=torch.bool)
    by_token = advantages.token_rewards(rewards, torch.zeros(14, 3), mask, 0.0)
    function = rl_function(None, ppo, "advantage")
    assert set(scores) == {reward}
    assert not rl_objectives.estimate_advantages(function, ppo, rewards, by_token, mask).any()
