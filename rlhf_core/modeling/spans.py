"""Where each token lies in a pack, and which tokens it attends to.

A pack is one row: each group's prompt once, followed by all of its answers. A prefix that all the prompts share, such
as a system prompt, is there only in the first. For a prompt P with the answers A and B:

    tokens   P P P A A B B
    spans    [P P P A A] with no context, and [B B] with the context P P P
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..trajectories import Group

#: A shorter common prefix saves less than gathering its keys costs.
SHARED_MINIMUM = 8


@dataclass(frozen=True)
class Span:
    """A run of a pack's tokens. Each attends to the run's earlier tokens, and to all of `context`."""

    context: list[int]
    tokens: range

    @property
    def key_count(self) -> int:
        """The number of tokens that the span's last token attends to."""
        return len(self.context) + len(self.tokens)


@dataclass(frozen=True)
class Place:
    """Where an answer and its prompt lie in the flattened input."""

    prompt: list[int]
    answer: range


def key_tokens(spans: Sequence[Span]) -> list[int]:
    """List the tokens that each span attends to, one span after another."""
    tokens: list[int] = []
    for span in spans:
        tokens += span.context
        tokens += span.tokens
    return tokens


def shared_length(groups: Sequence[Group]) -> int:
    """Return the length of the prompts' common prefix, or 0 if it is too short to share.

    The prefix never includes a prompt's last token, so that no span is empty.
    """
    prompts = [group.prompt[:-1] for group in groups]
    length = 0
    for tokens_at_position in zip(*prompts, strict=False):
        if len(set(tokens_at_position)) > 1:
            break
        length += 1

    if length < SHARED_MINIMUM:
        return 0
    return length


def lay_out(groups: Sequence[Group]) -> tuple[list[list[Place]], list[Span]]:
    """Return a place and a span in the pack for each answer. A group's first span also holds its prompt."""
    shared = shared_length(groups)
    places: list[list[Place]] = []
    spans = []
    end = 0
    for group in groups:
        # The first group holds the shared prefix, and the later ones attend to it.
        context = list(range(shared)) if places else []
        start = end
        end += len(group.prompt) - len(context)
        prompt = [*context, *range(start, end)]

        group_places = []
        for answer in group.answers or [[]]:
            group_places.append(Place(prompt, range(end, end + len(answer))))
            end += len(answer)
            spans.append(Span(context, range(start, end)))
            context = prompt
            start = end
        places.append(group_places)
    return places, spans
