"""The plan's sizes against those of real models, and its refusal of models that a stage could not load."""

import json

import pytest
from model_kit import tiny_model
from plan_kit import nodes, plan_for, write_config
from transformers import AutoConfig, AutoModelForImageTextToText

from rlhf_core.config.optimisation import Lora
from rlhf_core.errors import InputError
from rlhf_core.modeling import generation, spans, vocabulary
from rlhf_core.modeling.cpu import logits
from rlhf_core.modeling.lora import add_adapters
from rlhf_core.planner.measure import model_builder
from rlhf_core.planner.measure.model_builder import shape_of
from rlhf_core.planner.measure.model_shape import adapter_sizes
from rlhf_core.planner.memory import activations, model_memory, sampler_memory
from rlhf_core.workers import engine, piecewise_optimizer, sharded_files, vllm_sampler, weights

TINY = {"vocab_size": 288, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16}


def count(parameters):
    return sum(parameter.numel() for parameter in parameters)


def plan_of(root, model, stage, *changes):
    return plan_for(root, "135m", stage, {"nodes": nodes(), "model.name": model, "data.max_length": 16}, *changes)


def shape_in(plan, name):
    return next(model.shape for model in plan.forecast.workload.models if model.name == name)


@pytest.mark.parametrize(
    ("architecture", "targets"), [("llama", ()), ("llama", ("mlp.up_proj", "q_proj")), ("gpt2", ()), ("mixtral", ())]
)
def test_adapters_are_those_of_peft(architecture, targets):
    lora, model = Lora(rank=2, targets=targets), tiny_model(architecture)
    shape = shape_of(tiny_model(architecture).to("meta"), "policy")
    add_adapters(model, lora)
    sizes = [parameter.numel() for parameter in model.parameters() if parameter.requires_grad]
    assert adapter_sizes(shape, lora) == (sum(sizes), max(sizes))


def test_a_reward_model_has_one_output_in_place_of_the_vocabulary(tmp_path):
    policy, scorer = (shape_in(plan_for(tmp_path, "8b", s, {"nodes": nodes()}), "policy") for s in ("sft", "reward"))
    assert (policy.elements, scorer.elements) == (8_030_261_248, 8_030_261_248 - 128255 * 4096)


@pytest.mark.parametrize("architecture", ["qwen3_5", "qwen3_vl"])
def test_a_vision_tower_is_not_counted(tmp_path, architecture):
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 32}
    plan = plan_of(tmp_path, write_config(tmp_path, architecture, text_config=TINY, vision_config=vision), "sft")
    whole = AutoModelForImageTextToText.from_config(AutoConfig.from_pretrained(tmp_path / architecture))
    assert plan.fits
    assert shape_in(plan, "policy").elements == count(whole.parameters()) - count(whole.model.visual.parameters())


def test_an_encoder_serves_as_a_frozen_reward(tmp_path):
    encoder = write_config(tmp_path, "bert", architectures=["BertForSequenceClassification"])
    plan = plan_for(
        tmp_path, "135m", "ppo", {"nodes": nodes(), "reward.from": encoder, "roles.sampler.engine": "builtin"}
    )
    shape = shape_in(plan, "reward")
    assert (plan.fits, plan.notes) == (True, [])
    assert (shape.elements, shape.positions, shape.packs) == (109_483_778, 512, False)


REFUSED = {
    "is not a causal language model": [("sft", "bert", {}), ("reward", "bert", {}), ("dpo", "t5", {})],
    "no sequence classifier for the architecture mamba": [("reward", "mamba", {}), ("ppo", "mamba", {})],
    "stored quantised": [("sft", "llama", {"quantization_config": {"quant_method": "awq"}})],
    "its config.json cannot be used": [("sft", "novel", {}), ("sft", "llama", {"hidden_size": "wide"})],
    "trust_remote_code": [("sft", "novel", {"auto_map": {"AutoConfig": "novel.Config"}})],
    "transformers cannot build it": [("sft", "llama", {"hidden_act": "wobble"})],
}


@pytest.mark.parametrize(("reason", "stage", "kind", "more"), [(r, *x) for r, each in REFUSED.items() for x in each])
def test_a_model_that_the_stage_could_not_load_is_refused(tmp_path, reason, stage, kind, more):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": kind, **TINY, **more}))
    with pytest.raises(InputError, match=rf"model\.name: cannot plan for \.: .*{reason}"):
        plan_of(tmp_path, ".", stage)


@pytest.mark.parametrize("text", ["{", "[]", "{}"])
def test_a_damaged_config_is_bad_input(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match=r"model\.name: cannot plan for \.: its config\.json"):
        plan_of(tmp_path, ".", "sft")


def test_a_target_that_names_no_layer_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"lora\.targets names c_attn, but the model's linear layers are down_proj,"):
        plan_of(tmp_path, "135m", "sft", {"sft.lora": {"rank": 2, "targets": ["q_proj", "c_attn"]}})


def test_checkpointing_is_refused_where_the_layers_do_not_support_it(tmp_path):
    with pytest.raises(InputError, match="ctrl does not support gradient_checkpointing"):
        plan_of(
            tmp_path, write_config(tmp_path, "ctrl", n_layer=1), "sft", {"roles.policy.gradient_checkpointing": True}
        )


def test_a_config_is_built_once_however_many_remedies_are_tried(tmp_path, monkeypatch):
    heads, build = [], model_builder.build_empty
    monkeypatch.setattr(model_builder, "build_empty", lambda *given: heads.append(given[1]) or build(*given))
    model = write_config(tmp_path, "llama", **TINY | {"vocab_size": 2**24})
    assert plan_of(tmp_path, model, "sft", {"nodes": [{"memory": "16GiB"}]}).remedies
    assert heads == ["policy"]


def test_limits_are_those_of_the_workers():
    assert model_memory.BUCKET_ELEMENTS == engine.BUCKET_ELEMENTS
    assert model_memory.FILE_ELEMENTS == sharded_files.FILE_ELEMENTS
    assert model_memory.MOST_PREFETCHED == engine.MOST_PREFETCHED
    assert model_memory.PIECE_ELEMENTS_CPU == piecewise_optimizer.PIECE_ELEMENTS_CPU
    assert model_memory.PIECE_ELEMENTS_DEVICE == piecewise_optimizer.PIECE_ELEMENTS_DEVICE
    assert model_memory.SHARD_BYTES == weights.SHARD_BYTES
    assert sampler_memory.PREFILL_TOKENS_CPU == generation.PREFILL_TOKENS_CPU
    assert sampler_memory.PREFILL_TOKENS_DEVICE == generation.PREFILL_TOKENS_DEVICE
    assert activations.KERNEL_CHUNK_ELEMENTS == logits.CHUNK_ELEMENTS
    assert sampler_memory.CPU_BLOCK == vllm_sampler.CPU_BLOCK
    assert activations.KEYS_PER_TOKEN == spans.KEYS_PER_TOKEN
    assert activations.CHUNK_ELEMENTS_CPU == vocabulary.CHUNK_ELEMENTS_CPU
    assert activations.CHUNK_ELEMENTS_DEVICE == vocabulary.CHUNK_ELEMENTS_DEVICE
