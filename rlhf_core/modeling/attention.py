"""Attention over packed groups, plugged into stock `transformers` models through `AttentionInterface`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import AttentionInterface

from . import flash
from .blocks import Blocks
from .cpu import attention as cpu_attention
from .spans import Span

IMPLEMENTATION = "rlhf_packed"


class UnsupportedAttention(Exception):
    """The model's attention does something that the packed layout would leave out."""


class Attention(Protocol):
    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Compute a layer's attention from [batch, heads, tokens, dim] inputs, as [batch, tokens, heads, dim]."""


@dataclass
class PackedAttention:
    spans: Sequence[Span]
    positions: Tensor  # [tokens]
    #: The layer and the sliding window of each attention call so far, for the start-up check.
    calls: list[tuple[int, int | None]] = field(default_factory=list)

    @cached_property
    def _blocks(self) -> Blocks:
        return Blocks(self.spans, self.positions)

    @cached_property
    def _sequences(self) -> flash.FlashAttention:
        return flash.FlashAttention(self.spans, self.positions.device)

    @cached_property
    def _on_cpu(self) -> cpu_attention.CpuAttention:
        return cpu_attention.CpuAttention(self.spans)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        self.calls.append((layer, window))
        if cpu_attention.serves(q, k, v):
            return self._on_cpu.attend(q, k, v, scale, window)
        if flash.serves(q, k, v):
            return self._sequences.attend(q, k, v, scale, window)
        return self._blocks.attend(q, k, v, scale, window)


def _forward(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    sliding_window: int | None = None,
    rlhf_attention: Attention | None = None,
    **extras: Any,
) -> tuple[Tensor, None]:
    if rlhf_attention is None:
        raise UnsupportedAttention("its layers do not pass arguments on to attention")
    if extras.get("softcap"):
        raise UnsupportedAttention("it soft-caps attention scores")
    if attention_mask is not None or extras.get("s_aux") is not None or extras.get("position_bias") is not None:
        raise UnsupportedAttention("it adds its own terms to attention scores")
    layer = getattr(module, "layer_idx", None)
    if layer is None:
        raise UnsupportedAttention("its attention layers are not numbered")
    return rlhf_attention.attend(layer, query, key, value, scaling, sliding_window), None


AttentionInterface.register(IMPLEMENTATION, _forward)
