"""An episode's weight in the gradient does not depend on how it branches."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from model_kit import gradients, save_model, tiny_model
from rig import ON_GPU
from state_kit import state_of
from tree_kit import random_forest, tree_log_probs

from rlhf_core.algorithms.rl_objectives import OnPolicyGradient, PolicyGradient, estimate_advantages
from rlhf_core.algorithms.selection import rl_function
from rlhf_core.config.algorithms import RL_ALGORITHMS
from rlhf_core.config.ppo import PpoSettings
from rlhf_core.modeling.networks import NetworkOutput
from rlhf_core.modeling.packing import pack
from rlhf_core.modeling.spans import cut_into_sections, lay_out
from rlhf_core.rl.experience import Experience, padded
from rlhf_core.trajectories import Branch, Group
from rlhf_core.workers.specs import LossTask

AVERAGINGS = ["token", "answer", "constant"]
GROUPS = random_forest((4, 0, 5), (6, 2, 1), seed=3, longest_run=6)
SHARDED = {"zero_stage": 3, "gradient_checkpointing": True, "offload_activations": True}


def split_further(group):
    """The same contexts, with a branch at every third token that had none."""
    branches = []
    for answer, own in zip(group.answers, group.branches, strict=True):
        starts = range(len(group.prompt), len(group.prompt) + len(answer), 3)
        parents = {start: start - 1 for start in starts} | dict(own)
        branches.append([Branch(*branch) for branch in sorted(parents.items())])
    return replace(group, branches=branches)


def task_of(groups, settings):
    """One update's task, with the advantages of the algorithm. Only the answers' lengths decide its numbers."""
    ppo = PpoSettings(**settings, teacher="other", samples_per_prompt=2, max_new_tokens=40)
    chance = np.random.default_rng(0)
    lengths = [length for group in groups for length in group.trained_lengths]
    old, reference, teacher, values = ([chance.normal(-6, 0.1, n).astype("f") for n in lengths] for _ in range(4))
    rewards = torch.tensor([1.0, 0.0, -1.0, 2.0][: len(lengths)])
    experience = Experience(groups, [], [], rewards, 0.1, old, old, False, reference, teacher, values)

    advantage = rl_function(None, ppo, "advantage")
    inputs = (experience.token_rewards, experience.mask, padded(values), padded(old), padded(teacher))
    advantages = experience.unpadded(estimate_advantages(advantage, ppo, rewards, *inputs))
    indices = range(len(groups))
    gradient = PolicyGradient(rl_function(None, ppo, "loss"), ppo, experience.tokens(indices), len(lengths))
    examples = experience.examples(indices, sampled_log_probs=old, advantages=advantages)
    return LossTask(OnPolicyGradient(gradient), examples)


def loss_of(task, log_probs):
    batch = pack([example.group for example in task.examples], torch.device("cpu"))
    inputs = {"sampled_log_probs": log_probs.detach()}
    inputs["advantages"] = torch.from_numpy(np.concatenate([each.given["advantages"] for each in task.examples]))
    return task.objective(NetworkOutput(log_probs), batch, inputs)[0]


@pytest.mark.parametrize("algorithm, averaging", list(itertools.product(RL_ALGORITHMS, AVERAGINGS)))
def test_each_token_of_many_branches_weighs_what_it_would_in_a_single_one(algorithm, averaging):
    single = Group([1, 2, 3], [list(range(12)), list(range(5))])
    many = replace(single, branches=[[Branch(5, 2), Branch(7, 0), Branch(9, 6), Branch(12, 2)], []])

    weights = []
    for group in (single, many):
        log_probs = torch.full([17], -6.0, requires_grad=True)
        task = task_of([group], {"algorithm": algorithm, "averaging": averaging})
        weights += torch.autograd.grad(loss_of(task, log_probs), log_probs)
    assert weights[0][:12].abs().min() > 0
    assert torch.equal(*weights)


def gradient_of(remote, tasks):
    """Each step's gradient, which is what it added to Adam's first moment."""
    before = 0
    for task in tasks:
        remote.step([task], 0.0).result()
        moment = torch.cat([x.flatten() for _, x in sorted(state_of(remote, "exp_avg").items())])
        yield (moment - 0.9 * before) / 0.1
        before = moment


@pytest.mark.actors
@pytest.mark.parametrize("ranks, layout", [(1, {}), (1 if ON_GPU else 2, SHARDED)], ids=["one rank", "sharded"])
def test_more_branches_leave_the_gradient_that_of_each_context_alone(workers, tmp_path, ranks, layout):
    model = tiny_model()
    remote = workers.load(save_model(tmp_path), ranks=ranks, micro_batch_tokens=30, **layout)
    assert len(remote.ranks) == ranks
    assert len(cut_into_sections(lay_out([split_further(GROUPS[0].only(1))])[1])) > 1
    log_probs = tree_log_probs(model, GROUPS)
    sampled = np.split(log_probs.detach().numpy(), [GROUPS[0].trained_tokens])

    tasks = []
    expected = []
    for algorithm in RL_ALGORITHMS:  # between them they have every averaging
        settings = {"algorithm": algorithm}
        alone = gradients(model, loss_of(task_of(GROUPS, settings), tree_log_probs(model, GROUPS)))
        for groups in (GROUPS, [split_further(group) for group in GROUPS]):
            task = task_of(groups, settings)
            for example, own in zip(task.examples, sampled, strict=True):
                example.given["sampled_log_probs"] = own
            tasks.append(task)
            expected.append(torch.cat([x.flatten() for _, x in sorted(alone.items())]))

    for ours, theirs in zip(gradient_of(remote, tasks), expected, strict=True):
        assert (ours - theirs).norm() < 1e-3 * theirs.norm()
