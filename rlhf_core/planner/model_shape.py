"""A model's sizes, read from its `config.json` alone."""

import functools
import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..config.params import Lora
from ..errors import InputError, first_line
from ..models.files import ModelSource, find_origin

_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}

#: Architectures whose MLP has two matrices and no gate, and that normalise with LayerNorm.
_UNGATED = {"gpt2", "gpt_neo", "gpt_neox", "gptj", "gpt_bigcode", "opt", "phi", "bloom", "falcon", "mpt", "starcoder2"}
_GATED = {"llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe", "phi3", "olmoe", "granite"}
_GEMMAS = {"gemma", "gemma2", "gemma3_text"}
_TIED = {"gpt2", "gpt_neo", "gpt_bigcode", "opt", "bloom", "falcon", "mpt", "starcoder2", "cohere", "mamba", *_GEMMAS}
_LEARNED_POSITIONS = {"gpt2", "gpt_neo", "gpt_bigcode", "opt"}
_ENCODERS = ("bert", "electra", "mpnet", "longformer")


@dataclass(frozen=True)
class Linear:
    name: str
    inputs: int
    outputs: int


@dataclass(frozen=True)
class Shape:
    architecture: str
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    #: Rows of a learned position table. 0 for rotary models, which have no limit.
    positions: int
    tied: bool
    gated: bool
    #: The MLP's width for one token. With experts, the sum over all that it is routed to.
    mlp: int
    #: The linear modules of one layer, which are what LoRA adapts. Experts are not among them.
    linears: tuple[Linear, ...]
    #: Elements of one layer's experts and router.
    expert_elements: int
    experts_per_token: int
    activation: str
    #: Attention keeps its whole score matrix, so batches are padded and memory grows with the square of the length.
    eager_attention: bool
    is_encoder: bool
    #: The precision of its files.
    stored: str
    #: False for an architecture whose layers are taken to be like Llama's.
    recognised: bool

    @functools.cached_property
    def layer_elements(self) -> int:
        return sum(each.inputs * each.outputs for each in self.linears) + self.expert_elements + 2 * self.hidden

    @property
    def embedding(self) -> int:
        return self.vocabulary * self.hidden

    @functools.cached_property
    def largest_linear(self) -> int:
        return max(each.inputs * each.outputs for each in self.linears)

    @property
    def largest_tensor(self) -> int:
        """Elements of the largest tensor. A layer's experts are fused, with their gate and up matrices in one."""
        return max(self.embedding, self.largest_linear, self.expert_elements * 2 // 3)

    def elements(self, with_head: bool) -> int:
        """Count the parameters, with or without the vocabulary projection. Biases are too few to matter."""
        tables = self.embedding * (2 if with_head and not self.tied else 1) + self.positions * self.hidden
        return self.layers * self.layer_elements + tables + self.hidden

    def adapter_elements(self, lora: Lora) -> int:
        names = {target.rpartition(".")[2] for target in lora.targets}
        adapted = [each for each in self.linears if each.name in names] or self.linears
        return self.layers * lora.rank * sum(each.inputs + each.outputs for each in adapted)


def _number(config: Mapping[str, Any], *names: str, default: int = 0) -> int:
    """Read a size from the first of `names` that the config has. Where it differs by layer, take the largest."""
    for name in names:
        value = config.get(name)
        value = max(value, default=None) if isinstance(value, list) else value
        if isinstance(value, int) and value > 0:
            return value
    return default


def _linears(architecture: str, hidden: int, queries: int, keys: int, mlp: int, gated: bool) -> tuple[Linear, ...]:
    fused = queries + 2 * keys
    attention = [("q_proj", hidden, queries), ("k_proj", hidden, keys), ("v_proj", hidden, keys)]
    if architecture in ("gpt2", "gpt_bigcode"):
        sizes = [("c_attn", hidden, fused), ("c_proj", queries, hidden), ("c_fc", hidden, mlp), ("c_proj", mlp, hidden)]
    elif architecture in ("gpt_neox", "bloom", "falcon"):
        sizes = [("query_key_value", hidden, fused), ("dense", queries, hidden)]
        sizes += [("dense_h_to_4h", hidden, mlp), ("dense_4h_to_h", mlp, hidden)]
    elif architecture == "phi3":
        sizes = [("qkv_proj", hidden, fused), ("o_proj", queries, hidden)]
        sizes += [("gate_up_proj", hidden, 2 * mlp), ("down_proj", mlp, hidden)]
    elif gated:
        sizes = [*attention, ("o_proj", queries, hidden)]
        sizes += [("gate_proj", hidden, mlp), ("up_proj", hidden, mlp), ("down_proj", mlp, hidden)]
    else:
        output = "dense" if architecture == "phi" else "out_proj"
        sizes = [*attention, (output, queries, hidden), ("fc1", hidden, mlp), ("fc2", mlp, hidden)]
    return tuple(Linear(*size) for size in sizes if all(size))


def shape_of(document: Mapping[str, Any], where: str) -> Shape:
    config = {**document, **(document.get("text_config") or {})}
    architecture = str(config.get("model_type", "unknown"))
    hidden = _number(config, "hidden_size", "n_embd", "d_model", "dim", "n_embed")
    layers = _number(config, "num_hidden_layers", "n_layer", "n_layers", "num_layers")
    # A multimodal config leaves out what its text model has by default.
    vocabulary = _number(config, "vocab_size", "padded_vocab_size", default=2**18 if "text_config" in document else 0)
    if not (hidden and layers and vocabulary):
        raise InputError(f"{where}: its config.json does not give hidden_size, num_hidden_layers and vocab_size.")
    heads = _number(config, "num_attention_heads", "n_head", "n_heads", "num_heads", default=max(1, hidden // 128))
    head_size = _number(config, "head_dim", default=max(1, hidden // heads))
    one_key = config.get("multi_query") and not config.get("new_decoder_architecture")
    kv_heads = 1 if one_key else _number(config, "num_key_value_heads", "num_kv_heads", default=heads)
    is_encoder = any(name in architecture for name in _ENCODERS)
    gated = architecture not in _UNGATED and not is_encoder
    dense = _number(config, "intermediate_size", "n_inner", "ffn_dim", "hidden_dim", "ffn_hidden_size", "d_ff")
    dense = dense or (8 * hidden // 3 if gated else 4 * hidden)
    experts = _number(config, "num_local_experts", "num_experts", "n_routed_experts")
    routed = _number(config, "num_experts_per_tok", default=2) if experts else 0
    expert_width = _number(config, "moe_intermediate_size", default=dense)
    if experts:
        shared = _number(config, "n_shared_experts") * expert_width
        dense = _number(config, "shared_expert_intermediate_size", "shared_intermediate_size", default=shared)
    learned = is_encoder or architecture in _LEARNED_POSITIONS
    activations = (config.get(name) for name in ("hidden_activation", "hidden_act", "activation_function"))
    return Shape(
        architecture=architecture,
        hidden=hidden,
        layers=layers,
        heads=heads,
        kv_heads=kv_heads,
        head_size=head_size,
        vocabulary=vocabulary,
        positions=_number(config, "max_position_embeddings", "n_positions", default=512) if learned else 0,
        tied=bool(config.get("tie_word_embeddings", architecture in _TIED)),
        gated=gated,
        mlp=dense + routed * expert_width,
        linears=_linears(architecture, hidden, heads * head_size, kv_heads * head_size, dense, gated),
        expert_elements=experts * hidden * (3 * expert_width + 1),
        experts_per_token=routed,
        activation=str(next(filter(None, activations), "")),
        eager_attention=bool(config.get("attn_logit_softcapping"))
        or architecture in ("bloom", "mpt", "gptj", "gpt_neo", "gpt_oss", "deberta", "deberta-v2"),
        is_encoder=is_encoder,
        stored=_PRECISIONS.get(str(config.get("dtype") or config.get("torch_dtype")), "fp32"),
        recognised=is_encoder or architecture in _UNGATED | _GATED | _GEMMAS,
    )


def read_shape(root: Path, source: ModelSource, precision: str) -> Shape:
    """Read a model's shape from its config. One that a stage has yet to train will be stored in `precision`."""
    named = source
    while named.origin:
        named = named.origin
    where = f"{named.key}: cannot plan for {named.name}"
    try:
        shape = shape_of(json.loads((find_origin(root, source, "config") / "config.json").read_bytes()), where)
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{where}: its config.json cannot be read ({first_line(error)}).") from None
    return replace(shape, stored=precision) if source.trained else shape
