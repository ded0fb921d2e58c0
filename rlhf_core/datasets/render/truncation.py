"""Fits rows to `data.max_length`. Whole earlier turns may go, but a question is never cut."""

import bisect
import itertools
from collections.abc import Iterator

from ...trajectories import Group
from ..rows import Message, ParsedRow
from .chat_template import Unrenderable
from .renderer import Renderer, masked_group

#: An answer is cut only after a prompt that takes at most this share of the length, so no mere stump is trained.
PROMPT_SHARE_OF_A_CUT_ROW = 0.25


class TooLong(Exception):
    """A row does not fit, even without its earlier turns. `needed` is the limit under which it would."""

    def __init__(self, needed: int) -> None:
        super().__init__(needed)
        self.needed = needed


def fit_prompt(group: Group, row: ParsedRow, renderer: Renderer, limit: int) -> Group:
    """Fit a prompt that is yet to be answered into `limit` tokens. Raises `TooLong`."""
    prompt = _without_oldest_turns(group.prompt, row, renderer, limit)
    if len(prompt) > limit:
        raise TooLong(len(prompt))
    return Group(prompt, [])


def fit_answers(group: Group, row: ParsedRow, renderer: Renderer, max_length: int) -> Group:
    """Fit a prompt with its answer, or with a pair of them. Raises `TooLong`.

    A conversation loses its last exchanges first, and then the oldest exchanges of its prompt. After a short prompt,
    an answer may then lose its end. It has no terminator in that case, so it teaches no early stop.
    """
    longest_answer = max(len(answer) for answer in group.answers)
    if len(group.prompt) + longest_answer <= max_length:
        return group

    masks = group.trained or [[True] * len(answer) for answer in group.answers]
    answer_lengths = [_length_in_whole_turns(mask, max_length - len(group.prompt)) for mask in masks]

    prompt_room = max(max_length - max(answer_lengths), int(max_length * PROMPT_SHARE_OF_A_CUT_ROW))
    prompt = _without_oldest_turns(group.prompt, row, renderer, prompt_room)
    if len(prompt) > prompt_room:
        raise TooLong(len(prompt) + max(answer_lengths))

    answer_room = max_length - len(prompt)
    cut_answers = []
    cut_masks = []
    for answer, mask, length in zip(group.answers, masks, answer_lengths, strict=True):
        end = min(length, answer_room)
        cut_answers.append(answer[:end])
        cut_masks.append(mask[:end])
    return masked_group(prompt, cut_answers, cut_masks)


def newest_turns(row: ParsedRow, renderer: Renderer, room: int) -> list[Message]:
    """Return a prompt's system messages with as many of its last exchanges as fit `room`, and at least one.

    It renders only a few versions, so it suits a history that is far too long. Raises `Unrenderable`.
    """
    system = list(itertools.takewhile(lambda message: message["role"] == "system", row.prompt))
    starts = [len(system), *_later_questions(row.prompt)]

    def fits(start: int) -> bool:
        return len(renderer.prompt_ids(system + row.prompt[start:], row.tools)) <= room

    first_fitting = bisect.bisect_left(starts, True, hi=len(starts) - 1, key=fits)
    return system + row.prompt[starts[first_fitting] :]


def document_pieces(ids: list[int], bos: list[int], max_length: int) -> Iterator[Group]:
    """Split a document into groups of at most `max_length` tokens. Each token but the first is predicted once."""
    piece_length = max_length - 1
    for start in range(1, len(ids), piece_length):
        prompt = bos or [ids[start - 1]]
        yield Group(prompt, [ids[start : start + piece_length]])


def _length_in_whole_turns(mask: list[bool], room: int) -> int:
    """Return an answer's length when cut after the last trained turn that fits `room`. The first turn always stays."""
    turn_ends = []
    position = 0
    for trained, run in itertools.groupby(mask):
        position += len(list(run))
        if trained:
            turn_ends.append(position)
    fitting_ends = [end for end in turn_ends if end <= room]
    return max(fitting_ends, default=turn_ends[0])


def _without_oldest_turns(ids: list[int], row: ParsedRow, renderer: Renderer, room: int) -> list[int]:
    """Drop a prompt's oldest exchanges until it fits `room`. The system prompt and the last exchange always stay."""
    if len(ids) <= room:
        return ids
    system = list(itertools.takewhile(lambda message: message["role"] == "system", row.prompt))
    for start in _later_questions(row.prompt):
        try:
            ids = renderer.prompt_ids(system + row.prompt[start:], row.tools)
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
