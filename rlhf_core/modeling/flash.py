"""Packed attention as one call of the variable-length flash kernel, for 16-bit numbers on a GPU."""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor
from torch.backends.cuda import SDPAParams, can_use_flash_attention

from .spans import Span


def serves(q: Tensor, k: Tensor, v: Tensor) -> bool:
    # torch's own check allows any head size, because its fixed-length call pads the heads.
    return q.is_cuda and q.shape[3] % 8 == 0 and can_use_flash_attention(SDPAParams(q, k, v, None, 0.0, False, True))


class FlashAttention:
    """Attention over a pack with the flash kernel. Each span is a sequence whose keys are its context's and its own."""

    def __init__(self, spans: Sequence[Span], device: torch.device) -> None:
        queries = [len(span.tokens) for span in spans]
        keys = [len(span.context) + len(span.tokens) for span in spans]
        self.longest = max(queries), max(keys)
        self.bounds = [torch.tensor([0, *accumulate(x)], dtype=torch.int32, device=device) for x in (queries, keys)]
        sources = (token for span in spans for token in (*span.context, *span.tokens))
        self.sources = None if queries == keys else torch.tensor(list(sources), device=device)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        q, k, v = (x.squeeze(0).transpose(0, 1) for x in (q, k, v))
        if self.sources is not None:
            k, v = (x.index_select(0, self.sources) for x in (k, v))
        sliding = {} if window is None else {"window_size_left": window - 1, "window_size_right": 0}
        # The kernel lines the queries up with the last keys. `varlen_attn` wraps it, in a way that changes by release.
        out, *_ = torch.ops.aten._flash_attention_forward(
            q, k, v, *self.bounds, *self.longest, 0.0, True, False, scale=scale, **sliding
        )
        return out.unsqueeze(0)
