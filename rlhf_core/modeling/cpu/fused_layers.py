"""A model's layers in fewer calls and passes, on a CPU: in bf16 through our kernels, and for sampling in any precision.

The plain layout keeps the model's own decoder layer, so the start-up check compares the two.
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


def _linear(layer: nn.Linear, own: Callable[[Tensor], Tensor], input: Tensor) -> Tensor:
    if not (products.multiplies(input) and layer.weight.dtype is input.dtype):
        return own(input)
    return products.Linear.apply(input, layer.weight, layer.bias)


def _normalised(norm: Any, x: Tensor) -> Tensor:
    if not serves(x):
        return rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)
    return (rows.Normalise.apply if torch.is_grad_enabled() else rows.normalise)(x, norm.weight, norm.variance_epsilon)


def _rotated(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> list[Tensor]:
    if serves(q):
        return [(rows.Rotate.apply if torch.is_grad_enabled() else rows.rotate)(x, cos, sin) for x in (q, k)]
    half = q.shape[3] // 2
    cos, sin = cos.unsqueeze(2), torch.cat([-sin[..., :half], sin[..., half:]], -1).unsqueeze(2)
    return [(x * cos).addcmul_(x.roll(half, -1), sin) for x in (q, k)]


def _gated(mlp: Any, x: Tensor) -> Tensor:
    gate, up = mlp.gate_proj(x), mlp.up_proj(x)
    if not (serves(x) and mlp.config.hidden_act == "silu"):
        return mlp.act_fn(gate) * up
    return (rows.SwiGluGate.apply if torch.is_grad_enabled() else rows.gate)(gate, up)


def _forward(layer: Any, own: Callable[..., Tensor], window: int | None, x: Tensor, **given: Any) -> Tensor:
    """Run a fused decoder layer. Each weight is used in its module's call, where ZeRO-3 gathers and LoRA adapts it."""
    if (packed := given.get("rlhf_attention")) is None:
        return own(x, **given)
    attention, mlp = layer.self_attn, layer.mlp
    hidden = layer.input_layernorm(x)
    shape = (*x.shape[:2], -1, attention.head_dim)
    q, k, v = (part(hidden).view(shape) for part in (attention.q_proj, attention.k_proj, attention.v_proj))
    if "q_norm" in attention._modules:
        q, k = attention.q_norm(q), attention.k_norm(k)
    q, k = _rotated(q, k, *given["position_embeddings"])
    mixed = packed.attend(attention.layer_idx, *(part.transpose(1, 2) for part in (q, k, v)), attention.scaling, window)
    x = x + attention.o_proj(mixed.flatten(2))
    return x + mlp.down_proj(_gated(mlp, layer.post_attention_layernorm(x)))


def _decode(layer: Any, whole: DecoderLayer, own: Callable[..., Tensor], x: Tensor, **given: Any) -> Tensor:
    if not isinstance(cache := given.get("rlhf_attention"), KvCache):
        return own(x, **given)
    stored = cache.layers[layer.self_attn.layer_idx]
    return whole(x, given["position_embeddings"], stored, cache.first, cache.seen(_window(layer)))


def _window(layer: Any) -> int | None:
    attention = layer.self_attn
    return getattr(attention.config if attention.config.model_type == "mistral" else attention, "sliding_window", None)


def _is_llama_like(model: Any) -> bool:
    return type(model).__module__.startswith("transformers.models.") and model.config.model_type in LLAMA_LIKE


def use_in(network: Network) -> None:
    """Patch a network that stays on a CPU: any model gets our linear layers, and a Llama-like one the fused layers."""
    model = network.model
    for module in model.modules():
        if type(module) is nn.Linear:
            module.forward = functools.partial(_linear, module, module.forward)  # type: ignore[method-assign]
        elif type(module).__name__.endswith("RMSNorm") and _is_llama_like(model):
            module.forward = functools.partial(_normalised, module)
    if _is_llama_like(model):
        for layer in model.base_model.layers:
            layer.forward = functools.partial(_forward, layer, layer.forward, _window(layer))


def arrange_weights(policy: Policy) -> dict[Tensor, small_batch.Arranged]:
    """Pack the linear weights for decoding, and map each to its new layer. All but a tied embedding are emptied."""
    if not (policy.packed and _is_llama_like(policy.model) and small_batch.can_arrange(policy.head.weight)):
        return {}
    arranged: dict[Tensor, small_batch.Arranged] = {}
    for layer in policy.modules():
        if isinstance(layer, nn.Linear):
            layer.forward = arranged[layer.weight] = small_batch.arranged(layer)  # type: ignore[method-assign]
            if layer.weight is not policy.model.get_input_embeddings().weight:
                layer.weight.data = layer.weight.new_empty(0)
    for parameter in policy.parameters():
        parameter.data = parameter.data.clone()  # so that nothing keeps the model's files mapped
    packed = {weight: each.packed for weight, each in arranged.items() if isinstance(each, small_batch.KernelLinear)}
    if packed and policy.model.config.hidden_act == "silu":
        for block in policy.model.base_model.layers:
            block.forward = functools.partial(_decode, block, DecoderLayer(block, packed), block.forward)
    return arranged
