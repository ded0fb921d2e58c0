import copy
import itertools

import pytest
import torch
from model_kit import CPU, gradients, tiny_model
from torch.nn.functional import scaled_dot_product_attention
from tree_kit import path_to, random_forest, retries, tree_log_probs, tree_values

from rlhf_core.modeling import flash, spans
from rlhf_core.modeling.cpu import fused_layers, library
from rlhf_core.modeling.flops import FlopCounter
from rlhf_core.modeling.layout_check import choose_layout
from rlhf_core.modeling.networks import Policy, Scorer
from rlhf_core.modeling.packing import pack, pad, split_by_budget
from rlhf_core.trajectories import Branch, Group

# Short branches that share a block, beside answers with none, and long ones that attend one by one.
SHORT = random_forest((3, 2, 0), (1, 4), (6, 0, 1, 5), shared=9)
LONG = random_forest((40, 3, 0), (2, 2), seed=1, longest_run=110)
#: A retry of the first turn, a branch from the middle of the prompt, and a fresh context.
EPISODE = Group(
    [1, 2, 3],
    [[4, 5, 6, 7, 8, 9, 10]],
    [[True, True, True, False, True, False, True]],
    [[Branch(5, 2), Branch(6, 0), Branch(8, -1)]],
)


def laid_out(network, packed):
    choose_layout(network, CPU, torch.float32)
    assert network.packed or not packed
    network.use_packing(packed)
    return network


def assert_same_with_gradients(network, ours, model, alone):
    torch.testing.assert_close(ours, alone, atol=1e-4, rtol=1e-4)
    weights = torch.linspace(-1, 1, len(ours)) / len(ours)
    torch.testing.assert_close(
        gradients(network.model, ours @ weights), gradients(model, alone @ weights), atol=1e-5, rtol=1e-3
    )


@pytest.mark.parametrize("groups", [SHORT, LONG], ids=["short", "long"])
@pytest.mark.parametrize("packed", [True, False])
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gpt2", "mixtral"])
def test_log_probs_and_gradients_equal_each_branch_alone(architecture, packed, groups):
    model = tiny_model(architecture)
    policy = laid_out(Policy(copy.deepcopy(model)), packed)
    ours = policy(policy.batch(groups, CPU), 0.7).tokens
    assert_same_with_gradients(policy, ours, model, tree_log_probs(model, groups, 0.7))


@pytest.mark.parametrize("architecture", ["gemma2", "mamba"])
def test_models_that_cannot_be_packed_read_trees(architecture):
    groups = random_forest((3, 3, 0), seed=2, longest_run=5)
    model = tiny_model(architecture)
    policy = laid_out(Policy(copy.deepcopy(model)), packed=False)
    assert_same_with_gradients(policy, policy(policy.batch(groups, CPU)).tokens, model, tree_log_probs(model, groups))


@pytest.mark.parametrize("packed", [True, False])
def test_values_equal_each_branch_alone_and_the_score_is_that_of_the_last_conversation(packed):
    model = tiny_model("mistral", scorer=True)
    scorer = laid_out(Scorer(copy.deepcopy(model)), packed)
    output = scorer(scorer.batch(SHORT, CPU))
    assert_same_with_gradients(scorer, output.tokens, model, tree_values(model, SHORT))

    scores = []
    for group in SHORT:
        for answer, branches in zip(group.answers, group.branches, strict=True):
            tokens = torch.tensor(group.prompt + answer)
            scores.append(model(tokens[path_to(len(tokens) - 1, branches)][None]).logits[0])
    torch.testing.assert_close(output.scores, torch.cat(scores), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_the_cpu_kernels_follow_each_branch_alone_in_bf16(architecture):
    assert library.build_error() is None
    model = tiny_model(architecture, initializer_range=0.1)
    policy = Policy(copy.deepcopy(model).bfloat16())
    fused_layers.use_in(policy)
    assert choose_layout(policy, CPU, torch.bfloat16) is None
    batch = policy.batch(SHORT + LONG, CPU)
    ours = policy(batch).tokens
    assert "_cpu_kernel" in vars(batch.inputs["rlhf_attention"])

    alone = tree_log_probs(model, SHORT + LONG)
    assert (ours - alone).abs().max() < 0.05
    found = gradients(policy.model, ours.sum())
    for name, expected in gradients(model, alone.sum()).items():
        assert (found[name] - expected).norm() < 0.05 * expected.norm(), name


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("architecture", ["llama", "mistral"])
def test_many_branches_on_a_long_context_attend_in_sections_and_stay_right(architecture, recomputes):
    groups = [*SHORT[:1], retries(context=150, count=7, length=4)]
    assert len(spans.cut_into_sections(spans.lay_out(groups)[1])) > 2
    model = tiny_model(architecture)
    policy = laid_out(Policy(copy.deepcopy(model)), packed=True)
    if recomputes:
        policy.recompute_activations()
    assert_same_with_gradients(policy, policy(policy.batch(groups, CPU)).tokens, model, tree_log_probs(model, groups))


def flash_by_its_contract(q, k, v, query_bounds, key_bounds, most_queries, most_keys, scale, window):
    """Stands in for the kernel of GPUs, which lines each sequence's queries up with its last keys."""
    assert (len(q), len(k)) == (query_bounds[-1], key_bounds[-1])
    outputs = []
    for queries, keys in zip(itertools.pairwise(query_bounds), itertools.pairwise(key_bounds), strict=True):
        inputs = [x[slice(*bounds)].transpose(0, 1) for x, bounds in ((q, queries), (k, keys), (v, keys))]
        positions = torch.arange(keys[1] - keys[0])
        distance = positions[queries[0] - queries[1] :, None] - positions
        mask = (distance >= 0) & (distance < (window or most_keys))
        outputs.append(scaled_dot_product_attention(*inputs, mask, scale=scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)


@pytest.mark.parametrize("groups", [LONG, [retries(60, 6, 3), EPISODE]], ids=["whole", "in sections"])
def test_the_flash_kernel_is_given_each_branch_with_its_own_keys(groups, monkeypatch):
    monkeypatch.setattr(flash, "serves", lambda *_: True)
    monkeypatch.setattr(flash, "causal_flash_attention", flash_by_its_contract)
    model = tiny_model("mistral")
    policy = laid_out(Policy(copy.deepcopy(model)), packed=True)
    assert_same_with_gradients(policy, policy(policy.batch(groups, CPU)).tokens, model, tree_log_probs(model, groups))


def test_the_memory_kept_for_the_backward_pass_does_not_grow_with_the_number_of_branches():
    policy = laid_out(Policy(tiny_model()), packed=True)

    def kept_bytes(count):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.untyped_storage()) or x, lambda x: x):
            policy.hidden(policy.batch([retries(context=300, count=count, length=1560 // count)], CPU))
        return sum(storage.nbytes() for storage in set(saved))

    assert kept_bytes(12) <= kept_bytes(1)


def test_a_pack_holds_each_shared_token_once():
    batch = pack([EPISODE], CPU)
    assert batch.inputs["input_ids"].tolist() == [[1, 2, 3, 4, 5, 6, 7, 8, 9, 10]]
    assert batch.inputs["position_ids"].tolist() == [[0, 1, 2, 3, 4, 3, 1, 2, 0, 1]]
    assert (batch.predictors.tolist(), batch.targets.tolist()) == ([2, 3, 2, 6, 8], [4, 5, 6, 8, 10])
    assert pack(LONG, CPU).inputs["input_ids"].numel() == sum(group.tokens for group in LONG)


def test_a_padded_batch_has_a_row_for_each_leaf_and_the_budget_counts_them():
    rows = [[1, 2, 3, 4, 5], [1, 2, 3, 6, 0], [1, 7, 8, 0, 0], [9, 10, 0, 0, 0]]
    assert pad([EPISODE], CPU).inputs["input_ids"].tolist() == rows
    assert (EPISODE.tokens, EPISODE.unshared_tokens, EPISODE.longest_sequence) == (10, 14, 5)
    assert [len(split_by_budget([EPISODE] * 2, budget, packed=False)) for budget in (39, 40)] == [2, 1]
    assert [len(split_by_budget([EPISODE] * 2, budget)) for budget in (19, 20)] == [2, 1]


@pytest.mark.parametrize("lay_out", [pack, pad])
@pytest.mark.parametrize("branches", [[Branch(2, -1)], [Branch(2, 2)], [Branch(3, 0), Branch(2, 0)], [Branch(4, 0)]])
def test_branches_that_make_no_tree_or_leave_a_token_unpredicted_are_refused(lay_out, branches):
    with pytest.raises(ValueError, match=r"do not make a tree|nothing predicts"):
        lay_out([Group([1, 2], [[3, 4]], None, [branches])], CPU)


def test_the_balance_loss_counts_each_token_of_a_tree_once():
    policy = laid_out(Policy(tiny_model("mixtral")), packed=True)
    packed = policy(policy.batch(SHORT, CPU)).balance
    policy.use_packing(False)
    torch.testing.assert_close(policy(policy.batch(SHORT, CPU)).balance, packed, atol=1e-4, rtol=1e-4)
    assert len(packed) == 6


@pytest.mark.parametrize("architecture, window", [("llama", 1000), ("mistral", 6)])
def test_attention_is_counted_for_each_token_and_its_own_context(architecture, window):
    counter = FlopCounter(tiny_model(architecture))
    group = SHORT[1]
    pairs = sum(min(window, len(path_to(token, group.branches[0]))) for token in range(group.tokens))
    others = counter.per_token * group.tokens + counter.per_trained_token * group.trained_tokens
    assert counter.count([group]) == others + 2 * counter.per_pair * pairs
