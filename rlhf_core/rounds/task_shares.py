"""Divides prompts among tasks: by weight for training, and evenly for validation and evaluation."""

import heapq
import math
from collections import Counter
from collections.abc import Mapping
from fractions import Fraction

HALF = Fraction(1, 2)


class TaskOrder:
    """An endless sequence of task names, in which each task keeps close to its weight's share of every stretch.

    A task's turn number k falls at the time (k + 1/2) / share, and the sequence lists all turns by time. This is the
    Sainte-Laguë method of allotting seats. Any part of the sequence can be computed without the parts before it.
    """

    def __init__(self, weights: Mapping[str, float]) -> None:
        exact = {name: Fraction(str(weight)) for name, weight in weights.items() if weight > 0}
        total = sum(exact.values())
        #: The share of each task whose weight is above 0. Fractions break ties alike at any position.
        self.shares = {name: weight / total for name, weight in exact.items()}

    def counts(self, length: int) -> Counter[str]:
        """Count each task's turns among the first `length` of the sequence."""
        # Rounding adds at most half a turn for each task, so no more than `length` turns lie before this time.
        time = max(0, length - len(self.shares))
        counts = Counter({name: math.ceil(time * share - HALF) for name, share in self.shares.items()})
        counts.update(self._following(counts, length - counts.total()))
        return counts

    def names(self, start: int, length: int) -> list[str]:
        """Return `length` names of the sequence, from position `start` on."""
        return self._following(self.counts(start), length)

    def _following(self, counts: Mapping[str, int], length: int) -> list[str]:
        """Return the `length` names that come after each task has had so many turns."""
        turns = [((counts[name] + HALF) / share, name) for name, share in self.shares.items()]
        heapq.heapify(turns)
        names = []
        for _ in range(length):
            time, name = turns[0]
            names.append(name)
            heapq.heapreplace(turns, (time + 1 / self.shares[name], name))
        return names


def even_counts(available: Mapping[str, int], total: int) -> dict[str, int]:
    """Divide `total` prompts evenly among tasks that have so many available. What a small task lacks goes to the rest.

    Each task that has a prompt gets at least one, even where `total` is less than the number of tasks.
    """
    smallest_first = sorted(available, key=lambda name: (available[name], name))
    counts = {}
    left = total
    for place, name in enumerate(smallest_first):
        share = max(1, left // (len(available) - place))
        counts[name] = min(available[name], share, total)
        left -= counts[name]
    return counts
