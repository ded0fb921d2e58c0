"""A whole decoder layer in one kernel call, for one new token of each row of a KV cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .library import kernels
from .products import PackedMatrix


def _layer_tensors(layer: Any, packed: dict[Tensor, PackedMatrix]) -> list[Tensor | None]:
    """List a layer's weights in the order that the kernel expects. None stands for a missing bias or norm."""
    attention = layer.self_attn
    mlp = layer.mlp
    tensors: list[Tensor | None] = []

    projections = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
    for linear in [*projections, mlp.gate_proj, mlp.up_proj, mlp.down_proj]:
        tensors.append(packed[linear.weight].numbers)
        tensors.append(linear.bias)

    tensors.append(layer.input_layernorm.weight)
    tensors.append(layer.post_attention_layernorm.weight)
    for name in ("q_norm", "k_norm"):
        norm = getattr(attention, name, None)
        tensors.append(None if norm is None else norm.weight)
    return tensors


class DecoderLayer:
    """Runs a decoder layer as one kernel call. It holds the weights' addresses, so they must be updated in place."""

    def __init__(self, layer: Any, packed: dict[Tensor, PackedMatrix]) -> None:
        #: They keep the memory at the addresses alive.
        self.tensors = []
        addresses = []
        for tensor in _layer_tensors(layer, packed):
            if tensor is None:
                addresses.append(0)
            else:
                self.tensors.append(tensor.detach())
                addresses.append(tensor.data_ptr())
        self.addresses = torch.tensor(addresses)

        attention = layer.self_attn
        self.hidden = layer.mlp.up_proj.in_features
        self.dim = attention.head_dim
        self.key_heads = attention.k_proj.out_features // self.dim
        heads = attention.q_proj.out_features // self.dim
        self.sizes = (self.hidden, layer.mlp.up_proj.out_features, heads, self.key_heads, self.dim)
        self.scale = attention.scaling
        self.epsilon = layer.input_layernorm.variance_epsilon

    def __call__(
        self, x: Tensor, rotation: Sequence[Tensor], cache: Sequence[Tensor], first_slots: Tensor, slots: range
    ) -> Tensor:
        """Return the layer's output for `x`, [rows, 1, hidden]. The new keys and values go into the last of `slots`."""
        cos, sin = rotation
        keys, values = cache
        rows = len(first_slots)
        capacity = keys.shape[2]
        assert x.shape == (rows, 1, self.hidden) and cos.shape == (rows, 1, self.dim)
        assert keys.shape == (rows, self.key_heads, capacity, self.dim) and slots.stop <= capacity

        out = torch.empty_like(x)
        layer_arguments = (self.addresses, *self.sizes, self.scale, self.epsilon)
        cache_arguments = (keys, values, first_slots, slots.start, slots.stop, rows, capacity)
        kernels["decode"](*layer_arguments, x, cos, sin, *cache_arguments, out)
        return out
