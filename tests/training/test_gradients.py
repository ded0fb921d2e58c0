"""Gradients under DeepSpeed against plain PyTorch. They are read from Adam's first moment, which keeps their scale."""

import numpy as np
import pytest
import torch
from model_kit import gradients, plain_log_probs, plain_values, random_groups, save_model, tiny_model
from rig import ON_GPU
from state_kit import LAYOUTS, imitate, layout_name, state_of
from torch.nn.functional import logsigmoid

from rlhf_core.algorithms import objectives, rl_objectives
from rlhf_core.algorithms.selection import preference_loss, rl_function
from rlhf_core.config.params import DpoSettings
from rlhf_core.config.ppo import PpoSettings
from rlhf_core.workers.device import COLLECTIVE_TIMEOUT
from rlhf_core.workers.specs import LossTask, TrainingExample

pytestmark = pytest.mark.actors

# Two steps: in the first the ranks have unequal numbers of micro-batches, and in the second one rank has none.
STEPS = [random_groups((3, 1, 2), (2, 20, 9), (4, 2, 2), (1, 3, 1), (5, 4, 2)), random_groups((2, 3, 5), seed=1)]


def noise(group, offset, centre=0.0):
    values = np.random.default_rng([offset, *group.prompt]).normal(centre, 1, group.trained_tokens)
    return values.astype(np.float32)


def log_probs(model, group, temperature=1.0):
    return [plain_log_probs(model, group.prompt, answer, temperature) for answer in group.answers]


def sft(model, groups):
    return imitate(groups)[0], -torch.cat([x for group in groups for x in log_probs(model, group)]).mean()


def reward(model, groups):
    scores = [[plain_values(model, g.prompt, answer)[-1] for answer in g.answers] for g in groups]
    loss = torch.stack([-logsigmoid(chosen - rejected) for chosen, rejected in scores]).mean()
    return LossTask(objectives.RankingObjective(len(groups)), [TrainingExample(group) for group in groups]), loss


def dpo(model, groups):
    reference = np.array([-20.0, -23.0], dtype=np.float32)
    sums = [[x.sum() for x in log_probs(model, group)] for group in groups]
    loss = torch.stack([-logsigmoid(0.1 * ((chosen + 20) - (rejected + 23))) for chosen, rejected in sums]).mean()
    objective = objectives.PreferenceObjective(
        *preference_loss(None, DpoSettings()), DpoSettings(beta=0.1), len(groups), 1
    )
    return LossTask(objective, [TrainingExample(group, {"reference": reference}) for group in groups]), loss


def joined(examples, name):
    return torch.from_numpy(np.concatenate([example.given[name] for example in examples]))


def ppo_policy(model, groups):
    new = [torch.cat(log_probs(model, group, 0.7)) for group in groups]
    examples = [
        TrainingExample(
            g,
            {
                "old_log_probs": x.detach().numpy() + 0.2 * noise(g, 0),
                "advantages": noise(g, 1),
                "sampled_log_probs": x.detach().numpy() + noise(g, 2),
                "reference_log_probs": noise(g, 3),
            },
        )
        for g, x in zip(groups, new, strict=True)
    ]
    ratio, advantage = (torch.cat(new) - joined(examples, "old_log_probs")).exp(), joined(examples, "advantages")
    importance = (joined(examples, "old_log_probs") - joined(examples, "sampled_log_probs")).exp().clamp(max=2)
    each = torch.max(-advantage * ratio, -advantage * ratio.clamp(0.8, 1.2)) * importance
    return LossTask(
        rl_objectives.PolicyGradient(
            rl_function(None, PpoSettings(), "loss"), PpoSettings(), len(each), 2 * len(groups)
        ),
        examples,
        temperature=0.7,
    ), each.mean()


def ppo_critic(model, groups):
    examples = [TrainingExample(group, {"old_values": noise(group, 0), "returns": noise(group, 1)}) for group in groups]
    values = torch.cat([plain_values(model, g.prompt, answer)[:-1] for g in groups for answer in g.answers])
    old, returns = joined(examples, "old_values"), joined(examples, "returns")
    each = torch.max((values - returns) ** 2, (torch.clamp(values, old - 0.2, old + 0.2) - returns) ** 2) / 2
    return LossTask(rl_objectives.ValueRegression(len(each), 0.2), examples), each.mean()


def assert_gradients_match(remote, model, algorithm, steps, tolerance=1e-4):
    moment = {}
    for groups in steps:
        task, loss = algorithm(model, groups)
        statistics = remote.step([task], rate=0.0).result()
        reported = next(value for name, value in statistics.items() if name.endswith("loss"))
        assert reported == pytest.approx(loss.item(), abs=tolerance, rel=tolerance)
        moment = {name: 0.9 * moment.get(name, 0) + 0.1 * g for name, g in gradients(model, loss).items()}
    actual = state_of(remote, "exp_avg")
    assert actual.keys() == moment.keys()
    ours, theirs = (torch.cat([x[name].flatten() for name in moment]) for x in (actual, moment))
    assert (ours - theirs).abs().max() <= tolerance * theirs.abs().max()


@pytest.mark.parametrize("layout", LAYOUTS, ids=layout_name)
@pytest.mark.parametrize("algorithm", [sft, reward, dpo, ppo_policy, ppo_critic])
def test_two_ranks_give_plain_pytorchs_gradients(workers, tmp_path, algorithm, layout):
    scorer = algorithm in (reward, ppo_critic)
    folder = save_model(tmp_path, scorer=scorer)
    remote = workers.load(folder, "scorer" if scorer else "policy", micro_batch_tokens=12, **layout)
    assert_gradients_match(remote, tiny_model(scorer=scorer), algorithm, STEPS)


@pytest.mark.parametrize(("ranks", "budget"), [(1, 1), (1, 33), (1, 100), (2, 100)])
def test_accumulation_does_not_average_averages(workers, tmp_path, ranks, budget):
    remote = workers.load(save_model(tmp_path), ranks=ranks, micro_batch_tokens=budget)
    assert_gradients_match(remote, tiny_model(), sft, [random_groups((2, 1), (26, 2), (2, 9), (2, 20))])


@pytest.mark.parametrize("groups", STEPS)
def test_a_step_reads_the_values_from_before_it_and_learns_their_returns(workers, tmp_path, groups):
    remote = workers.load(save_model(tmp_path, scorer=True), "scorer", micro_batch_tokens=12, zero_stage=3)
    before = [answer.tokens.copy() for group in remote.infer(groups).result() for answer in group]
    examples = [TrainingExample(group, {"token_rewards": noise(group, 0)}) for group in groups]
    rewards = joined(examples, "token_rewards").split([len(values) for values in before])
    errors = np.concatenate([x.numpy()[::-1].cumsum()[::-1] - v for x, v in zip(rewards, before, strict=True)])
    objective = rl_objectives.OnPolicyValueRegression(
        rl_objectives.ValueRegression(len(errors), 0.2), gamma=1.0, lam=1.0
    )
    statistics, outputs = remote.step_with_outputs(LossTask(objective, examples), 0.1)
    torch.testing.assert_close([answer.tokens.copy() for group in outputs for answer in group], before)
    assert statistics["value_loss"] == pytest.approx((errors**2).mean() / 2, rel=1e-4)


@pytest.mark.parametrize("zero_stage", [0, 2, 3])
@pytest.mark.parametrize("architecture", ["gpt2", "mixtral", "gemma2"])
def test_gradient_checkpointing_with_other_architectures(workers, tmp_path, architecture, zero_stage):
    remote = workers.load(
        save_model(tmp_path, architecture),
        optimisation={"balance_coef": 0},
        zero_stage=zero_stage,
        micro_batch_tokens=12,
        gradient_checkpointing=True,
    )
    assert_gradients_match(remote, tiny_model(architecture), sft, STEPS)


@pytest.mark.parametrize("zero_stage", [0, 1, 2, 3])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16", 0.1), ("fp16", 0.02)])
def test_sixteen_bit_gradients_are_close(workers, tmp_path, precision, tolerance, zero_stage):
    remote = workers.load(save_model(tmp_path), precision=precision, zero_stage=zero_stage, micro_batch_tokens=12)
    assert_gradients_match(remote, tiny_model(), sft, STEPS, tolerance)


@pytest.mark.parametrize("rank", [0, 4])
def test_sharding_and_recomputing_leave_the_gradients_in_bf16_alone(workers, tmp_path, rank):
    moments = []
    for layout in ({}, {"zero_stage": 3, "gradient_checkpointing": True}):
        options = {"precision": "bf16", "optimisation": {"lora": {"rank": rank}}, "micro_batch_tokens": 12}
        remote = workers.load(save_model(tmp_path, "qwen3"), **options, **layout)
        assert remote.ranks.call("why_padded").result()[0] is None
        for groups in STEPS:
            remote.step(imitate(groups), 0.0).result()
        moments.append(torch.cat([x.flatten() for _, x in sorted(state_of(remote, "exp_avg").items())]))
    assert (moments[0] - moments[1]).norm() < 0.02 * moments[0].norm()


def test_a_step_in_sixteen_bits_is_adamws_with_decay_on_matrices_only(workers, tmp_path):
    size = {"vocab_size": 40_000}  # the embedding takes two pieces
    remote = workers.load(save_model(tmp_path, **size), precision="bf16", optimisation={"weight_decay": 0.5})
    remote.step(imitate(STEPS[0]), 0.01).result()
    start, moments = dict(tiny_model(**size).bfloat16().float().named_parameters()), state_of(remote, "exp_avg")
    for name, weight in state_of(remote, "weight").items():
        start[name].grad = 10 * moments[name]
        torch.optim.AdamW([start[name]], 0.01, (0.9, 0.95), weight_decay=0.5 * (weight.dim() > 1)).step()
        torch.testing.assert_close(weight, start[name].data)


@pytest.mark.parametrize(("zero_stage", "precision"), [(0, "fp32"), (0, "bf16"), (0, "fp16"), (2, "fp32"), (3, "fp32")])
def test_clipping_goes_by_the_norm_of_the_whole_gradient(workers, tmp_path, zero_stage, precision):
    clipped = {"max_grad_norm": 0.01}
    remote = workers.load(save_model(tmp_path), precision=precision, optimisation=clipped, zero_stage=zero_stage)
    remote.step(imitate(STEPS[0]), 0.0).result()
    moment = torch.cat([x.flatten() for x in state_of(remote, "exp_avg").values()])
    assert moment.norm().item() == pytest.approx(0.1 * 0.01, rel=1e-3)


def test_the_balance_loss_moves_the_router_equally_on_one_rank_and_on_two(workers, tmp_path):
    folder, router = save_model(tmp_path, "mixtral"), "model.layers.0.mlp.gate.weight"
    moments = []
    for ranks, coefficient, layout in [(1, 0, {}), (1, 1, {}), (2, 1, {"zero_stage": 3, "micro_batch_tokens": 12})]:
        remote = workers.load(folder, ranks=ranks, optimisation={"balance_coef": coefficient}, **layout)
        assert remote.step(imitate(STEPS[0]), 0.0).result()["balance"] > 0.9
        moments.append(state_of(remote, "exp_avg")[router])
    assert not torch.allclose(moments[0], moments[1], atol=1e-4)
    torch.testing.assert_close(moments[1], moments[2], atol=1e-6, rtol=1e-3)


@pytest.mark.parametrize("rows", [1, 3, 5])
@pytest.mark.parametrize("layout", [{}, {"zero_stage": 3}, {"zero_stage": 3, "offload": ("parameters",)}])
def test_uneven_evaluation_gives_the_result_of_one_process(workers, tmp_path, layout, rows):
    remote = workers.load(save_model(tmp_path), optimisation=False, micro_batch_tokens=12, **layout)
    model, groups = tiny_model(), STEPS[0][:rows]
    for group, outputs in zip(groups, remote.infer(groups).result(), strict=True):
        torch.testing.assert_close([torch.tensor(r.tokens) for r in outputs], log_probs(model, group))


def test_a_step_that_loss_scaling_skips_is_counted_and_changes_nothing(workers, tmp_path):
    remote = workers.load(save_model(tmp_path), precision="fp16", zero_stage=2)
    before = state_of(remote, "weight")
    overflowing = LossTask(
        objectives.LanguageModelling(tokens=1, weight=1e4), [TrainingExample(group) for group in STEPS[0]]
    )
    assert remote.step([overflowing], 0.1).result()["skipped"] == 1
    torch.testing.assert_close(state_of(remote, "weight"), before, atol=0, rtol=0)


@pytest.mark.parametrize("layout", [each for each in LAYOUTS if "parameters" not in each["offload"]], ids=layout_name)
def test_many_micro_batches_add_up_without_loss_in_bf16(workers, tmp_path, layout):
    """The same row 96 times has the gradient that it has once. Sums in bf16 are off by several percent."""
    moments = []
    for count in (2, 96):
        remote = workers.load(save_model(tmp_path), precision="bf16", micro_batch_tokens=1, **layout)
        task = LossTask(objectives.LanguageModelling(tokens=64), [TrainingExample(STEPS[1][0])] * count)
        remote.step([task], 0.0).result()
        moments.append(torch.cat([x.flatten() for _, x in sorted(state_of(remote, "exp_avg").items())]) / count)
    assert (moments[0] - moments[1]).norm() < 0.004 * moments[0].norm()


def test_offload_runs_deepspeeds_adam_and_its_groups_wait_as_long_as_ours(workers, tmp_path):
    remote = workers.load(save_model(tmp_path), zero_stage=2, offload=("optimizer",))

    def seen():
        from deepspeed.ops.adam import DeepSpeedCPUAdam
        from deepspeed.utils.groups import _clone_world_group

        return DeepSpeedCPUAdam.optimizer_id, _clone_world_group()._get_backend(torch.device("cpu")).options._timeout

    if not ON_GPU:
        made, timeout = remote.ranks.call("operator:call", seen).result()[0]
        assert made > 0 and timeout == COLLECTIVE_TIMEOUT
    assert remote.ranks.call("warnings").result()[0] == []
