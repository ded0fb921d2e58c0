"""Deduplication, sampling and the held-out split. All go by content hashes, not by a seed or the row order."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .rows import ParsedRow

Hashes = NDArray[np.uint64]
Mask = NDArray[np.bool_]

#: Below this many distinct prompts, a kind whose prompts repeat is split by row.
FEW_PROMPTS = 10


def _hash(text: str) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="replace"), digest_size=8).digest(), "big")


def hashes(example: ParsedRow) -> tuple[int, int, int]:
    """Hash an example three ways: the whole row, its prompt, and its prompt with the first answer.

    The prompt is the first thing that the user says, so that a conversation and each of its beginnings, under any
    system prompt and in any kind of data, land in one split. A pair and its chosen answer share the third hash.
    """
    if example.text is not None:
        whole = _hash(example.text)
        return whole, whole, whole
    opening = next((message for message in example.prompt if message["role"] == "user"), example.prompt[0])
    with_answer = ascii([example.prompt, example.answers[:1]])  # unlike repr, the same in every Unicode version
    return (
        _hash(with_answer + ascii([example.answers[1:], example.tools])),
        _hash(" ".join(opening["content"].split())),
        _hash("row" + with_answer),
    )


def first_occurrences(rows: Hashes, preferred: Mask) -> Mask:
    """Mask one of each set of equal rows: the first that is `preferred`, or else the first."""
    order = np.argsort(~preferred, kind="stable")
    mask = np.zeros(len(rows), dtype=bool)
    mask[order[np.unique(rows[order], return_index=True)[1]]] = True
    return mask


def leaks(prompts: Hashes, rows: Hashes, held_out: Mask) -> Mask:
    """Mask the other rows that have a held-out prompt. If all have one, the answer must match too."""
    shared = np.isin(prompts, prompts[held_out])
    if shared.all():
        shared = np.isin(rows, rows[held_out])
    return shared & ~held_out


def quotas(sizes: Sequence[int], weights: Sequence[float | None], cap: int | None) -> list[int]:
    """Rows to take from each source: as many as the weights allow with no row used twice, and `cap` at most."""
    weighted = any(weight is not None for weight in weights)
    shares = [(weight or 1.0) if weighted and size else size for size, weight in zip(sizes, weights, strict=True)]
    if not any(shares):
        return [0] * len(sizes)
    scale = min(size / share for size, share in zip(sizes, shares, strict=True) if share)
    total = min(round(scale * sum(shares)), cap or sum(sizes))
    exact = [total * share / sum(shares) for share in shares]
    counts = [min(int(value), size) for value, size in zip(exact, sizes, strict=True)]
    with_more = [index for index, size in enumerate(sizes) if counts[index] < size]
    for index in sorted(with_more, key=lambda index: counts[index] - exact[index])[: total - sum(counts)]:
        counts[index] += 1
    return counts


def sample(rows: Hashes, among: Mask, count: int) -> Mask:
    """Mask the `count` rows of `among` with the lowest hashes. A larger count keeps those of a smaller one."""
    numbers = np.flatnonzero(among)
    mask = np.zeros(len(rows), dtype=bool)
    mask[numbers[np.argsort(rows[numbers], kind="stable")[:count]]] = True
    return mask


@dataclass(frozen=True)
class Split:
    held_out: Mask
    distinct_prompts: int
    by_row: bool


def is_in_lowest_share(keys: Hashes, share: float) -> Mask:
    """Mask the hashes that lie in the lowest `share` of all possible ones."""
    return keys < np.uint64(min(int(share * 2**64), 2**64 - 1))


def split(prompts: Hashes, rows: Hashes, share: float) -> Split:
    """Hold out the prompts whose hash is in the lowest `share`."""
    distinct = len(np.unique(prompts))
    if not share or len(prompts) < 2:
        return Split(np.zeros(len(prompts), dtype=bool), distinct, by_row=False)
    by_row = distinct == 1 or (distinct < FEW_PROMPTS and len(prompts) > 2 * distinct)
    keys = rows if by_row else prompts
    if keys.min() == keys.max():
        keys = np.arange(len(keys), dtype=np.uint64) * np.uint64(2**64 // len(keys))
    held_out = is_in_lowest_share(keys, share)
    # Neither split of a tiny dataset stays empty: the key nearest to the border crosses it.
    if not held_out.any():
        held_out = keys == keys.min()
    if held_out.all():
        held_out = keys != keys.max()
    return Split(held_out, distinct, by_row)
