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

from .spans import Span

#: Short spans share a block of up to this many tokens under one dense mask, which saves kernel launches.
SMALL_BLOCK = 128


@dataclass(frozen=True)
class Block:
    """A run of tokens that attend together. They are the last of its keys."""

    size: int
    keys: Tensor
    #: [size, keys], for a block of several spans. None means plain causal order.
    visible: Tensor | None = None


def _block(spans: Sequence[Span], device: torch.device) -> Block:
    tokens = range(spans[0].tokens.start, spans[-1].tokens.stop)
    keys = torch.tensor(sorted({*tokens, *(token for span in spans for token in span.context)}))
    if len(spans) == 1:
        return Block(len(tokens), keys.to(device))
    seen = [torch.isin(keys, torch.tensor([*s.context, *s.tokens])).expand(len(s.tokens), -1) for s in spans]
    return Block(len(tokens), keys.to(device), torch.cat(seen).tril(len(keys) - len(tokens)).to(device))


def _cut(spans: Sequence[Span], device: torch.device) -> list[Block]:
    runs: list[list[Span]] = []
    for span in spans:
        if not runs or span.tokens.stop - runs[-1][0].tokens.start > SMALL_BLOCK:
            runs.append([])
        runs[-1].append(span)
    return [_block(run, device) for run in runs]


def attend_on_device(q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Tensor | None) -> Tensor:
    """Attend on a GPU. With no mask, the kernels never build the causal bias, so memory is linear in length."""
    # The memory-efficient kernel, which serves fp32 and masks, has no grouped heads.
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], dim=1) for x in (k, v))
    bias = causal_lower_right(q.shape[2], k.shape[2]) if mask is None else mask
    return scaled_dot_product_attention(q, k, v, bias, scale=scale)


def attend_block(q: Tensor, k: Tensor, v: Tensor, scale: float | None, mask: Tensor | None) -> Tensor:
    """Compute one block's attention. With no mask, the queries are the last tokens of a causal sequence."""
    if not q.is_cpu:
        return attend_on_device(q, k, v, scale, mask)
    # The CPU kernel's backward pass is much slower in 16 bits than in 32.
    dtype = torch.float32 if q.requires_grad or k.requires_grad or v.requires_grad else q.dtype
    if mask is None and q.shape[2] != k.shape[2]:
        mask = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(k.shape[2] - q.shape[2])
    out = scaled_dot_product_attention(
        q.to(dtype), k.to(dtype), v.to(dtype), mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )
    return out.to(q.dtype)


class Blocks:
    def __init__(self, spans: Sequence[Span], positions: Tensor) -> None:
        self.blocks, self.positions = _cut(spans, positions.device), positions
        self.sources = torch.cat([block.keys for block in self.blocks])

    def _mask(self, block: Block, window: int | None) -> Tensor | None:
        if window is None or len(block.keys) <= window:
            return block.visible
        positions = self.positions[block.keys]
        distance = positions[-block.size :, None] - positions
        return (distance < window) & (distance >= 0 if block.visible is None else block.visible)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        if len(self.sources) > len(self.positions):
            k, v = (x.transpose(1, 2).index_select(1, self.sources).transpose(1, 2) for x in (k, v))
        # One split, because each slice would give the backward pass a zeroed copy of the whole row.
        queries = q.split([block.size for block in self.blocks], dim=2)
        keys, values = (x.split([len(block.keys) for block in self.blocks], dim=2) for x in (k, v))
        masks = (self._mask(block, window) for block in self.blocks)
        parts = zip(queries, keys, values, masks, strict=True)
        return torch.cat([attend_block(q, k, v, scale, mask).transpose(1, 2) for q, k, v, mask in parts], dim=1)
