import copy
from dataclasses import replace

import pytest
import torch
from model_kit import ARCHITECTURES, CPU, UNPACKABLE, plain_log_probs, random_groups, tiny_model
from transformers import TopKLogitsWarper, TopPLogitsWarper

from rlhf_core.modeling import generation
from rlhf_core.modeling.cpu import fused_layers, small_batch
from rlhf_core.modeling.generation import draw, generate, truncated
from rlhf_core.modeling.layout_check import choose_layout
from rlhf_core.modeling.networks import Policy
from rlhf_core.trajectories import SamplingOptions, SamplingRequest

PROMPTS = [group.prompt for group in random_groups((1,), (9,), (140,), (4,))]
REQUESTS = [SamplingRequest(prompt, [10 * i + j for j in range(3)]) for i, prompt in enumerate(PROMPTS)]
# A tenth of the tokens stop an answer, so that rows finish at different times.
SAMPLING = SamplingOptions(max_new_tokens=12, temperature=0.5, stop_ids=list(range(0, 288, 10)))


def policy_of(model):
    policy = Policy(copy.deepcopy(model))
    small_batch.use_in(policy)
    fused_layers.use_in(policy)
    choose_layout(policy, CPU, torch.float32)
    return policy


def tokens(result):
    return [[sample.tokens.tolist() for sample in samples] for samples in result]


@pytest.mark.parametrize("architecture", [*ARCHITECTURES, *UNPACKABLE])
def test_scoring_a_sample_again_gives_the_samplers_log_probs(architecture, monkeypatch):
    monkeypatch.setattr(generation, "PREFILL_TOKENS_CPU", 20)
    model = tiny_model(architecture)
    policy = policy_of(model)
    assert policy.packed == (architecture in ARCHITECTURES)
    result = generate(policy, REQUESTS, SAMPLING, CPU)
    for prompt, samples in zip(PROMPTS, result, strict=True):
        for sample in samples:
            expected = plain_log_probs(model, prompt, sample.tokens, temperature=0.5)
            torch.testing.assert_close(torch.tensor(sample.log_probs), expected, atol=1e-4, rtol=0)
            assert not set(sample.tokens[:-1]) & set(SAMPLING.stop_ids)
            assert len(sample.tokens) == 12 or sample.tokens[-1] in SAMPLING.stop_ids
    assert len({len(answer) for answers in tokens(result) for answer in answers}) > 1


@pytest.mark.parametrize("system", [[], list(range(12))])
def test_a_sample_depends_on_its_seed_and_not_on_its_batch(system):
    policy, requests = policy_of(tiny_model()), [SamplingRequest(system + r.prompt, r.seeds) for r in REQUESTS]
    together = tokens(generate(policy, requests, SAMPLING, CPU))
    assert [tokens(generate(policy, [request], SAMPLING, CPU))[0] for request in requests] == together
    assert all(len(set(map(tuple, answers))) > 1 for answers in together)


def test_finished_rows_leave_the_batch():
    policy, rows = policy_of(tiny_model()), []
    policy.head.register_forward_pre_hook(lambda _, inputs: rows.append(len(inputs[0])))
    generate(policy, REQUESTS, SAMPLING, CPU)
    assert rows[0] == 12 and rows[-1] <= 8


def test_the_checkpoints_generation_settings_are_not_inherited():
    model = tiny_model()
    expected = tokens(generate(policy_of(model), REQUESTS, SAMPLING, CPU))
    model.generation_config.update(do_sample=True, top_k=1, min_new_tokens=12, repetition_penalty=5.0)
    assert tokens(generate(policy_of(model), REQUESTS, SAMPLING, CPU)) == expected


def test_temperature_zero_is_the_models_own_greedy_answer():
    model = tiny_model()
    expected = model.generate(torch.tensor([PROMPTS[1]]), do_sample=False, max_new_tokens=8, eos_token_id=None)
    result = generate(policy_of(model), [SamplingRequest(PROMPTS[1], [0])], SamplingOptions(8, 0.0, []), CPU)
    assert tokens(result) == [[expected[0, 9:].tolist()]]


def test_tokens_are_drawn_in_proportion_to_their_probability():
    probs = torch.zeros(700)
    probs[[0, 255, 256, 699]] = torch.tensor([0.1, 0.2, 0.3, 0.4])
    uniform = (torch.arange(1000).double() + 0.5) / 1000
    picked, log_probs = draw(probs.log().expand(1000, -1), uniform)
    assert torch.bincount(picked).tolist() == (probs * 1000).round().tolist()
    torch.testing.assert_close(log_probs, probs[picked].log())
    extremes = torch.tensor([0.0, 1 - 2**-53], dtype=torch.float64)
    assert draw(probs.log().expand(2, -1), extremes)[0].tolist() == [0, 699]


def test_requests_with_limits_of_their_own_share_a_batch():
    policy, limits = policy_of(tiny_model()), [2, None, 5, 1]
    whole = tokens(generate(policy, REQUESTS, SAMPLING, CPU))
    limited = [replace(request, max_new_tokens=limit) for request, limit in zip(REQUESTS, limits, strict=True)]
    expected = [[answer[:limit] for answer in answers] for answers, limit in zip(whole, limits, strict=True)]
    assert tokens(generate(policy, limited, SAMPLING, CPU)) == expected != whole


@pytest.mark.parametrize(("top_p", "top_k"), [(0.7, None), (1.0, 5), (0.5, 20), (1e-9, None), (0.9, 1000)])
def test_top_p_and_top_k_keep_the_tokens_that_transformers_keeps(top_p, top_k):
    logits = 3 * torch.randn(16, 100, generator=torch.Generator().manual_seed(0))
    expected = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or 100)(None, logits))
    assert torch.equal(truncated(logits, top_p, top_k), expected)


def test_sampling_from_the_one_likeliest_token_is_greedy():
    policy = policy_of(tiny_model())
    greedy = tokens(generate(policy, REQUESTS, replace(SAMPLING, temperature=0.0), CPU))
    assert tokens(generate(policy, REQUESTS, replace(SAMPLING, top_k=1), CPU)) == greedy
