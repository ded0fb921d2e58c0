"""Attention over a whole pack in one call, and for one new token of each row of a KV cache.

Queries, keys and values come as [batch, heads, tokens, dim], and the result is [batch, tokens, heads, dim].
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from ..spans import Span
from . import library
from .library import kernels


def serves(q: Tensor, k: Tensor, v: Tensor) -> bool:
    is_even = k.shape == v.shape and q.shape[3] == k.shape[3] and q.shape[1] % k.shape[1] == 0
    return is_even and q.dtype is k.dtype is v.dtype and library.serves(q)


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, layout: tuple[Any, ...]) -> Tensor:
        ctx.save_for_backward(q, k, v)
        ctx.layout = layout
        out = torch.empty_like(q)
        kernels["attend"](q, k, v, *layout, out)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        results = torch.empty_like(q), torch.zeros(k.shape), torch.zeros(v.shape)
        kernels["attend_backward"](q, k, v, *ctx.layout, grads[0].contiguous(), *results)
        return *results, None


class CpuAttention:
    """Attention over a pack with the CPU kernel. Each span is a sequence whose keys are its context's and its own."""

    def __init__(self, spans: Sequence[Span]) -> None:
        keys = [len(span.context) + len(span.tokens) for span in spans]
        rows = zip(spans, accumulate(keys, initial=0), keys, strict=False)
        self.table = torch.tensor([[span.tokens.start, len(span.tokens), at, count] for span, at, count in rows])
        self.sources = torch.tensor([token for span in spans for token in (*span.context, *span.tokens)])
        self.tokens = spans[-1].tokens.stop

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        batch, heads, tokens, dim = q.shape
        assert batch == 1 and tokens == k.shape[2] == self.tokens
        layout = self.table, len(self.table), self.sources, heads, k.shape[1], dim, scale or dim**-0.5, window or 0
        return _Attend.apply(*(x.transpose(1, 2).contiguous() for x in (q, k, v)), layout)


def attend_cached(
    q: Tensor, k: Tensor, v: Tensor, cache: Sequence[Tensor], firsts: Tensor, slots: range, scale: float | None
) -> Tensor:
    """Store `k` and `v` in the last of `slots`, and attend over `slots`, skipping those before each row's first."""
    rows, key_heads, room, dim = cache[0].shape
    assert k.shape == (rows, key_heads, 1, dim) and len(firsts) == len(q) == rows and slots.stop <= room
    heads = q.shape[1]
    out = q.new_empty(rows, 1, heads, dim)
    sizes = slots.start, slots.stop, rows, heads, key_heads, room, dim
    q, k, v = q.contiguous(), k.contiguous(), v.contiguous()
    kernels["attend_cached"](q, k, v, *cache, firsts, *sizes, scale or dim**-0.5, out)
    return out
