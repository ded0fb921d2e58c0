"""The order of the training data. It follows from the seed and the step alone, so a checkpoint needs no position."""

import enum
import functools
import math

import numpy as np


@enum.unique
class Stream(enum.IntEnum):
    """A number that is added to the seed's key, so that each use of random numbers is independent of the others."""

    ROLLOUT = 1
    RL_PROMPTS = 2
    MINIBATCHES = 3
    PRETRAINING = 4
    EVALUATION = 5
    VALIDATION = 6
    LABELLING = 11
    CURRICULUM = 17


@functools.lru_cache(maxsize=4)
def shuffled(count: int, *seed: int) -> np.ndarray:
    """Return the numbers below `count` in a random order."""
    return np.random.default_rng(seed).permutation(count)


def endless_slice(count: int, start: int, length: int, *seed: int) -> list[int]:
    """Return `length` row numbers from `start` on, out of an endless stream that reshuffles the rows for each epoch."""
    rows = []
    for position in range(start, start + length):
        epoch, index = divmod(position, count)
        rows.append(int(shuffled(count, *seed, epoch)[index]))
    return rows


def batch_rows(count: int, batch_size: int, step: int, seed: int) -> list[int]:
    """Return the row numbers of one step. The last batch of an epoch may be smaller."""
    steps_per_epoch = math.ceil(count / batch_size)
    epoch, index = divmod(step, steps_per_epoch)
    order = shuffled(count, seed, epoch)
    return order[index * batch_size : (index + 1) * batch_size].tolist()
