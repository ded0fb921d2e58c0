"""Dividing work: groups among a model's ranks, and tensors into buckets.

A group that is too long for one forward pass is cut between its answers. An answer that branches stays whole.
"""

import heapq
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..trajectories import Group

T = TypeVar("T")


@dataclass(frozen=True)
class GroupPiece:
    """Some of a group's answers, which go through a model together, with their prompt computed once."""

    #: The group's index in the call.
    index: int
    #: The indices of these answers in the group.
    answers: tuple[int, ...]

    def of(self, groups: Sequence[Group]) -> Group:
        """Cut this piece out of the call's groups."""
        return groups[self.index].only(*self.answers)


def balance(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Divide items among ranks so that their costs add up about equally. Returns each rank's indices."""
    loads = [(0, rank) for rank in range(ranks)]
    shards: list[list[int]] = [[] for _ in range(ranks)]
    costliest_first = sorted(range(len(costs)), key=lambda index: -costs[index])
    for index in costliest_first:
        load, rank = heapq.heappop(loads)
        shards[rank].append(index)
        heapq.heappush(loads, (load + costs[index], rank))
    return [sorted(shard) for shard in shards]


def _pass_tokens(group: Group, answers: Sequence[int], packed: bool) -> int:
    """Count the tokens of a forward pass over these answers."""
    if packed:
        return len(group.prompt) + sum(len(group.answers[answer]) for answer in answers)
    rows = [length for answer in answers for length in group.sequence_lengths(answer)]
    return len(rows) * max(rows)


def _cost(group: Group, packed: bool) -> int:
    """Count the tokens by which the ranks are balanced. Padded rows repeat what the branches of an answer share."""
    if packed or not group.has_branches:
        return group.tokens
    return group.unshared_tokens


def _cut_to_budget(group: Group, budget: int, packed: bool) -> list[tuple[int, ...]]:
    """Divide a group's answers into few sets of at most `budget` tokens each. A longer answer goes alone."""
    longest_first = sorted(range(len(group.answers)), key=lambda answer: -len(group.answers[answer]))
    answer_sets: list[list[int]] = []
    for answer in longest_first:
        for answers in answer_sets:
            if _pass_tokens(group, [*answers, answer], packed) <= budget:
                answers.append(answer)
                break
        else:
            answer_sets.append([answer])
    return [tuple(sorted(answers)) for answers in answer_sets]


def _halve_for_idle_ranks(pieces: list[GroupPiece], groups: Sequence[Group], ranks: int) -> list[GroupPiece]:
    """Halve the longest pieces until every rank has one, or all are single answers."""
    pieces = list(pieces)
    while len(pieces) < ranks:
        divisible = [piece for piece in pieces if len(piece.answers) > 1]
        if not divisible:
            break
        longest = max(divisible, key=lambda piece: piece.of(groups).tokens)
        pieces.remove(longest)
        pieces.append(GroupPiece(longest.index, longest.answers[0::2]))
        pieces.append(GroupPiece(longest.index, longest.answers[1::2]))
    return pieces


def partition(
    groups: Sequence[Group], ranks: int, budget: int, packed: bool, whole: bool = False
) -> list[list[GroupPiece]]:
    """Return each rank's pieces, with about as many tokens on every rank. With `whole`, no group is cut."""
    pieces = []
    if whole:
        for index, group in enumerate(groups):
            pieces.append(GroupPiece(index, tuple(range(len(group.answers)))))
    else:
        for index, group in enumerate(groups):
            pieces += [GroupPiece(index, answers) for answers in _cut_to_budget(group, budget, packed)]
        pieces = _halve_for_idle_ranks(pieces, groups, ranks)

    costs = [_cost(piece.of(groups), packed) for piece in pieces]
    shards = []
    for indices in balance(costs, ranks):
        shards.append([pieces[index] for index in indices])
    return shards


def regroup(pieces: Sequence[GroupPiece], results: Sequence[Sequence[T]]) -> list[list[T]]:
    """Put the pieces' results, one for each answer, back in the order of the groups and of their answers."""
    by_group: dict[int, dict[int, T]] = {}
    for piece, piece_results in zip(pieces, results, strict=True):
        by_answer = by_group.setdefault(piece.index, {})
        by_answer.update(zip(piece.answers, piece_results, strict=True))

    ordered = []
    for index in sorted(by_group):
        by_answer = by_group[index]
        ordered.append([by_answer[answer] for answer in range(len(by_answer))])
    return ordered


def in_buckets(items: Iterable[T], size_of: Callable[[T], int], limit: int) -> list[list[T]]:
    """Split items, in order, into buckets whose sizes add up to at most `limit`. A larger item gets its own."""
    buckets: list[list[T]] = []
    room = 0
    for item in items:
        size = size_of(item)
        if not buckets or size > room:
            buckets.append([])
            room = limit
        buckets[-1].append(item)
        room -= size
    return buckets
