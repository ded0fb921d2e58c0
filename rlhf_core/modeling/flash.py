"""Packed attention as one call of the variable-length flash kernel, for 16-bit numbers on a GPU."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from ..runtime.patches.torch_internals import causal_flash_attention
from .spans import Span, key_tokens


def serves(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Check whether the flash kernel can take these inputs."""
    # torch's own check allows any head size, because its fixed-length call pads the heads.
    if not q.is_cuda or q.shape[3] % 8 != 0:
        return False
    return can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, False, True))


def _bounds(lengths: list[int], device: torch.device) -> Tensor:
    """Return where each sequence starts, and where the last one ends."""
    return torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)


class FlashAttention:
    """Attention over a pack, or over a section of one, with the flash kernel. Each span is one of its sequences."""

    def __init__(self, spans: Sequence[Span], device: torch.device, is_section: bool = False) -> None:
        query_counts = [len(span.tokens) for span in spans]
        key_counts = [span.key_count for span in spans]
        self.most_queries = max(query_counts)
        self.most_keys = max(key_counts)
        self.query_bounds = _bounds(query_counts, device)
        self.key_bounds = _bounds(key_counts, device)

        #: The token that each key comes from. None if they are the pack's tokens, in order.
        self.key_tokens: Tensor | None = None
        if is_section or query_counts != key_counts:
            self.key_tokens = torch.tensor(key_tokens(spans), device=device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Compute attention from [1, heads, tokens, dim] inputs, as [1, tokens, heads, dim]."""
        q = q.squeeze(0).transpose(0, 1)
        k = k.squeeze(0).transpose(0, 1)
        v = v.squeeze(0).transpose(0, 1)
        if self.key_tokens is not None:
            k = k.index_select(0, self.key_tokens)
            v = v.index_select(0, self.key_tokens)

        out = causal_flash_attention(
            q, k, v, self.query_bounds, self.key_bounds, self.most_queries, self.most_keys, scale, window
        )
        return out.unsqueeze(0)
