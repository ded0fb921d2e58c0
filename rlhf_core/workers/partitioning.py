"""Dealing groups to a model's ranks. A group that is too long for one forward pass is cut between its answers."""

import heapq
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..trajectories import Group

T = TypeVar("T")


@dataclass(frozen=True)
class GroupPiece:
    """Answers to one prompt that go through a model together, with the prompt computed once."""

    #: The group's place in the call, and the places of these answers in the group.
    index: int
    answers: tuple[int, ...]

    def of(self, groups: Sequence[Group]) -> Group:
        return groups[self.index].only(*self.answers)


def balance(costs: Sequence[int], ranks: int) -> list[list[int]]:
    """Divide items among ranks so that their costs add up about equally. Returns each rank's indices."""
    loads = [(0, rank) for rank in range(ranks)]
    shards: list[list[int]] = [[] for _ in range(ranks)]
    for index in sorted(range(len(costs)), key=lambda i: -costs[i]):
        load, rank = heapq.heappop(loads)
        shards[rank].append(index)
        heapq.heappush(loads, (load + costs[index], rank))
    return [sorted(shard) for shard in shards]


def _pass_tokens(group: Group, answers: Sequence[int], packed: bool) -> int:
    """Count the tokens of a forward pass over these answers."""
    lengths = [len(group.answers[number]) for number in answers]
    if packed:
        return len(group.prompt) + sum(lengths)
    return len(lengths) * (len(group.prompt) + max(lengths))


def cut(group: Group, budget: int, packed: bool) -> list[tuple[int, ...]]:
    """Divide a group's answers into few sets of at most `budget` tokens each. A longer answer goes alone."""
    sets: list[list[int]] = []
    for number in sorted(range(len(group.answers)), key=lambda number: -len(group.answers[number])):
        for answers in sets:
            if _pass_tokens(group, [*answers, number], packed) <= budget:
                answers.append(number)
                break
        else:
            sets.append([number])
    return [tuple(sorted(answers)) for answers in sets]


def _one_for_each_rank(pieces: list[GroupPiece], groups: Sequence[Group], ranks: int) -> list[GroupPiece]:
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


def deal(groups: Sequence[Group], ranks: int, budget: int, packed: bool, whole: bool = False) -> list[list[GroupPiece]]:
    """Return each rank's pieces, with about as many tokens on every rank. With `whole`, no group is cut."""
    if whole:
        pieces = [GroupPiece(index, tuple(range(len(group.answers)))) for index, group in enumerate(groups)]
    else:
        pieces = [
            GroupPiece(index, answers) for index, group in enumerate(groups) for answers in cut(group, budget, packed)
        ]
        pieces = _one_for_each_rank(pieces, groups, ranks)
    shards = balance([piece.of(groups).tokens for piece in pieces], ranks)
    return [[pieces[number] for number in shard] for shard in shards]


def regroup(pieces: Sequence[GroupPiece], results: Sequence[Sequence[T]]) -> list[list[T]]:
    """Put the pieces' results, one for each answer, back in the order of the groups and of their answers."""
    by_group: dict[int, dict[int, T]] = {}
    for piece, result in zip(pieces, results, strict=True):
        by_group.setdefault(piece.index, {}).update(zip(piece.answers, result, strict=True))
    return [[own[number] for number in range(len(own))] for _, own in sorted(by_group.items())]
