import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from model_kit import (
    ARCHITECTURES,
    CPU,
    UNPACKABLE,
    gradients,
    plain_log_probs,
    plain_values,
    random_groups,
    tiny_model,
)

from rlhf_core.modeling import attention, blocks, vocabulary
from rlhf_core.modeling.layout_check import choose_layout
from rlhf_core.modeling.networks import Policy, Scorer
from rlhf_core.modeling.offloading import HostActivations
from rlhf_core.modeling.packing import pack, split_by_budget
from rlhf_core.trajectories import Group

# Short groups that share a block, and long ones whose answers attend one by one.
SHAPES = (3, 1), (1, 2, 9), (5, 4, 1, 7), (70, 80, 131, 1), (2, 3), (100, 50)
GROUPS, WITH_SYSTEM_PROMPT = random_groups(*SHAPES), random_groups(*SHAPES, (0, 2), shared=10)
#: For what does not depend on blocks. A state-space model takes one Python step for each token.
SHORT_GROUPS = random_groups(*SHAPES[:3])


def ready(network):
    assert choose_layout(network, CPU, torch.float32) is None
    return network


def assert_same_as_alone(model, policy, groups=GROUPS, temperature=0.7):
    ours = policy(policy.batch(groups, CPU), temperature).tokens
    alone = torch.cat([plain_log_probs(model, g.prompt, answer, temperature) for g in groups for answer in g.answers])
    torch.testing.assert_close(ours, alone, atol=1e-4, rtol=1e-4)
    weights = torch.linspace(-1, 1, len(ours)) / len(ours)
    torch.testing.assert_close(
        gradients(policy.model, ours @ weights), gradients(model, alone @ weights), atol=1e-5, rtol=1e-3
    )


@pytest.mark.parametrize("groups", [GROUPS, WITH_SYSTEM_PROMPT], ids=["distinct", "system prompt"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_packed_log_probs_and_gradients_equal_each_sequence_alone(architecture, groups):
    model = tiny_model(architecture)
    assert_same_as_alone(model, ready(Policy(copy.deepcopy(model).train())), groups)


@pytest.mark.parametrize("architecture", UNPACKABLE)
def test_other_architectures_take_the_plain_path_and_stay_right(architecture):
    model = tiny_model(architecture)
    policy = Policy(copy.deepcopy(model))
    assert choose_layout(policy, CPU, torch.float32)
    assert not policy.packed
    assert_same_as_alone(model, policy, SHORT_GROUPS)


def test_a_model_whose_residual_stream_stays_in_fp32_runs_in_bf16():
    model = tiny_model("mamba")
    exact, rounded = Policy(copy.deepcopy(model)), Policy(model.bfloat16())
    batch = exact.batch(GROUPS[:2], CPU)
    torch.testing.assert_close(rounded(batch).tokens, exact(batch).tokens, atol=0.2, rtol=0)


def test_the_start_up_check_notices_a_leak(monkeypatch):
    def leaking(self, layer, q, k, v, scale, window):
        self.calls.append((layer, window))
        return blocks.attend_block(q, k, v, scale, None).transpose(1, 2)

    monkeypatch.setattr(attention.PackedAttention, "attend", leaking)
    assert "differ" in choose_layout(Policy(tiny_model()), CPU, torch.float32)


@pytest.mark.parametrize("queries", [3, 7])
def test_the_attention_of_devices_equals_that_of_cpus(queries):
    torch.manual_seed(0)
    q, k, v = torch.randn(1, 4, queries, 8), torch.randn(1, 2, 7, 8), torch.randn(1, 2, 7, 8)
    torch.testing.assert_close(blocks.attend_on_device(q, k, v, 0.3, None), blocks.attend_block(q, k, v, 0.3, None))


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_chunked_logits_and_recomputed_activations_change_nothing(architecture, monkeypatch):
    monkeypatch.setattr(vocabulary, "CHUNK_ELEMENTS_CPU", 7 * 288)
    model = tiny_model(architecture)
    policy = Policy(copy.deepcopy(model))
    choose_layout(policy, CPU, torch.float32)
    policy.recompute_activations()
    assert_same_as_alone(model, policy, SHORT_GROUPS)


@pytest.mark.parametrize("may_use_kernels", [True, False])
def test_the_backward_pass_keeps_no_tensor_of_tokens_by_vocabulary(monkeypatch, may_use_kernels):
    if not may_use_kernels:
        monkeypatch.setattr(vocabulary, "serves", lambda _: False)
    monkeypatch.setattr(vocabulary, "CHUNK_ELEMENTS_CPU", 7 * 288)
    policy = ready(Policy(tiny_model()))
    shapes = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: shapes.append(x.shape) or x, lambda x: x):
        log_probs = policy(policy.batch(GROUPS, CPU)).tokens
    assert not [shape for shape in shapes if shape[-1:] == (288,)]
    last = log_probs.grad_fn
    assert len((last if hasattr(last, "kept") else last.next_functions[0][0]).kept) <= 7


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_score_is_read_at_the_last_token_whatever_is_beside_it(architecture):
    model = tiny_model(architecture, scorer=True, reward_mean=0.5, reward_std=2.0)
    scorer = ready(Scorer(copy.deepcopy(model)))
    output = scorer(scorer.batch(GROUPS, CPU))
    sequences = [(group.prompt, answer) for group in GROUPS for answer in group.answers]
    alone = torch.cat([model(torch.tensor([prompt + answer])).logits[0] for prompt, answer in sequences])
    torch.testing.assert_close(output.scores, (alone - 0.5) / 2, atol=1e-4, rtol=1e-4)
    # The value of token t is read at position t-1.
    values = torch.cat([plain_values(model, prompt, answer)[:-1] for prompt, answer in sequences])
    torch.testing.assert_close(output.tokens, (values - 0.5) / 2, atol=1e-4, rtol=1e-4)


def test_a_prompt_is_computed_once_and_only_trained_tokens_are_predicted():
    batch = pack([Group([1, 2], [[3, 4, 5], [6]], [[True, False, True], [True]])], CPU)
    assert batch.inputs["input_ids"].tolist() == [[1, 2, 3, 4, 5, 6]]
    assert batch.inputs["position_ids"].tolist() == [[0, 1, 2, 3, 4, 2]]
    assert (batch.predictors.tolist(), batch.targets.tolist()) == ([1, 3, 1], [3, 5, 6])
    assert batch.last.tolist() == [4, 5]


def test_what_all_prompts_begin_with_is_computed_once():
    system = list(range(10, 20))
    batch = pack([Group([*system, 1], [[2]]), Group([*system, 3, 4], [[5], [6]])], CPU)
    assert batch.inputs["input_ids"].tolist() == [[*system, 1, 2, 3, 4, 5, 6]]
    assert batch.inputs["position_ids"].tolist() == [[*range(12), 10, 11, 12, 12]]


def test_each_real_eos_is_trained_when_padding_is_the_same_token():
    groups = [Group([5], [[7, 0]]), Group([5], [[7, 7, 7, 7, 7, 0]])]
    policy = Policy(tiny_model())
    for packed in (True, False):
        policy.use_packing(packed)
        assert policy.batch(groups, CPU).targets.tolist() == [7, 0, 7, 7, 7, 7, 7, 0]


def test_the_balance_loss_does_not_depend_on_which_groups_share_a_pass():
    policy = ready(Policy(tiny_model("mixtral")))
    together = policy(policy.batch(WITH_SYSTEM_PROMPT, CPU)).balance
    policy.use_packing(False)
    apart = torch.cat([policy(policy.batch([group], CPU)).balance for group in WITH_SYSTEM_PROMPT])
    torch.testing.assert_close(together, apart, atol=1e-4, rtol=1e-4)
    assert together.requires_grad


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.lists(st.tuples(*[st.integers(1, 20)] * 3), max_size=12), st.integers(1, 80))
def test_micro_batches_cover_each_group_once_within_the_budget(shapes, budget):
    groups = random_groups(*shapes)
    runs = split_by_budget(groups, budget)
    assert [index for run in runs for index in run] == list(range(len(groups)))
    assert all(len(run) == 1 or sum(groups[index].tokens for index in run) <= budget for run in runs)


def test_padded_rows_reach_attention_with_no_mask(monkeypatch):
    attend, seen = torch.nn.functional.scaled_dot_product_attention, []

    def watched(*args, **options):
        seen.append((options["attn_mask"], options["is_causal"]))
        return attend(*args, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    policy = Policy(tiny_model())
    policy(policy.batch(random_groups((3, 2, 9)), CPU))
    assert seen == [(None, True)] * 2


def test_offloaded_activations_of_any_length_use_the_same_buffers_and_give_the_same_gradients():
    plain, offloading, host = Policy(tiny_model()), Policy(tiny_model()), HostActivations(budget=40)
    offloading.recompute_activations(host)
    buffers = []
    for length in (5, 37, 12, 30, 60, 50):
        groups = random_groups((3, length))
        ours, theirs = (gradients(each, each(each.batch(groups, CPU)).tokens.sum()) for each in (offloading, plain))
        torch.testing.assert_close(ours, theirs)
        with torch.no_grad():
            offloading(offloading.batch(random_groups((3, 99)), CPU))
        buffers.append(list(host.buffers))
    assert [[len(each) // (4 * 32) for each in own] for own in buffers] == [[40, 40]] * 4 + [[63, 63]] * 2
    assert len({id(each) for own in buffers for each in own}) == 4
