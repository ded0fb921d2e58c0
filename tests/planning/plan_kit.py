"""Configs of public models, and a way to plan for them without their weights."""

import json

from transformers import AutoConfig

from rlhf_core.config.files import build_settings
from rlhf_core.planner.plan import plan_stage
from rlhf_core.stage_inputs.model_locations import ModelLocations
from rlhf_core.stages.table import STAGES

GIB = 2**30


def llama(hidden, mlp, layers, heads, kv_heads, vocabulary, dtype="bfloat16", **more):
    return {
        "model_type": "llama",
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": vocabulary,
        "torch_dtype": dtype,
        "max_position_embeddings": 8192,
        **more,
    }


_EXPERTS = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "max_position_embeddings": 40960,
}
MODELS = {
    "135m": llama(576, 1536, 30, 9, 3, 49152, tie_word_embeddings=True),
    "0.6b": llama(1024, 3072, 28, 16, 8, 151936, model_type="qwen3", head_dim=128, tie_word_embeddings=True),
    "7b": llama(4096, 11008, 32, 32, 32, 32000, "float16"),
    "qwen-7b": llama(3584, 18944, 28, 28, 4, 152064, model_type="qwen2"),
    "8b": llama(4096, 14336, 32, 32, 8, 128256),
    "qwen3-8b": llama(4096, 12288, 36, 32, 8, 151936, model_type="qwen3", head_dim=128, max_position_embeddings=40960),
    "qwen3-30b-a3b": llama(2048, 6144, 48, 32, 4, 151936, model_type="qwen3_moe", head_dim=128, **_EXPERTS),
    "13b": llama(5120, 13824, 40, 40, 40, 32000, "float16"),
    "33b": llama(6656, 17920, 60, 52, 52, 32000, "float16"),
    "70b": llama(8192, 28672, 80, 64, 8, 32000, "float16"),
    "llama-3-70b": llama(8192, 28672, 80, 64, 8, 128256),
    "72b": llama(8192, 29568, 80, 64, 8, 152064, model_type="qwen2"),
}


def write_model(root, name, folder=None):
    (root / (folder or name)).mkdir(parents=True, exist_ok=True)
    (root / (folder or name) / "config.json").write_text(json.dumps(MODELS[name]))
    return folder or name


def write_config(root, architecture, **sizes):
    AutoConfig.for_model(architecture, **sizes).save_pretrained(root / architecture)
    return architecture


def nodes(count=1, gpus=8, gpu_memory="80GiB", memory="2TiB", **more):
    return [{"count": count, "gpus": gpus, "gpu_memory": gpu_memory, "memory": memory, **more}]


def roles(*names, **values):
    return {f"roles.{name}.{key}": value for name in names for key, value in values.items()}


def settings_for(root, model, *changes):
    return build_settings({"model.name": write_model(root, model), "precision": "bf16"}, *changes)


def plan_for(root, model, stage, *changes):
    return plan_named(root, settings_for(root, model, *changes), stage)


def ahead(root, settings, stage):
    """A stage's models, as `rlhf plan` foresees them."""
    return STAGES[stage].planned(ModelLocations(root, settings.params, ahead=True))


def plan_named(root, settings, stage):
    return plan_stage(root, settings, ahead(root, settings, stage))
