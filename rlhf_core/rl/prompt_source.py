"""Chooses the rows of each RL batch: the tasks by their weights, and each task's rows in a shuffled order.

The choice follows from the seed and the step alone. `curriculum.py` has the source that also reads rewards.
"""

import functools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..rounds.prompts import training_rows
from ..rounds.task_shares import TaskOrder
from ..storage.samples import Outcome


@dataclass(frozen=True)
class Draw:
    """One prompt of a batch."""

    task: str
    #: Its index in the training split.
    row: int
    #: Whether a curriculum chose it for its earlier rewards. The other prompts are a fair sample of their task.
    is_revisit: bool = False


class RowStream:
    """An endless sequence of one task's rows, which are shuffled anew for each pass."""

    def __init__(self, rows: np.ndarray, seed: Sequence[int]) -> None:
        self.rows = rows
        self.seed = seed
        # Each task keeps its own orders, since shuffling millions of rows is too slow to repeat in every step.
        self._order = functools.lru_cache(maxsize=2)(self._shuffled)

    def take(self, start: int, length: int) -> list[int]:
        """Return `length` rows from position `start` on."""
        rows = []
        for position in range(start, start + length):
            epoch, index = divmod(position, len(self.rows))
            rows.append(int(self._order(epoch)[index]))
        return rows

    def _shuffled(self, epoch: int) -> np.ndarray:
        return self.rows[np.random.default_rng([*self.seed, epoch]).permutation(len(self.rows))]


class PromptSource:
    """Draws batches of `size` prompts. A step may draw up to `most_batches` of them, to replace prompts."""

    def __init__(
        self,
        rows_by_task: Mapping[str, np.ndarray],
        weights: Mapping[str, float],
        size: int,
        most_batches: int,
        seed: Sequence[int],
    ) -> None:
        self.order = TaskOrder(weights)
        self.size = size
        self.most_batches = most_batches
        self.streams: dict[str, RowStream] = {}
        for task in self.order.shares:
            task_seed = list(seed)
            if len(self.order.shares) > 1:  # tasks of equal size would otherwise be shuffled alike
                task_seed += task.encode()
            self.streams[task] = RowStream(training_rows(rows_by_task, task), task_seed)

    def tasks_of(self, step: int) -> list[str]:
        """Return the task of each of a step's prompts."""
        return self.order.names(step * self.size, self.size)

    def first_batch(self, step: int) -> list[Draw]:
        """Draw a step's prompts."""
        return self.batch(step, 0, self.streams)

    def batch(self, step: int, number: int, tasks: Collection[str], earlier: Collection[Draw] = ()) -> list[Draw]:
        """Draw batch `number` of a step, with only these tasks' shares. `earlier` are the step's prompts so far."""
        names = [task for task in self.tasks_of(step) if task in tasks]
        draws = {}
        for task, count in Counter(names).items():
            draws[task] = iter(self._draw_task(task, count, step, number, earlier))
        return [next(draws[task]) for task in names]

    def observe(self, step: int, outcomes: Sequence[Outcome]) -> None:
        """Take note of the rewards of a step's prompts. This source has no use for them."""

    def _draw_task(self, task: str, count: int, step: int, number: int, earlier: Collection[Draw]) -> list[Draw]:
        turns_before = self.order.counts(step * self.size)[task]
        start = turns_before * self.most_batches + number * count
        return [Draw(task, row) for row in self.streams[task].take(start, count)]
