"""Architectures that are built, stored or run unlike Llama. Each stands for its kind."""

import pytest
import torch
import transformers
from model_kit import CPU, plain_log_probs

from rlhf_core.config.cluster import Layout
from rlhf_core.config.optimisation import Optimisation
from rlhf_core.modeling.generation import generate
from rlhf_core.modeling.layout_check import choose_layout
from rlhf_core.modeling.lora import add_adapters
from rlhf_core.modeling.networks import Policy
from rlhf_core.models.building import build_whole
from rlhf_core.models.stored_weights import StoredWeights
from rlhf_core.storage.store import Store
from rlhf_core.trajectories import Group, SamplingOptions, SamplingRequest
from rlhf_core.workers.loading import load_model
from rlhf_core.workers.specs import ModelSpec

SIZES = {
    **dict.fromkeys(["hidden_size", "intermediate_size", "intermediate_size_mlp", "moe_intermediate_size"], 32),
    **dict.fromkeys(["num_attention_heads", "num_key_value_heads", "num_experts_per_tok", "num_hidden_layers"], 2),
    **dict.fromkeys(["num_experts", "num_local_experts", "n_routed_experts"], 4),
    **dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "n_group", "topk_group"], 1),
    **dict.fromkeys(["H_cycles", "L_cycles"], 2),
    "head_dim": 16,
    "vocab_size": 300,
}
KINDS = {
    "mamba": "peft refuses one of its layers",
    "llama4_text": "its router derives from a linear layer, and its backbone is not where it says",
    "hrm_text": "it runs its layers several times",
    "inkling_text": "it scales its logits by a setting of its own",
    "ergo": "its files hold a matrix transposed",
    "sarvam_moe": "its files hold three matrices as one",
}


@pytest.mark.parametrize("architecture", KINDS)
def test_it_loads_trains_with_qlora_and_samples(architecture, tmp_path):
    if architecture not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {architecture}")
    known = transformers.AutoConfig.for_model(architecture).to_dict()
    config = transformers.AutoConfig.for_model(architecture, **{key: SIZES[key] for key in SIZES.keys() & known})
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    model.save_pretrained(tmp_path)
    stored = StoredWeights(build_whole(config, "policy", architecture), tmp_path)
    assert all(torch.equal(stored.read([name]), weight) for name, weight in model.named_parameters())

    for quantize, tolerance in ((None, 1e-4), ("nf4", 0.5)):
        settings = Optimisation(lora={"rank": 2, "quantize": quantize})
        policy = Policy(load_model(ModelSpec(Store(str(tmp_path)), "policy", Layout(), settings), torch.float32, {}))
        add_adapters(policy.model, settings.lora)
        choose_layout(policy, CPU, torch.float32)
        ((sample,),) = generate(policy, [SamplingRequest([5, 6, 7], [0])], SamplingOptions(4, 1.0, []), CPU)
        log_probs = policy(policy.batch([Group([5, 6, 7], [sample.tokens])], CPU)).tokens
        torch.testing.assert_close(log_probs, torch.tensor(sample.log_probs), atol=1e-4, rtol=0)
        torch.testing.assert_close(log_probs, plain_log_probs(model, [5, 6, 7], sample.tokens), atol=tolerance, rtol=0)
        log_probs.sum().backward()
        assert any(weight.grad is not None and weight.grad.any() for weight in policy.parameters())
