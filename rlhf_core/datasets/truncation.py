"""Truncates rows to `data.max_length`. The prompt is cut before the answer is."""

from collections.abc import Iterator

from ..modeling.groups import Group
from .chat import Renderer, Unrenderable
from .rows import Example

#: However long the answer, the prompt keeps this share of the length: an answer to nothing teaches nothing.
PROMPT_FLOOR = 0.25


def fit(group: Group, example: Example, renderer: Renderer, max_length: int, prompt_limit: int) -> Group:
    """Truncate `group`, or return it as is if it fits. A cut answer has no terminator, so it teaches no early stop."""
    if not group.answers:
        if len(group.prompt) <= prompt_limit:
            return group
        return Group(_shorter_prompt(group.prompt, example, renderer, prompt_limit), [])
    if len(group.prompt) + max(map(len, group.answers)) <= max_length:
        return group
    masks = group.trained or [[True] * len(answer) for answer in group.answers]
    lengths = [_whole_turns(mask, max_length - len(group.prompt)) for mask in masks]
    room = max(max_length - max(lengths), int(max_length * PROMPT_FLOOR))
    prompt = _shorter_prompt(group.prompt, example, renderer, room)
    lengths = [min(length, max_length - len(prompt)) for length in lengths]
    masks = [mask[:length] for mask, length in zip(masks, lengths, strict=True)]
    answers = [answer[:length] for answer, length in zip(group.answers, lengths, strict=True)]
    return Group(prompt, answers, None if all(map(all, masks)) else masks)


def _whole_turns(mask: list[bool], room: int) -> int:
    """The answer's length when cut after the last trained turn that fits `room`. The first turn is always kept."""
    ends = [index + 1 for index, trained in enumerate(mask) if trained and mask[index + 1 : index + 2] != [True]]
    return max((end for end in ends if end <= room), default=ends[0])


def _shorter_prompt(ids: list[int], example: Example, renderer: Renderer, room: int) -> list[int]:
    """Cut a prompt to `room` tokens: first the oldest exchanges, then the middle, as the ends hold task and cue."""
    system = [message for message in example.prompt[:1] if message["role"] == "system"]
    user_turns = [index for index, message in enumerate(example.prompt) if message["role"] == "user"]
    for start in user_turns[1:]:
        if len(ids) <= room:
            break
        try:
            ids = renderer.prompt_ids(system + example.prompt[start:], example.tools)
        except Unrenderable:
            break
    if len(ids) <= room:
        return ids
    head = room // 2
    return ids[:head] + ids[head - room :]


def document_pieces(ids: list[int], bos: list[int], max_length: int) -> Iterator[Group]:
    """Split a document into groups of at most `max_length` tokens. Each token but the first is predicted once."""
    for start in range(1, len(ids), max_length - 1):
        yield Group(bos or [ids[start - 1]], [ids[start : start + max_length - 1]])
