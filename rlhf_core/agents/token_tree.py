"""Lays an episode's calls out as one trajectory: a tree of tokens, in which each shared prefix stands once.

For a call with the prompt P and the turn A, a retry of it with the turn B, and a fresh context Q with the turn C:

    tokens     P P P A A B B Q Q C
    branches   B follows the last P, and Q follows nothing
"""

from collections.abc import Sequence

import numpy as np

from ..trajectories import Branch, Trajectory, Transcript
from .calls import Call


def common_length(one: np.ndarray, other: np.ndarray) -> int:
    """Count the tokens with which both sequences begin."""
    length = min(len(one), len(other))
    differences = np.flatnonzero(one[:length] != other[:length])
    if len(differences):
        return int(differences[0])
    return length


def in_order(calls: Sequence[Call], by_time: bool) -> list[Call]:
    """Sort answered calls, so that a call comes after those that it goes on from, and the agent's last one is last.

    The order decides how sums are rounded, and parallel calls arrive in any order. So the calls are sorted by their
    tokens, and `by_time` keeps only the order of those that did not overlap.
    """
    last_wave = max(call.wave for call in calls)

    def place(call: Call) -> tuple[int, bytes, int]:
        period = call.wave if by_time else int(call.wave == last_wave)
        return period, call.prompt.tobytes(), call.seed

    return sorted(calls, key=place)


def as_trajectory(calls: Sequence[Call], transcript: Transcript) -> Trajectory:
    """Join answered calls, in the order of `in_order`. Each turn's tokens are trained once, after their own prompt."""
    tokens = []
    trained = []
    log_probs = []
    branches = []
    #: Each call's prompt and turn, with the index that each of those tokens has in the tree.
    paths: list[tuple[np.ndarray, np.ndarray]] = []
    size = 0

    for call in calls:
        assert call.turn
        shared = _longest_shared(call.prompt, paths)
        parent = int(shared[-1]) if len(shared) else -1
        if parent != size - 1:
            branches.append(Branch(size, parent))

        path = call.path
        new_tokens = path[len(shared) :]
        tokens.append(new_tokens)
        trained.append(np.arange(len(shared), len(path)) >= len(call.prompt))
        log_probs.append(call.turn.log_probs)
        paths.append((path, np.concatenate([shared, np.arange(size, size + len(new_tokens))])))
        size += len(new_tokens)

    prompt = calls[0].prompt.tolist()
    return Trajectory(
        tokens=np.concatenate(tokens)[len(prompt) :],
        log_probs=np.concatenate(log_probs),
        trained=np.concatenate(trained)[len(prompt) :],
        prompt=prompt,
        transcript=transcript,
        branches=tuple(branches),
    )


def _longest_shared(prompt: np.ndarray, paths: Sequence[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Return the indices in the tree of the longest start of a prompt that it has. Of equals, take the latest."""
    longest = np.zeros(0, dtype=np.int64)
    for path, indices in paths:
        length = common_length(prompt, path)
        if length >= len(longest):
            longest = indices[:length]
    return longest
