"""Distillation, the entropy bonus and the gradient's norm under DeepSpeed, against sums over the whole vocabulary."""

import math

import numpy as np
import pytest
import torch
from model_kit import VOCABULARY, gradients, random_groups, save_model, tiny_model
from state_kit import LAYOUTS, layout_name

from rlhf_core.algorithms.rl_objectives import PolicyGradient
from rlhf_core.algorithms.selection import rl_function
from rlhf_core.config.ppo import PpoSettings
from rlhf_core.trajectories import Group
from rlhf_core.workers.specs import LossTask, TrainingExample

from .test_gradients import STEPS, assert_gradients_match, sft

pytestmark = pytest.mark.actors

DIVISIONS = [(1, {"micro_batch_tokens": 1000}), (2, {"micro_batch_tokens": 12, "zero_stage": 3})]


def all_log_probs(model, tokens, temperature=1.0):
    return (model(torch.tensor([tokens])).logits[0] / temperature).log_softmax(-1)


@pytest.mark.parametrize(("ranks", "layout"), DIVISIONS)
def test_distillation_descends_the_reverse_kl(workers, tmp_path, ranks, layout):
    """Each token of the vocabulary is an answer, as if sampled uniformly. The importance weights make that the mean."""
    ppo, teacher = PpoSettings(algorithm="distill", teacher="other", importance_cap=VOCABULARY), tiny_model(seed=1)

    def algorithm(model, groups):
        examples, divergences = [], []
        for group in groups:
            own, taught = all_log_probs(model, group.prompt)[-1], all_log_probs(teacher, group.prompt)[-1].detach()
            divergences.append((own.exp() * (own - taught)).sum())
            advantages = rl_function(None, ppo, "advantage")(teacher_log_probs=taught, old_log_probs=own.detach())
            given = dict.fromkeys(("old_log_probs", "reference_log_probs"), own.detach().numpy())
            given["sampled_log_probs"] = np.full(VOCABULARY, -math.log(VOCABULARY), np.float32)
            every_token = Group(group.prompt, [[token] for token in range(VOCABULARY)])
            examples.append(TrainingExample(every_token, given | {"advantages": advantages.numpy()}))
        count = VOCABULARY * len(groups)
        objective = PolicyGradient(rl_function(None, ppo, "loss"), ppo, count, count)
        return LossTask(objective, examples), torch.stack(divergences).mean()

    remote = workers.load(save_model(tmp_path), ranks=ranks, **layout)
    assert_gradients_match(remote, tiny_model(), algorithm, [random_groups((3,), (7,), (2,))], tolerance=1e-5)


@pytest.mark.parametrize(("ranks", "layout"), DIVISIONS)
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_the_entropy_bonus_is_the_exact_entropy(workers, tmp_path, architecture, ranks, layout):
    ppo = PpoSettings(entropy_coef=0.7)

    def algorithm(model, groups):
        examples, losses = [], []
        for group in groups:
            start = len(group.prompt) - 1
            every = torch.cat([all_log_probs(model, group.prompt + answer, 0.8)[start:-1] for answer in group.answers])
            own = every[range(len(every)), [token for answer in group.answers for token in answer]]
            given = dict.fromkeys(("old_log_probs", "sampled_log_probs", "reference_log_probs"), own.detach().numpy())
            examples.append(TrainingExample(group, given | {"advantages": np.full(len(own), 0.1, np.float32)}))
            losses.append(-0.1 * (own - own.detach()).exp() + 0.7 * (every.exp() * every).sum(-1))
        objective = PolicyGradient(rl_function(None, ppo, "loss"), ppo, sum(map(len, losses)), 2 * len(groups))
        return LossTask(objective, examples, 0.8, with_entropy=True), torch.cat(losses).mean()

    remote = workers.load(save_model(tmp_path, architecture), ranks=ranks, **layout)
    assert_gradients_match(remote, tiny_model(architecture), algorithm, STEPS, tolerance=1e-5)


@pytest.mark.parametrize(
    ("layout", "precision", "clip"),
    [*((layout, "fp32", 0.01) for layout in LAYOUTS), ({}, "fp32", 0), ({}, "bf16", 1), ({}, "fp16", 1)],
    ids=lambda value: layout_name(value) if value in LAYOUTS else None,
)
def test_the_reported_norm_is_the_whole_gradients_before_clipping(workers, tmp_path, layout, precision, clip):
    task, loss = sft(model := tiny_model(), STEPS[0])
    expected = torch.nn.utils.get_total_norm(gradients(model, loss).values()).item()
    remote = workers.load(save_model(tmp_path), precision=precision, optimisation={"max_grad_norm": clip}, **layout)
    assert remote.step([task], 0.0).result()["grad_norm"] == pytest.approx(
        expected, 1e-5 if precision == "fp32" else 0.05
    )
