"""Attention over packed groups, plugged into stock `transformers` models through `AttentionInterface`.

A model that is set to `IMPLEMENTATION` is called with an `Attention` object as `rlhf_attention`. Its layers pass that
on, and it computes their attention.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers import AttentionInterface

from ..runtime.patches.transformers_internals import attention_implementation
from . import flash
from .blocks import Blocks
from .cpu import attention as cpu_attention
from .spans import Span, cut_into_sections

IMPLEMENTATION = "rlhf_packed"


class UnsupportedAttention(Exception):
    """The model's attention does something that the packed layout would leave out."""


class Attention(Protocol):
    """Computes the attention of every layer in one forward pass."""

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Compute a layer's attention from [batch, heads, tokens, dim] inputs, as [batch, tokens, heads, dim]."""


@dataclass
class _Section:
    """Consecutive spans of a pack, whose keys are gathered together."""

    spans: Sequence[Span]
    positions: Tensor  # [the pack's tokens]

    @property
    def size(self) -> int:
        return self.spans[-1].tokens.stop - self.spans[0].tokens.start

    @cached_property
    def _flash_kernel(self) -> flash.FlashAttention:
        return flash.FlashAttention(self.spans, self.positions.device, is_section=self.size < len(self.positions))

    @cached_property
    def _blocks(self) -> Blocks:
        return Blocks(self.spans, self.positions)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None, fast: bool) -> Tensor:
        """Attend from the section's queries to the whole pack's keys and values. `fast` takes the flash kernel."""
        kernel = self._flash_kernel if fast else self._blocks
        return kernel.attend(q, k, v, scale, window)


@dataclass
class PackedAttention:
    """Attention over one pack, with the fastest kernel that can take its inputs.

    Each span gets a copy of its context's keys and values. Many branches on a long context would fill the memory with
    those, so such a pack attends one section at a time, and the backward pass computes each section again. The CPU
    kernel holds only the keys of the span that it is at.
    """

    spans: Sequence[Span]
    positions: Tensor  # [tokens]
    has_branches: bool = False
    #: The layer and the sliding window of each attention call so far, for the start-up check.
    calls: list[tuple[int, int | None]] = field(default_factory=list)

    @cached_property
    def _cpu_kernel(self) -> cpu_attention.CpuAttention:
        return cpu_attention.CpuAttention(self.spans)

    @cached_property
    def _sections(self) -> list[_Section]:
        if not self.has_branches:
            return [_Section(self.spans, self.positions)]
        return [_Section(spans, self.positions) for spans in cut_into_sections(self.spans)]

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Compute a layer's attention, as `Attention.attend` describes."""
        self.calls.append((layer, window))
        if cpu_attention.serves(q, k, v):
            return self._cpu_kernel.attend(q, k, v, scale, window)

        fast = flash.serves(q, k, v)
        if len(self._sections) == 1:
            return self._sections[0].attend(q, k, v, scale, window, fast)

        queries = q.split([section.size for section in self._sections], dim=2)
        outputs = []
        for section, section_q in zip(self._sections, queries, strict=True):
            arguments = (section_q, k, v, scale, window, fast)
            outputs.append(checkpoint(section.attend, *arguments, use_reentrant=False, preserve_rng_state=False))
        return torch.cat(outputs, dim=1)


def padded_implementation(config: Any) -> str:
    """Return the attention implementation of `transformers` that a model uses for padded batches."""
    # Only the eager implementation applies an attention soft-cap.
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        return "eager"
    return attention_implementation(config)


def _attention_forward(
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
    """Hand a layer's attention call to `rlhf_attention`, unless the layer asks for something that it cannot do."""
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


AttentionInterface.register(IMPLEMENTATION, _attention_forward)
