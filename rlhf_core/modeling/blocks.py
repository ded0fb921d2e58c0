"""Packed attention block by block, for any device and precision.

The row is cut into blocks that attend on their own, so cost and memory follow the length of a block and not that of
the row.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from .spans import Span, key_tokens

#: Short spans share a block of up to this many tokens under one dense mask, which saves kernel launches.
SMALL_BLOCK = 128


@dataclass(frozen=True)
class Block:
    """A run of tokens whose attention is computed in one call."""

    size: int
    #: The tokens that it attends to. Its own are the last.
    keys: Tensor
    #: [size, keys], for a block of several spans. None means plain causal order.
    visible: Tensor | None = None


def _make_block(spans: Sequence[Span], device: torch.device) -> Block:
    """Make the block of these consecutive spans."""
    size = spans[-1].tokens.stop - spans[0].tokens.start
    keys = torch.tensor(sorted(set(key_tokens(spans))))
    if len(spans) == 1:
        return Block(size, keys.to(device))

    span_masks = []
    for span in spans:
        is_key_of_span = torch.isin(keys, torch.tensor(key_tokens([span])))
        span_masks.append(is_key_of_span.expand(len(span.tokens), -1))
    visible = torch.cat(span_masks).tril(len(keys) - size)
    return Block(size, keys.to(device), visible.to(device))


def _cut_into_blocks(spans: Sequence[Span], device: torch.device) -> list[Block]:
    """Give each long span a block, and let short neighbours share one."""
    spans_by_block: list[list[Span]] = []
    block_start = 0
    for span in spans:
        if not spans_by_block or span.tokens.stop - block_start > SMALL_BLOCK:
            spans_by_block.append([])
            block_start = span.tokens.start
        spans_by_block[-1].append(span)
    return [_make_block(block_spans, device) for block_spans in spans_by_block]


def attend_on_device(q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Tensor | None) -> Tensor:
    """Attend on a GPU. With no mask, the kernels never build the causal bias, so memory is linear in length."""
    # The memory-efficient kernel, which serves fp32 and masks, has no grouped heads.
    queries_per_key = q.shape[1] // k.shape[1]
    k = k.repeat_interleave(queries_per_key, dim=1)
    v = v.repeat_interleave(queries_per_key, dim=1)

    if mask is None:
        mask = causal_lower_right(q.shape[2], k.shape[2])
    return scaled_dot_product_attention(q, k, v, mask, scale=scale)


def attend_block(q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Tensor | None) -> Tensor:
    """Compute one block's attention. With no mask, the queries are the last tokens of a causal sequence."""
    if not q.is_cpu:
        return attend_on_device(q, k, v, scale, mask)

    dtype = q.dtype
    if q.requires_grad or k.requires_grad or v.requires_grad:
        dtype = torch.float32  # the CPU kernel's backward pass is much slower in 16 bits

    query_count = q.shape[2]
    key_count = k.shape[2]
    if mask is None and query_count != key_count:
        mask = torch.ones(query_count, key_count, dtype=torch.bool).tril(key_count - query_count)

    out = scaled_dot_product_attention(
        q.to(dtype), k.to(dtype), v.to(dtype), mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )
    return out.to(q.dtype)


class Blocks:
    """Attention over a pack, or over a section of one, with one call of torch's attention for each block."""

    def __init__(self, spans: Sequence[Span], positions: Tensor) -> None:
        self.blocks = _cut_into_blocks(spans, positions.device)
        self.positions = positions
        self.key_tokens = torch.cat([block.keys for block in self.blocks])
        self.is_section = sum(block.size for block in self.blocks) < len(positions)

    def _mask(self, block: Block, window: int | None) -> Tensor | None:
        """Return a block's mask, narrowed to the sliding window if that hides any key."""
        if window is None or len(block.keys) <= window:
            return block.visible

        positions = self.positions[block.keys]
        distance = positions[-block.size :, None] - positions
        if block.visible is None:
            return (distance < window) & (distance >= 0)
        return (distance < window) & block.visible

    def _gather(self, x: Tensor) -> Tensor:
        """Lay keys or values out block by block. A prompt's are repeated for each block that attends to it."""
        return x.transpose(1, 2).index_select(1, self.key_tokens).transpose(1, 2)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Compute attention from [1, heads, tokens, dim] inputs, as [1, tokens, heads, dim]."""
        if self.is_section or len(self.key_tokens) > len(self.positions):
            k = self._gather(k)
            v = self._gather(v)

        # One split, because each slice would give the backward pass a zeroed copy of the whole row.
        key_counts = [len(block.keys) for block in self.blocks]
        queries = q.split([block.size for block in self.blocks], dim=2)
        keys = k.split(key_counts, dim=2)
        values = v.split(key_counts, dim=2)

        outputs = []
        for block, block_q, block_k, block_v in zip(self.blocks, queries, keys, values, strict=True):
            out = attend_block(block_q, block_k, block_v, scale, self._mask(block, window))
            outputs.append(out.transpose(1, 2))
        return torch.cat(outputs, dim=1)
