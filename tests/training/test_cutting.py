"""A group that is cut over micro-batches and ranks gives what it does whole."""

import numpy as np
import pytest
import torch
from model_kit import random_groups, save_model
from rig import ON_GPU
from state_kit import state_of
from workspace_kit import curve, metrics

from rlhf_core.algorithms import rl_objectives
from rlhf_core.algorithms.selection import rl_function
from rlhf_core.config.algorithms import RL_ALGORITHMS
from rlhf_core.config.ppo import PpoSettings
from rlhf_core.trajectories import Group
from rlhf_core.workers.specs import LossTask, TrainingExample

from .test_gradients import noise

pytestmark = pytest.mark.actors

LONG, SHORT = random_groups((4, 9, 2, 17, 5, 11, 3), (6, 1, 8, 8, 2, 14, 4))
#: The second is of episodes, whose observations carry no loss.
GROUPS = [LONG, Group(SHORT.prompt, SHORT.answers, [[t % 3 != 1 for t in range(len(x))] for x in SHORT.answers])]
TOKENS, ANSWERS = sum(group.trained_tokens for group in GROUPS), 12
CUTS = [(1, {"micro_batch_tokens": 16}), (2, {"micro_batch_tokens": 1}), (3, {"micro_batch_tokens": 1000})]
CUTS += [(3, {"micro_batch_tokens": 20, "zero_stage": 3, "gradient_checkpointing": True, "offload_activations": True})]


def policy_tasks(remote):
    current = [np.concatenate([x.tokens for x in outputs]) for outputs in remote.infer(GROUPS).result()]
    examples = []
    for group, log_probs in zip(GROUPS, current, strict=True):
        names = ("old_log_probs", "sampled_log_probs", "reference_log_probs")
        given = {name: log_probs + 0.2 * noise(group, number) for number, name in enumerate(names)}
        examples.append(TrainingExample(group, given | {"advantages": noise(group, 3)}))
    for algorithm in RL_ALGORITHMS:
        ppo = PpoSettings(algorithm=algorithm, teacher="other", entropy_coef=0.1, max_new_tokens=17)
        gradient = rl_objectives.PolicyGradient(rl_function(None, ppo, "loss"), ppo, TOKENS, ANSWERS, kl_coef=0.3)
        yield LossTask(gradient, examples, with_entropy=True)
        yield LossTask(rl_objectives.OnPolicyGradient(gradient), examples)


def critic_tasks(_):
    regression = rl_objectives.ValueRegression(TOKENS, 0.2)
    yield LossTask(
        regression, [TrainingExample(g, {"old_values": noise(g, 0), "returns": noise(g, 1)}) for g in GROUPS]
    )
    on_policy = rl_objectives.OnPolicyValueRegression(regression, 0.99, 0.9)
    yield LossTask(on_policy, [TrainingExample(group, {"token_rewards": noise(group, 2)}) for group in GROUPS])


def steps(remote, tasks):
    """Each step's statistics, outputs and gradient. The gradient is what the step added to Adam's first moment."""
    before = 0
    for task in tasks:
        statistics, outputs = remote.step_with_outputs(task, 0.0)
        moment = torch.cat([x.flatten() for _, x in sorted(state_of(remote, "exp_avg").items())])
        yield statistics, np.concatenate([x.tokens for own in outputs for x in own]), moment - 0.9 * before
        before = moment


@pytest.mark.skipif(ON_GPU, reason="it takes three ranks")
@pytest.mark.parametrize(
    ("architecture", "kind", "count"),
    [("llama", "policy", None), ("llama", "scorer", None), ("mixtral", "policy", 1), ("gemma2", "policy", 1)],
)
def test_cut_groups_give_the_gradient_of_whole_ones(workers, tmp_path, architecture, kind, count):
    folder = save_model(tmp_path, architecture, scorer=kind == "scorer")
    options = {"kind": kind, "optimisation": {"balance_coef": 1.0}}
    whole = workers.load(folder, ranks=1, micro_batch_tokens=1000, **options)
    tasks = list((policy_tasks if kind == "policy" else critic_tasks)(whole))[:count]
    expected = list(steps(whole, tasks))
    for ranks, layout in CUTS:
        cut = workers.load(folder, ranks=ranks, **options, **layout)
        assert len(cut.ranks) == ranks
        for ours, theirs in zip(steps(cut, tasks), expected, strict=True):
            assert ours[0] == pytest.approx(theirs[0], rel=1e-4, abs=1e-5)
            np.testing.assert_allclose(ours[1], theirs[1], atol=1e-5)
            assert theirs[2].abs().max() > 0
            assert (ours[2] - theirs[2]).abs().max() <= 1e-5 * max(theirs[2].abs().max(), 0.1)


def test_a_run_with_no_kl_term_has_no_reference_and_learns_the_same(workers, root):
    settings = {"ppo": {"algorithm": "gspo", "steps": 2}, "roles.policy.micro_batch_tokens": 16}
    seen = workers.run(root, "ppo", settings=settings)
    assert "reference" not in workers.started and curve(root, "ppo", "kl") == [None, None]
    assert "kl" not in metrics(root, "ppo")
    speeds = [event["values"] for event in seen if event["kind"] == "step"]
    assert [min(x["tokens_per_device_second"], x["step_tokens_per_device_second"]) > 0 for x in speeds] == [True] * 2
    assert curve(root, "ppo", "tokens_per_device_second") == [None, None]
    norms = curve(root, "ppo", "grad_norm")
    workers.run(root, "ppo", settings={"ppo.report_kl": True})
    assert "reference" in workers.started and curve(root, "ppo", "grad_norm") == norms
    assert curve(root, "ppo", "kl")[0] == pytest.approx(0, abs=1e-5) != curve(root, "ppo", "kl")[1]
