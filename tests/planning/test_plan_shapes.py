"""The plan imports no torch, so these tests hold what it assumes against the real thing."""

import json

import pytest
import torch
import transformers
from plan_kit import nodes, plan_for

from rlhf_core.config.params import Lora
from rlhf_core.errors import InputError
from rlhf_core.modeling import generation, vocabulary
from rlhf_core.modeling.cpu import logits
from rlhf_core.modeling.lora import add_adapters
from rlhf_core.models.files import ModelSource
from rlhf_core.planner import activations, model_memory, sampler_memory
from rlhf_core.planner.model_shape import read_shape, shape_of
from rlhf_core.workers import engine, stepping, training_state, vllm_sampler, weights

DECODERS = "llama mistral mixtral qwen2 qwen3 qwen2_moe qwen3_moe gemma gemma2 gemma3_text gpt2 gpt_neox opt phi phi3"


def build(architecture, auto_class=transformers.AutoModelForCausalLM):
    """At the architecture's default size, but with two layers."""
    config = transformers.AutoConfig.for_model(architecture, num_hidden_layers=2)
    with torch.device("meta"):
        return shape_of(json.loads(config.to_json_string()), architecture), auto_class.from_config(config)


def count(parameters):
    return sum(parameter.numel() for parameter in parameters)


@pytest.mark.parametrize("architecture", DECODERS.split())
def test_sizes_are_those_of_transformers_and_peft(architecture):
    shape, model = build(architecture)
    assert shape.recognised
    assert shape.elements(with_head=True) == pytest.approx(count(model.parameters()), rel=0.001)
    assert shape.elements(with_head=False) == pytest.approx(count(model.base_model.parameters()), rel=0.001)
    assert shape.largest_tensor == pytest.approx(max(p.numel() for p in model.parameters()), rel=0.001)
    add_adapters(model, Lora(rank=2))
    trained = count(parameter for parameter in model.parameters() if parameter.requires_grad)
    assert shape.adapter_elements(Lora(rank=2)) == pytest.approx(trained, rel=0.05)


@pytest.mark.parametrize("architecture", ["bert", "distilbert", "roberta"])
def test_encoders(architecture):
    shape, model = build(architecture, transformers.AutoModelForSequenceClassification)
    assert shape.is_encoder
    assert shape.elements(with_head=False) == pytest.approx(count(model.parameters()), rel=0.02)


def test_limits_are_those_of_the_workers():
    assert model_memory.BUCKET_ELEMENTS == engine.BUCKET_ELEMENTS
    assert model_memory.FILE_ELEMENTS == training_state.FILE_ELEMENTS
    assert model_memory.PIECE_ELEMENTS[False] == stepping.PIECE_ELEMENTS_CPU
    assert model_memory.PIECE_ELEMENTS[True] == stepping.PIECE_ELEMENTS_DEVICE
    assert model_memory.SHARD_BYTES == weights.SHARD_BYTES
    assert sampler_memory.PREFILL_TOKENS[False] == generation.PREFILL_TOKENS_CPU
    assert sampler_memory.PREFILL_TOKENS[True] == generation.PREFILL_TOKENS_DEVICE
    assert activations.KERNEL_CHUNK_ELEMENTS == logits.CHUNK_ELEMENTS
    assert sampler_memory.CPU_BLOCK == vllm_sampler.CPU_BLOCK
    assert activations.CHUNK_ELEMENTS[False] == vocabulary.CHUNK_ELEMENTS_CPU
    assert activations.CHUNK_ELEMENTS[True] == vocabulary.CHUNK_ELEMENTS_DEVICE


def test_an_unknown_architecture_is_planned_like_llama_and_the_plan_says_so(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "novel", "d_model": 1024, "n_layers": 8, "vocab_size": 1000}')
    plan = plan_for(tmp_path, "135m", "sft", {"nodes": nodes(), "model.name": "."})
    assert plan.forecast.workload.models[0].shape.elements(with_head=False) == pytest.approx(12 * 8 * 2**20, rel=0.02)
    assert "takes the layers of novel to be like Llama's" in plan.explain()


@pytest.mark.parametrize("text", ["{", "[]", '{"model_type": "llama"}', '{"hidden_size": "wide"}'])
def test_a_config_that_gives_no_sizes_is_bad_input(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    with pytest.raises(InputError, match=r"model\.name: cannot plan for \.: its config\.json"):
        read_shape(tmp_path, ModelSource("model.name", "."), "bf16")
