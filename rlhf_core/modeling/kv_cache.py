"""The built-in sampler's keys and values, and attention to them for one new token of each row."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from .cpu import attention as cpu_attention


def _attend_on_cpu(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float | None) -> Tensor:
    """Attend by plain matrix products. For a few queries and keys stored by column, it is twice as fast as torch's."""
    scale = scale or q.shape[3] ** -0.5
    scores = torch.baddbmm(q.new_empty(()), q.flatten(0, 1), k.flatten(0, 1).mT, beta=0, alpha=scale)
    weights = scores.unflatten(0, q.shape[:2]).where(visible, -torch.inf).softmax(-1)
    return weights.flatten(0, 1) @ v.flatten(0, 1)


class KvCache:
    """Keys and values as [rows, heads, slots, dim]. Prompts end at one slot, so that all rows write to the next."""

    def __init__(self, prompt_lengths: Tensor, new_tokens: int) -> None:
        self.end = int(prompt_lengths.max())
        self.slots = self.end + new_tokens
        self.first = self.end - prompt_lengths  # [rows] the slot of each row's first token
        self.layers: dict[int, list[Tensor]] = {}

    def _allocate(self, k: Tensor, v: Tensor) -> list[Tensor]:
        shapes = [(len(self.first), x.shape[1], self.slots, x.shape[3]) for x in (k, v)]
        if cpu_attention.serves(k, k, v):  # it reads no slot before a row's first
            return [k.new_empty(shape) for shape in shapes]
        keys, values = k.new_zeros(shapes[0]), v.new_zeros(shapes[1])
        return [keys.view_as(keys.mT).mT if keys.is_cpu else keys, values]

    def store_prompts(self, layer: int, k: Tensor, v: Tensor, rows: Tensor, slots: Tensor, sources: Tensor) -> None:
        if layer not in self.layers:
            self.layers[layer] = self._allocate(k, v)
        for cache, new in zip(self.layers[layer], (k, v), strict=True):
            cache[rows, :, slots] = new[0].transpose(0, 1)[sources]

    def keep(self, rows: Tensor) -> None:
        self.first = self.first[rows]
        for pair in self.layers.values():
            for index, cache in enumerate(pair):
                cache[: len(rows), :, : self.end] = cache[rows, :, : self.end]
                pair[index] = cache[: len(rows)]

    def open_slot(self) -> Tensor:
        """Make room for one more token of each row, and return those tokens' positions."""
        self.end += 1
        self.start = int(self.first.min())
        slots = torch.arange(self.start, self.end, device=self.first.device)
        self.visible = (slots >= self.first[:, None])[:, None, None]
        return (self.end - 1 - self.first)[:, None]

    def seen(self, window: int | None) -> range:
        return range(max(self.start, self.end - window) if window else self.start, self.end)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        keys, values = self.layers[layer]
        if cpu_attention.serves(q, k, v):
            return cpu_attention.attend_cached(q, k, v, (keys, values), self.first, self.seen(window), scale)
        start = self.seen(window).start
        keys[:, :, self.end - 1], values[:, :, self.end - 1] = k[:, :, 0], v[:, :, 0]
        # The query heads that share a key head act as that head's queries, so the cache is read once.
        out = (_attend_on_cpu if q.is_cpu else scaled_dot_product_attention)(
            q.reshape(len(q), k.shape[1], -1, q.shape[3]),
            keys[:, :, start : self.end],
            values[:, :, start : self.end],
            self.visible[..., start - self.start :],
            scale=scale,
        )
        return out.reshape(len(q), 1, q.shape[1], -1)
