"""Mixes the sources of one kind of data by weight: how many rows each gives, and how often each row is trained on.

A weight never drops a row. A source that is smaller than its share repeats instead.
"""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from ..config.data import Source
from ..errors import InputError
from .selection import Hashes, Mask, sample

Weights = Sequence[float | None]

#: Weights that would use a row more often than this in one pass over the data are refused.
MAX_USES = 1000


def quotas(sizes: Sequence[int], weights: Weights, cap: int | None) -> list[int]:
    """Return how many distinct rows to take from each source: all of them, unless they are more than `cap`.

    The weights share out the cap, and what a small source cannot fill goes to the others. Sources of 100 and 10 rows
    with equal weights give 50 and 10 under a cap of 60.
    """
    shares = _shares(sizes, weights)
    total = min(sum(sizes), cap or sum(sizes))
    if not total:
        return [0] * len(sizes)

    if _fills_its_share(sizes, shares, total):
        exact = [total * share / sum(shares) for share in shares]
    else:
        exact = _share_out(sizes, shares, total)
    counts = [min(int(value), size) for value, size in zip(exact, sizes, strict=True)]

    # The rows that rounding down lost go to the sources that it took most from.
    missing = total - sum(counts)
    with_rows_left = [index for index, size in enumerate(sizes) if counts[index] < size]
    with_rows_left.sort(key=lambda index: counts[index] - exact[index])
    for index in with_rows_left[:missing]:
        counts[index] += 1
    return counts


def needs_repeats(sizes: Sequence[int], weights: Weights, total: int) -> bool:
    """Return whether a source is too small for its share of `total` rows."""
    return total > 0 and not _fills_its_share(sizes, _shares(sizes, weights), total)


def _shares(sizes: Sequence[int], weights: Weights) -> list[float]:
    """Return each source's relative share: its weight, or its size if no source has a weight."""
    if all(weight is None for weight in weights):
        return list(sizes)
    shares: list[float] = []
    for size, weight in zip(sizes, weights, strict=True):
        if size:
            shares.append(weight or 1.0)
        else:
            shares.append(0)
    return shares


def _fills_its_share(sizes: Sequence[int], shares: Sequence[float], total: int) -> bool:
    """Return whether every source has enough rows for its share of `total`, to the nearest row."""
    rows_per_share = min(size / share for size, share in zip(sizes, shares, strict=True) if share)
    return round(rows_per_share * sum(shares)) >= total


def _share_out(sizes: Sequence[int], shares: Sequence[float], total: int) -> list[float]:
    """Divide `total` by the shares, giving no source more than its size."""
    exact = [0.0] * len(sizes)
    waiting = [index for index, share in enumerate(shares) if share]
    waiting.sort(key=lambda index: sizes[index] / shares[index])  # the first to run out comes first
    for position, index in enumerate(waiting):
        shares_left = sum(shares[other] for other in waiting[position:])
        exact[index] = min(sizes[index], (total - sum(exact)) * shares[index] / shares_left)
    return exact


def uses_by_weight(
    sources: Sequence[Source], source_numbers: NDArray[np.uint64], row_hashes: Hashes, train: Mask
) -> NDArray[np.int64]:
    """Return how often one pass over the data uses each row, so that the sources' shares match their weights.

    Each training row is used at least once, and no other row is. Within a source the counts differ by at most one.
    """
    rows_by_source = [train & (source_numbers == number) for number in range(len(sources))]
    sizes = [int(rows.sum()) for rows in rows_by_source]
    shares = _shares(sizes, [source.weight for source in sources])
    uses = np.zeros(len(train), dtype=np.int64)

    # The source that is largest for its share is used once, and sets the total.
    rows_per_share = max((size / share for size, share in zip(sizes, shares, strict=True) if share), default=0)
    for source, rows, size, share in zip(sources, rows_by_source, sizes, shares, strict=True):
        if not size:
            continue
        wanted = rows_per_share * share
        if wanted > MAX_USES * size:
            raise InputError(
                f"For its share of the {source.kind} data, each of the {size:,} training rows of {source.path} would "
                f"be used {wanted / size:,.0f} times in an epoch, and the limit is {MAX_USES:,}. Lower its `weight`, "
                "or give the larger sources a `max_samples`."
            )
        passes, extra_rows = divmod(round(wanted), size)
        uses[rows] = passes
        uses += sample(row_hashes, rows, extra_rows)
    return uses
