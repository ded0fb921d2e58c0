"""A whole decoder layer in one call, for one new token of each row of a KV cache."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .library import kernels
from .products import PackedMatrix


class DecoderLayer:
    """Runs a decoder layer as one kernel call. It holds the weights' addresses, so they must be updated in place."""

    def __init__(self, layer: Any, packed: dict[Tensor, PackedMatrix]) -> None:
        attention, mlp = layer.self_attn, layer.mlp
        linears = [getattr(attention, f"{name}_proj") for name in "qkvo"] + [mlp.gate_proj, mlp.up_proj, mlp.down_proj]
        norms = [layer.input_layernorm, layer.post_attention_layernorm]
        norms += [getattr(attention, name, None) for name in ("q_norm", "k_norm")]
        tensors = [x for linear in linears for x in (packed[linear.weight].numbers, linear.bias)]
        self.tensors = [None if x is None else x.detach() for x in (*tensors, *(n and n.weight for n in norms))]
        self.addresses = torch.tensor([0 if x is None else x.data_ptr() for x in self.tensors])
        self.hidden, self.dim = mlp.up_proj.in_features, attention.head_dim
        heads, self.key_heads = (linear.out_features // self.dim for linear in linears[:2])
        self.sizes = self.hidden, mlp.up_proj.out_features, heads, self.key_heads, self.dim
        self.settings = attention.scaling, layer.input_layernorm.variance_epsilon

    def __call__(
        self, x: Tensor, rotation: Sequence[Tensor], cache: Sequence[Tensor], firsts: Tensor, slots: range
    ) -> Tensor:
        rows, room = len(firsts), cache[0].shape[2]
        assert x.shape == (rows, 1, self.hidden) and rotation[0].shape == (rows, 1, self.dim)
        assert cache[0].shape == (rows, self.key_heads, room, self.dim) and slots.stop <= room
        out = torch.empty_like(x)
        places = firsts, slots.start, slots.stop, rows, room
        kernels["decode"](self.addresses, *self.sizes, *self.settings, x, *rotation, *cache, *places, out)
        return out
