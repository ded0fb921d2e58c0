"""The KV cache of the built-in sampler's batches, and attention to it for one new token of each row."""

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
    """Each layer's keys and values, as [rows, heads, slots, dim].

    The prompts are aligned so that they end at the same slot. All rows then write each new token to the same slot.
    """

    def __init__(self, prompt_lengths: Tensor, new_tokens: int) -> None:
        #: One past the last slot in use.
        self.end = int(prompt_lengths.max())
        self.slots = self.end + new_tokens
        #: [rows] the slot of each row's first token.
        self.first = self.end - prompt_lengths
        self.layers: dict[int, list[Tensor]] = {}

    def _allocate(self, k: Tensor, v: Tensor) -> list[Tensor]:
        """Make one layer's keys and values, with the heads and sizes of these."""
        rows = len(self.first)
        key_shape = (rows, k.shape[1], self.slots, k.shape[3])
        value_shape = (rows, v.shape[1], self.slots, v.shape[3])
        if cpu_attention.serves(k, k, v):  # it reads no slot before a row's first, so those need no zeros
            return [k.new_empty(key_shape), k.new_empty(value_shape)]

        keys = k.new_zeros(key_shape)
        if keys.is_cpu:
            keys = keys.view_as(keys.mT).mT  # stored by column, for `_attend_on_cpu`
        return [keys, v.new_zeros(value_shape)]

    def store_prompts(self, layer: int, k: Tensor, v: Tensor, rows: Tensor, slots: Tensor, sources: Tensor) -> None:
        """Copy the keys and values of a pack's tokens `sources` to these rows and slots."""
        if layer not in self.layers:
            self.layers[layer] = self._allocate(k, v)
        for cache, new in zip(self.layers[layer], (k, v), strict=True):
            cache[rows, :, slots] = new[0].transpose(0, 1)[sources]

    def keep(self, rows: Tensor) -> None:
        """Drop all rows but these, which move to the front of the same memory."""
        self.first = self.first[rows]
        for keys_and_values in self.layers.values():
            for index, cache in enumerate(keys_and_values):
                cache[: len(rows), :, : self.end] = cache[rows, :, : self.end]
                keys_and_values[index] = cache[: len(rows)]

    def open_slot(self) -> Tensor:
        """Make room for one more token of each row, and return those tokens' positions."""
        self.end += 1
        self.start = int(self.first.min())
        slots = torch.arange(self.start, self.end, device=self.first.device)
        self.visible = (slots >= self.first[:, None])[:, None, None]
        return (self.end - 1 - self.first)[:, None]

    def slots_in_window(self, window: int | None) -> range:
        """Return the slots that the newest tokens attend to."""
        if not window:
            return range(self.start, self.end)
        return range(max(self.start, self.end - window), self.end)

    def attend(self, layer: int, q: Tensor, k: Tensor, v: Tensor, scale: float | None, window: int | None) -> Tensor:
        """Store each row's new key and value, and compute the new tokens' attention."""
        keys, values = self.layers[layer]
        slots = self.slots_in_window(window)
        if cpu_attention.serves(q, k, v):
            return cpu_attention.attend_cached(q, k, v, (keys, values), self.first, slots, scale)

        keys[:, :, self.end - 1] = k[:, :, 0]
        values[:, :, self.end - 1] = v[:, :, 0]

        # The query heads that share a key head act as that head's queries, so the cache is read once.
        grouped_q = q.reshape(len(q), k.shape[1], -1, q.shape[3])
        keys = keys[:, :, slots.start : self.end]
        values = values[:, :, slots.start : self.end]
        visible = self.visible[..., slots.start - self.start :]
        if q.is_cpu:
            out = _attend_on_cpu(grouped_q, keys, values, visible, scale)
        else:
            out = scaled_dot_product_attention(grouped_q, keys, values, visible, scale=scale)
        return out.reshape(len(q), 1, q.shape[1], -1)
