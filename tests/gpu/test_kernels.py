"""Attention and sampling on a GPU, against plain `transformers` in fp32 on the CPU."""

import copy

import pytest
import torch
from model_kit import ARCHITECTURES, UNPACKABLE, gradients, plain_log_probs, random_groups, tiny_model
from tree_kit import random_forest, retries, tree_log_probs

from rlhf_core.modeling import flash
from rlhf_core.modeling.blocks import Blocks
from rlhf_core.modeling.generation import generate
from rlhf_core.modeling.layout_check import choose_layout
from rlhf_core.modeling.networks import Policy
from rlhf_core.modeling.packing import pack
from rlhf_core.trajectories import SamplingOptions, SamplingRequest

GPU = torch.device("cuda", 0)
GROUPS = random_groups((3, 1), (1, 2, 9), (5, 4, 1, 7), (170, 140, 30, 1), (2, 3), (100, 50), shared=10)
PRECISIONS = [(torch.float32, 1e-4), (torch.float16, 0.02), (torch.bfloat16, 0.15)]


def error(ours, theirs):
    ours, theirs = (torch.cat([x.detach().float().cpu().flatten() for x in side]) for side in (ours, theirs))
    return float((ours - theirs).norm() / theirs.norm())


def on_gpu(model, dtype):
    policy = Policy(copy.deepcopy(model)).to(GPU, dtype)
    for ours, theirs in zip(policy.buffers(), model.buffers(), strict=True):
        ours.data = theirs.to(GPU)
    assert (choose_layout(policy, GPU, dtype) is None) == (model.config.model_type in ARCHITECTURES)
    return policy


@pytest.mark.parametrize("window", [None, 1, 6, 150])
@pytest.mark.parametrize("groups", [GROUPS, random_groups((9, 200), (4, 1)), random_groups((4,), (7,))])
def test_the_flash_kernel_equals_attention_by_blocks(groups, window):
    torch.manual_seed(0)
    layout = pack(groups, torch.device("cpu")).inputs["rlhf_attention"]
    exact = [torch.randn(1, heads, len(layout.positions), 64).half().float().requires_grad_() for heads in (6, 2, 2)]
    fast = [x.detach().to(GPU, torch.float16).requires_grad_() for x in exact]
    assert flash.serves(*fast)
    theirs = Blocks(layout.spans, layout.positions).attend(*exact, 0.2, window)
    ours = flash.FlashAttention(layout.spans, GPU).attend(*fast, 0.2, window)
    upstream = torch.randn_like(theirs)
    assert error([ours], [theirs]) < 2e-3
    assert (
        error(torch.autograd.grad(ours, fast, upstream.to(ours)), torch.autograd.grad(theirs, exact, upstream)) < 4e-3
    )


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("architecture", [*ARCHITECTURES, *UNPACKABLE])
def test_log_probs_and_gradients_equal_each_sequence_alone(architecture, dtype, tolerance):
    model = tiny_model(architecture)
    policy = on_gpu(model, dtype)
    ours = policy(policy.batch(GROUPS, GPU)).tokens
    alone = torch.cat([plain_log_probs(model, g.prompt, answer) for g in GROUPS for answer in g.answers])
    assert error([ours], [alone]) < tolerance / 5
    # Rounding sends a few tokens to another expert.
    allowed = 2 * tolerance if architecture == "mixtral" else tolerance
    assert error(gradients(policy.model, ours.mean()).values(), gradients(model, alone.mean()).values()) < allowed


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("architecture", [*ARCHITECTURES, *UNPACKABLE])
def test_the_sampler_reports_the_models_log_probs(architecture, dtype, tolerance):
    model = tiny_model(architecture)
    requests = [SamplingRequest(group.prompt, [1, 2, 3]) for group in GROUPS]
    samples = generate(on_gpu(model, dtype), requests, SamplingOptions(12, 0.8, list(range(20))), GPU)
    drawn = [(request.prompt, sample) for request, each in zip(requests, samples, strict=True) for sample in each]
    assert len({len(sample.tokens) for _, sample in drawn}) > 1
    expected = [plain_log_probs(model, prompt, sample.tokens, 0.8) for prompt, sample in drawn]
    assert error([torch.tensor(sample.log_probs) for _, sample in drawn], expected) < tolerance / 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_doubling_the_length_no_more_than_doubles_the_memory(dtype):
    policy = on_gpu(tiny_model(), dtype)

    def peak(length):
        batch = policy.batch(random_groups((length, length, length)), GPU)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        policy(batch).tokens.sum().backward()
        return torch.cuda.max_memory_allocated() - before

    peak(16)
    assert peak(8192) < 2.2 * peak(4096)


@pytest.mark.parametrize(("dtype", "tolerance"), PRECISIONS)
@pytest.mark.parametrize("architecture", ["llama", "mistral", "gemma2"])
@pytest.mark.parametrize(
    "groups",
    [random_forest((40, 1, 0), (2, 2), seed=1, longest_run=110), [retries(150, 7, 4), *random_forest((6, 5, 3))]],
    ids=["whole", "in sections"],
)
def test_log_probs_and_gradients_equal_each_branch_alone(groups, architecture, dtype, tolerance):
    model = tiny_model(architecture)
    policy = on_gpu(model, dtype)
    ours = policy(policy.batch(groups, GPU)).tokens
    alone = tree_log_probs(model, groups)
    assert error([ours], [alone]) < tolerance / 5
    assert error(gradients(policy.model, ours.mean()).values(), gradients(model, alone.mean()).values()) < tolerance


def test_memory_does_not_grow_with_the_number_of_branches():
    policy = on_gpu(tiny_model(), torch.bfloat16)

    def peak(count):
        batch = policy.batch([retries(context=30_000, count=count, length=2048 // count)], GPU)
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        policy(batch).tokens.sum().backward()
        return torch.cuda.max_memory_allocated() - before

    peak(1)
    assert peak(64) < 1.5 * peak(1)
