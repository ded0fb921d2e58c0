"""Fits rows to `data.max_length`. Whole earlier turns may go, but a question is never cut."""

import itertools
from collections.abc import Iterator

from ...trajectories import Group
from ..rows import ParsedRow
from .renderer import Message, Renderer, Unrenderable

#: An answer is cut only after a prompt that takes at most this share of the length, so no mere stump is trained.
PROMPT_SHARE_OF_A_CUT_ROW = 0.25


class TooLong(Exception):
    """A row does not fit, even without its earlier turns. `needed` is the limit under which it would."""

    def __init__(self, needed: int) -> None:
        super().__init__(needed)
        self.needed = needed


def fit_prompt(group: Group, example: ParsedRow, renderer: Renderer, limit: int) -> Group:
    """Fit a prompt that is yet to be answered into `limit` tokens. Raises `TooLong`."""
    prompt = _without_oldest_turns(group.prompt, example, renderer, limit)
    if len(prompt) > limit:
        raise TooLong(len(prompt))
    return Group(prompt, [])


def fit_answers(group: Group, example: ParsedRow, renderer: Renderer, max_length: int) -> Group:
    """Fit a prompt with its answer, or with a pair of them. Raises `TooLong`.

    A conversation loses its last exchanges first, and then the oldest exchanges of its prompt. After a short prompt,
    an answer may then lose its end. It has no terminator in that case, so it teaches no early stop.
    """
    if len(group.prompt) + max(map(len, group.answers)) <= max_length:
        return group
    masks = group.trained or [[True] * len(answer) for answer in group.answers]
    lengths = [_whole_turns(mask, max_length - len(group.prompt)) for mask in masks]
    room = max(max_length - max(lengths), int(max_length * PROMPT_SHARE_OF_A_CUT_ROW))
    prompt = _without_oldest_turns(group.prompt, example, renderer, room)
    if len(prompt) > room:
        raise TooLong(len(prompt) + max(lengths))
    lengths = [min(length, max_length - len(prompt)) for length in lengths]
    masks = [mask[:length] for mask, length in zip(masks, lengths, strict=True)]
    answers = [answer[:length] for answer, length in zip(group.answers, lengths, strict=True)]
    return Group(prompt, answers, None if all(map(all, masks)) else masks)


def _whole_turns(mask: list[bool], room: int) -> int:
    """The answer's length when cut after the last trained turn that fits `room`. The first turn is always kept."""
    ends = [index + 1 for index, trained in enumerate(mask) if trained and mask[index + 1 : index + 2] != [True]]
    return max((end for end in ends if end <= room), default=ends[0])


def _without_oldest_turns(ids: list[int], example: ParsedRow, renderer: Renderer, room: int) -> list[int]:
    """Drop a prompt's oldest exchanges until it fits `room`. The system prompt and the last exchange always stay."""
    if len(ids) <= room:
        return ids
    system = list(itertools.takewhile(lambda message: message["role"] == "system", example.prompt))
    for start in _later_questions(example.prompt):
        try:
            ids = renderer.prompt_ids(system + example.prompt[start:], example.tools)
        except Unrenderable:
            break
        if len(ids) <= room:
            break
    return ids


def _later_questions(messages: list[Message]) -> Iterator[int]:
    """Yield the index at which each question after the first begins.

    Several messages of the user in a row are one question. A message that follows a tool call is that call's result.
    """
    was_asked = False
    was_answered = False
    for index, message in enumerate(messages):
        if message["role"] == "user":
            if was_asked and was_answered:
                yield index
            was_asked = True
            was_answered = False
        elif message["role"] == "assistant":
            was_answered = not message.get("tool_calls")
        elif message["role"] == "tool":
            was_answered = True


def document_pieces(ids: list[int], bos: list[int], max_length: int) -> Iterator[Group]:
    """Split a document into groups of at most `max_length` tokens. Each token but the first is predicted once."""
    for start in range(1, len(ids), max_length - 1):
        yield Group(bos or [ids[start - 1]], [ids[start : start + max_length - 1]])
