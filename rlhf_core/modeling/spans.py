"""Where each token lies in a pack, and which tokens it sees.

A pack is one row: each group's prompt once, followed by all of its answers. What all the prompts begin with, such as
a system prompt, is there only in the first.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile

from ..trajectories import Group

#: A shorter common beginning saves less than gathering its keys costs.
SHARED_MINIMUM = 8


@dataclass(frozen=True)
class Span:
    """A run of a pack's tokens. Each sees the earlier ones, and all of `context`."""

    context: list[int]
    tokens: range


@dataclass(frozen=True)
class Place:
    """Where an answer and its prompt lie in the flattened input."""

    prompt: list[int]
    answer: range


def shared_length(groups: Sequence[Group]) -> int:
    """The length of the prompts' common prefix, or 0 if short. It excludes their last tokens, so no span is empty."""
    columns = zip(*(group.prompt[:-1] for group in groups), strict=False)
    length = sum(1 for _ in takewhile(lambda column: len(set(column)) == 1, columns))
    return length if length >= SHARED_MINIMUM else 0


def lay_out(groups: Sequence[Group]) -> tuple[list[list[Place]], list[Span]]:
    """Return a place and a span in the pack for each answer. A group's first span also holds its prompt."""
    places: list[list[Place]] = []
    spans = []
    at = 0
    shared = shared_length(groups)
    for group in groups:
        context = list(range(shared if places else 0))
        start, at = at, at + len(group.prompt) - len(context)
        prompt = [*context, *range(start, at)]
        places.append([])
        for answer in group.answers or [[]]:
            places[-1].append(Place(prompt, range(at, at + len(answer))))
            at += len(answer)
            spans.append(Span(context, range(start, at)))
            context, start = prompt, at
    return places, spans
