"""Where each token lies in a pack, and which tokens it attends to.

A pack is one row: each group's prompt once, followed by all of its answers. A prefix that all the prompts share, such
as a system prompt, is there only in the first. For a prompt P with the answers A and B:

    tokens   P P P A A B B
    spans    [P P P A A] with no context, and [B B] with the context P P P

Each branch of an answer is one more span, whose context is the path to its parent.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..trajectories import Group
from ..trees import Tree

#: A shorter common prefix saves less than gathering its keys costs.
SHARED_MINIMUM = 8
#: The most keys that attention gathers at one time, for each token of a pack with branches.
KEYS_PER_TOKEN = 2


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
    answer: np.ndarray

    def joined(self) -> np.ndarray:
        """Return where each token lies, of the prompt and then of the answer."""
        return np.concatenate([np.asarray(self.prompt, dtype=np.int64), self.answer])


def key_tokens(spans: Sequence[Span]) -> list[int]:
    """List the tokens that each span attends to, one span after another."""
    tokens: list[int] = []
    for span in spans:
        tokens += span.context
        tokens += span.tokens
    return tokens


def cut_into_sections(spans: Sequence[Span]) -> list[list[Span]]:
    """Divide a pack's spans into runs that each attend to at most `KEYS_PER_TOKEN` times the pack's tokens."""
    limit = KEYS_PER_TOKEN * spans[-1].tokens.stop
    sections: list[list[Span]] = []
    room = 0
    for span in spans:
        if span.key_count > room:
            sections.append([])
            room = limit
        sections[-1].append(span)
        room -= span.key_count
    return sections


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


def _split_at_branches(span: Span, place: Place, tree: Tree) -> list[Span]:
    """Split an answer's span into its trunk, if any tokens come before the first branch, and its branches."""
    index_of = place.joined()
    spans = []
    for run in tree.runs[1:]:
        start = int(index_of[run.tokens.start])
        context = index_of[tree.path(run.parent)].tolist()
        spans.append(Span(context, range(start, start + len(run.tokens))))

    trunk = range(span.tokens.start, spans[0].tokens.start)
    if trunk:
        spans.insert(0, Span(span.context, trunk))
    return spans


def lay_out(groups: Sequence[Group]) -> tuple[list[list[Place]], list[Span]]:
    """Return each answer's place in the pack, and the pack's spans. A group's first span also holds its prompt."""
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
        for index, answer in enumerate(group.answers or [[]]):
            place = Place(prompt, np.arange(end, end + len(answer)))
            group_places.append(place)
            end += len(answer)
            span = Span(context, range(start, end))
            if group.branches_of(index):
                spans += _split_at_branches(span, place, group.tree(index))
            else:
                spans.append(span)
            context = prompt
            start = end
        places.append(group_places)
    return places, spans
