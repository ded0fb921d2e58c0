"""The arithmetic of a sequence whose tokens form a tree, as those of an agent's episode do.

The tokens are stored one after another. Each follows the one before it, except the first token of a branch, which
names its parent. With the branches (5, 2) and (7, -1):

    tokens    0 1 2 3 4 5 6 7 8
    runs      [0 1 2 3 4], [5 6] after token 2, and [7 8] after nothing
    paths     0 1 2 3 4,   0 1 2 5 6,   7 8
"""

from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Run(NamedTuple):
    """Tokens that each follow the one before. The first follows `parent`, which is -1 if it follows nothing."""

    tokens: range
    parent: int
    #: The position of the first token, which is the number of tokens before it on its path.
    position: int


class Tree:
    """The shape of `length` tokens with these branches, each of which is a first token and its parent."""

    def __init__(self, length: int, branches: Sequence[tuple[int, int]] = ()) -> None:
        self.length = length
        self._starts = [0, *(start for start, _ in branches)]
        parents = [-1, *(parent for _, parent in branches)]
        stops = [*self._starts[1:], length]

        self.runs: list[Run] = []
        for start, stop, parent in zip(self._starts, stops, parents, strict=True):
            if not -1 <= parent < start < stop:
                raise ValueError(f"The branches {list(branches)} do not make a tree of {length} tokens.")
            self.runs.append(Run(range(start, stop), parent, self.depth(parent)))

    def _run_of(self, token: int) -> Run:
        return self.runs[bisect_right(self._starts, token) - 1]

    def depth(self, token: int) -> int:
        """Count the tokens on the path to a token, with that token. The path to -1 has none."""
        if token < 0:
            return 0
        run = self._run_of(token)
        return run.position + token - run.tokens.start + 1

    def path(self, token: int) -> np.ndarray:
        """List the tokens that a token attends to, in order and with itself as the last."""
        path = np.empty(self.depth(token), dtype=np.int64)
        while token >= 0:
            run = self._run_of(token)
            path[run.position : self.depth(token)] = np.arange(run.tokens.start, token + 1)
            token = run.parent
        return path

    def parents(self) -> np.ndarray:
        """List the token that each token follows."""
        parents = np.arange(-1, self.length - 1)
        for run in self.runs:
            parents[run.tokens.start] = run.parent
        return parents

    def leaves(self) -> list[int]:
        """List the tokens that no token follows. Each is the end of one conversation."""
        followed = {run.parent for run in self.runs}
        return [run.tokens[-1] for run in self.runs if run.tokens[-1] not in followed]
