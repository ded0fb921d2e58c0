"""Replacing a model's layers with faster ones on a CPU: in bf16 by our kernels, and for sampling in any precision.

The padded layout keeps the model's own decoder layer, so the start-up check compares the two.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm

from ...models.architectures import LLAMA_LIKE
from ..kv_cache import KvCache
from ..networks import Network, Policy
from . import products, rows, small_batch
from .decoding import DecoderLayer
from .library import serves


def _linear_forward(layer: nn.Linear, original: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    """Run a linear layer with our kernel, where that is the faster."""
    if products.multiplies(input) and layer.weight.dtype is input.dtype:
        return products.Linear.apply(input, layer.weight, layer.bias)
    return original(input)


def _norm_forward(norm: Any, x: Tensor) -> Tensor:
    """Run an RMSNorm in one call."""
    if not serves(x):
        return rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)
    if torch.is_grad_enabled():
        return rows.Normalise.apply(x, norm.weight, norm.variance_epsilon)
    return rows.normalise(x, norm.weight, norm.variance_epsilon)


def _rotated(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    """Apply rotary positions to queries and keys, both [batch, tokens, heads, dim]."""
    if serves(q):
        rotate = rows.Rotate.apply if torch.is_grad_enabled() else rows.rotate
        return [rotate(x, cos, sin) for x in (q, k)]

    half = q.shape[3] // 2
    cos = cos.unsqueeze(2)
    signed_sin = torch.cat([-sin[..., :half], sin[..., half:]], -1).unsqueeze(2)
    return [(x * cos).addcmul_(x.roll(half, -1), signed_sin) for x in (q, k)]


def _gated(mlp: Any, x: Tensor) -> Tensor:
    """Run an MLP up to the input of its last projection."""
    gate = mlp.gate_proj(x)
    up = mlp.up_proj(x)
    if not serves(x) or mlp.config.hidden_act != "silu":
        return mlp.act_fn(gate) * up
    if torch.is_grad_enabled():
        return rows.SwiGluGate.apply(gate, up)
    return rows.gate(gate, up)


def _layer_forward(layer: Any, original: Callable[..., Tensor], window: int | None, x: Tensor, **kwargs: Any) -> Tensor:
    """Run a fused decoder layer. Each weight is used in its module's call, where ZeRO-3 gathers and LoRA adapts it."""
    our_attention = kwargs.get("rlhf_attention")
    if our_attention is None:
        return original(x, **kwargs)

    attention = layer.self_attn
    hidden = layer.input_layernorm(x)
    by_head = (*x.shape[:2], -1, attention.head_dim)
    q = attention.q_proj(hidden).view(by_head)
    k = attention.k_proj(hidden).view(by_head)
    v = attention.v_proj(hidden).view(by_head)
    if hasattr(attention, "q_norm"):
        q = attention.q_norm(q)
        k = attention.k_norm(k)
    cos, sin = kwargs["position_embeddings"]
    q, k = _rotated(q, k, cos, sin)

    attended = our_attention.attend(
        attention.layer_idx, q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), attention.scaling, window
    )
    x = x + attention.o_proj(attended.flatten(2))
    return x + layer.mlp.down_proj(_gated(layer.mlp, layer.post_attention_layernorm(x)))


def _decoding_forward(
    layer: Any, kernel_layer: DecoderLayer, original: Callable[..., Tensor], x: Tensor, **kwargs: Any
) -> Tensor:
    """Run a decoder layer as one kernel call if this is a decoding step, and as before otherwise."""
    cache = kwargs.get("rlhf_attention")
    if not isinstance(cache, KvCache):
        return original(x, **kwargs)

    keys_and_values = cache.layers[layer.self_attn.layer_idx]
    slots = cache.slots_in_window(_sliding_window(layer))
    return kernel_layer(x, kwargs["position_embeddings"], keys_and_values, cache.first, slots)


def _sliding_window(layer: Any) -> int | None:
    """Return a layer's sliding window. Mistral has it in its config, and the others on each attention module."""
    attention = layer.self_attn
    if attention.config.model_type == "mistral":
        return getattr(attention.config, "sliding_window", None)
    return getattr(attention, "sliding_window", None)


def _is_llama_like(model: Any) -> bool:
    is_built_in = type(model).__module__.startswith("transformers.models.")
    return is_built_in and model.config.model_type in LLAMA_LIKE


def use_in(network: Network) -> None:
    """Patch a network that stays on a CPU: any model gets our linear layers, and a Llama-like one the fused layers."""
    model = network.model
    is_llama_like = _is_llama_like(model)
    for module in model.modules():
        if type(module) is nn.Linear:
            module.forward = functools.partial(_linear_forward, module, module.forward)  # type: ignore[method-assign]
        elif is_llama_like and type(module).__name__.endswith("RMSNorm"):
            module.forward = functools.partial(_norm_forward, module)

    if is_llama_like:
        for layer in model.base_model.layers:
            layer.forward = functools.partial(_layer_forward, layer, layer.forward, _sliding_window(layer))


def pack_weights(policy: Policy) -> dict[Tensor, small_batch.PackedLinear]:
    """Pack a sampler's linear weights for decoding, if it can be done. Returns the packed layer of each weight.

    The original weights are emptied, but for one that is tied to the embedding.
    """
    if not (policy.packed and _is_llama_like(policy.model) and small_batch.can_pack(policy.head.weight)):
        return {}

    packed_layers: dict[Tensor, small_batch.PackedLinear] = {}
    embedding = policy.model.get_input_embeddings().weight
    for module in policy.modules():
        if isinstance(module, nn.Linear):
            packed_layers[module.weight] = small_batch.pack_linear(module)
            module.forward = packed_layers[module.weight]  # type: ignore[method-assign]
            if module.weight is not embedding:
                module.weight.data = module.weight.new_empty(0)

    for parameter in policy.parameters():
        parameter.data = parameter.data.clone()  # so that nothing keeps the model's files mapped

    matrices = {}
    for weight, packed_layer in packed_layers.items():
        if isinstance(packed_layer, small_batch.KernelLinear):
            matrices[weight] = packed_layer.matrix
    if matrices and policy.model.config.hidden_act == "silu":
        for layer in policy.model.base_model.layers:
            layer.forward = functools.partial(_decoding_forward, layer, DecoderLayer(layer, matrices), layer.forward)
    return packed_layers
