import copy
import itertools
import uuid

import pytest
import torch
from model_kit import CPU, gradients, plain_log_probs, random_groups, tiny_model

from rlhf_core.config.cluster import SamplerRole
from rlhf_core.modeling.cpu import fused_layers, library, products, small_batch
from rlhf_core.modeling.layout_check import choose_layout
from rlhf_core.modeling.networks import Policy
from rlhf_core.models.architectures import LLAMA_LIKE
from rlhf_core.storage.store import Store
from rlhf_core.trajectories import SamplingOptions, SamplingRequest
from rlhf_core.workers.device import DTYPES
from rlhf_core.workers.sampler import BuiltinSampler
from rlhf_core.workers.specs import SamplerSpec, SamplingJob
from rlhf_core.workers.weights import to_bucket

REQUESTS = [SamplingRequest(group.prompt, [1, 2]) for group in random_groups((3,), (20,))]
SLIDING = {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1}
#: Between them they have all that a fused layer can: norms on queries and keys, biases, a window and tied embeddings.
EVERY_FEATURE = [
    ("qwen3", {}),
    ("qwen2", SLIDING),
    ("llama", {"hidden_act": "gelu", "attention_bias": True, "head_dim": 20}),
]
MODELS = [*EVERY_FEATURE, ("llama", {"mlp_bias": True})]
MODELS += [(name, {}) for name in LLAMA_LIKE if (name, {}) not in MODELS]
#: Other machines change only which kernels run, so they need not repeat every architecture.
OTHER_MACHINES = ["bf16, matrix unit", "bf16, no compiler"]


def cases(models, precisions):
    return [(*model, precision) for model, precision in itertools.product(models, precisions)]


def varied(architecture, changes, seed):
    """Biases and the norms' weights start as zeros and ones, which would hide their being left out."""
    model = tiny_model(architecture, seed=seed, **changes).requires_grad_(False)
    for parameter in model.parameters():
        parameter.copy_((parameter + 0.2 * (parameter.ndim == 1) * torch.randn_like(parameter)).bfloat16())
    return model


def sampler_of(model, folder, precision):
    model.save_pretrained(folder)
    sampler = BuiltinSampler(SamplerSpec(Store(str(folder)), SamplerRole(), 64), precision)
    assert sampler.why_padded() is None
    return sampler


def gap(sampler, model):
    result = sampler.sample(SamplingJob(uuid.uuid4().hex, [REQUESTS]), SamplingOptions(8, 1.0, []))[0]
    gaps = [
        torch.tensor(sample.log_probs) - plain_log_probs(model, request.prompt, sample.tokens)
        for request, samples in zip(REQUESTS, result, strict=True)
        for sample in samples
    ]
    return torch.cat(gaps).abs().mean()


@pytest.fixture
def precision(request, monkeypatch):
    precision, _, machine = request.param.partition(", ")
    monkeypatch.setattr(products, "has_matrix_unit", lambda: machine == "matrix unit")
    if machine == "no compiler":
        monkeypatch.setattr(library, "build_error", lambda: machine)
    return precision


@pytest.mark.parametrize(
    "architecture, changes, precision",
    cases(MODELS, ["fp32", "bf16"]) + cases(EVERY_FEATURE, OTHER_MACHINES),
    indirect=["precision"],
)
def test_the_sampler_follows_the_model_before_and_after_new_weights(architecture, changes, precision, tmp_path):
    tolerance = 1e-5 if precision == "fp32" else 0.05
    old, new = (varied(architecture, changes, seed) for seed in (0, 1))
    bucket = to_bucket({name: parameter.to(DTYPES[precision]) for name, parameter in new.named_parameters()})
    sampler = sampler_of(old, tmp_path, precision)
    assert bool(sampler.packed_layers) == small_batch.can_pack(sampler.policy.head.weight)
    assert gap(sampler, old) < tolerance < gap(sampler, new)
    sampler.init_weight_transfer_engine({"channel": "store", "rank_offset": 1})
    sampler.start_weight_update()
    sampler.update_weights({"bucket": bucket})
    sampler.finish_weight_update()
    assert gap(sampler, new) < tolerance


@pytest.mark.parametrize(
    "architecture, changes, precision",
    cases([*MODELS, ("gpt_neox", {}), ("gemma", {})], ["bf16"]) + cases(EVERY_FEATURE, OTHER_MACHINES),
    indirect=["precision"],
)
def test_training_in_bf16_follows_the_model(architecture, changes, precision):
    model = varied(architecture, changes, 0).requires_grad_()
    fused_layers.use_in(policy := Policy(copy.deepcopy(model).bfloat16()))
    assert choose_layout(policy, CPU, torch.bfloat16) is None
    groups = random_groups((3, 1), (5, 4, 1, 7), (70, 80), shared=10)
    ours = policy(policy.batch(groups, CPU), 0.7).tokens
    exact = torch.cat([plain_log_probs(model, g.prompt, answer, 0.7) for g in groups for answer in g.answers])
    assert (ours - exact).abs().mean() < 0.05
    found, expected = gradients(policy.model, ours.sum()), gradients(model, exact.sum())
    assert [name for name, x in expected.items() if (found[name] - x).norm() > 0.1 * x.norm() + 1] == []


def test_a_layer_that_computes_something_else_is_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(fused_layers, "_gated", lambda mlp, x: mlp.up_proj(x))
    (model := varied("llama", {}, 0)).save_pretrained(tmp_path)
    sampler = BuiltinSampler(SamplerSpec(Store(str(tmp_path)), SamplerRole(), 64), "bf16")
    assert "differ" in sampler.why_padded()
    assert gap(sampler, model) < 0.05
