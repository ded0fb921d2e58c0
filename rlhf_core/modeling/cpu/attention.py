"""The CPU kernels of attention: over a whole pack in one call, and for one new token of each row of a KV cache.

Queries, keys and values come as [batch, heads, tokens, dim], and the result is [batch, tokens, heads, dim].
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..spans import Span, key_tokens
from . import library
from .library import kernels


def serves(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Check whether the kernels can take these inputs."""
    shapes_fit = k.shape == v.shape and q.shape[3] == k.shape[3] and q.shape[1] % k.shape[1] == 0
    return shapes_fit and q.dtype is k.dtype is v.dtype and library.serves(q)


class _Attend(torch.autograd.Function):
    """Attention over a pack, on [1, tokens, heads, dim] inputs. `layout` holds both kernels' other arguments."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, layout: tuple[Any, ...]) -> Tensor:
        """Compute the attention, and keep only the inputs."""
        ctx.save_for_backward(q, k, v)
        ctx.layout = layout
        out = torch.empty_like(q)
        kernels["attend"](q, k, v, *layout, out)
        return out

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Return the inputs' gradients. Those of the keys and values are added up in fp32."""
        q, k, v = ctx.saved_tensors
        grad_q = torch.empty_like(q)
        grad_k = torch.zeros(k.shape)
        grad_v = torch.zeros(v.shape)
        kernels["attend_backward"](q, k, v, *ctx.layout, grads[0].contiguous(), grad_q, grad_k, grad_v)
        return grad_q, grad_k, grad_v, None


class CpuAttention:
    """Attention over a pack with the CPU kernel. Each span is one of the kernel's sequences."""

    def __init__(self, spans: Sequence[Span]) -> None:
        rows = []
        first_key = 0
        for span in spans:
            rows.append([span.tokens.start, len(span.tokens), first_key, span.key_count])
            first_key += span.key_count

        #: For each span: its first query, its number of queries, its start in `key_tokens`, and its number of keys.
        self.table = torch.tensor(rows)
        self.key_tokens = torch.tensor(key_tokens(spans))
        self.tokens = spans[-1].tokens.stop

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Compute one layer's attention."""
        batch, heads, tokens, dim = q.shape
        assert batch == 1 and tokens == k.shape[2] == self.tokens
        key_heads = k.shape[1]
        layout = (self.table, len(self.table), self.key_tokens, heads, key_heads, dim, scale or dim**-0.5, window or 0)

        q = q.transpose(1, 2).contiguous()
        k = k.transpose(1, 2).contiguous()
        v = v.transpose(1, 2).contiguous()
        return _Attend.apply(q, k, v, layout)


def attend_cached(
    q: Tensor, k: Tensor, v: Tensor, cache: Sequence[Tensor], first_slots: Tensor, slots: range, scale: float | None
) -> Tensor:
    """Store `k` and `v` in the last of `slots`, and attend over `slots`, skipping those before each row's first."""
    keys, values = cache
    rows, key_heads, capacity, dim = keys.shape
    assert k.shape == (rows, key_heads, 1, dim) and len(first_slots) == len(q) == rows and slots.stop <= capacity

    heads = q.shape[1]
    out = q.new_empty(rows, 1, heads, dim)
    inputs = (q.contiguous(), k.contiguous(), v.contiguous())
    sizes = (rows, heads, key_heads, capacity, dim)
    scale = scale or dim**-0.5
    kernels["attend_cached"](*inputs, keys, values, first_slots, slots.start, slots.stop, *sizes, scale, out)
    return out
