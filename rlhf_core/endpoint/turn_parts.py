"""Splits the text of a turn into its reasoning and its content, without the marks that the template puts around them.

The text may be unfinished. Nothing here knows a model by name: the marks come from turns that the template has written.
"""

import functools
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from ..datasets.render.chat_template import PROBE_ANSWER, PROBE_CALL, Unrenderable
from ..datasets.render.turn_text import TAGS_AND_WORDS
from ..environments.call_syntaxes import PROBE_TOOL
from ..environments.dialogue import Dialogue
from ..environments.tool_calls import PROBE_THOUGHT, infer_thought_tags


class TurnParts(NamedTuple):
    """A turn's two kinds of text."""

    reasoning: str
    #: None while the turn is still in its thought.
    content: str | None


@dataclass(frozen=True)
class TurnMarks:
    """What a chat template writes into a turn, apart from the model's own words."""

    #: The tag that closes a thought, by the text that opens it.
    thought_tags: dict[str, str]
    #: The tag that closes a thought which the prompt has opened, and the tag with which such a prompt ends.
    prompt_thought_closing: str | None
    prompt_end: str
    #: What may stand before the content, such as `<|channel|>final<|message|>`.
    content_openings: tuple[str, ...]
    #: What follows the content, before the stop token.
    content_closing: str
    #: The tags or words with which a tool call may begin.
    call_starts: tuple[str, ...]
    #: What is left before a call of `PROBE_TOOL` when the call has been read, such as `to=probe_tool<|message|>`.
    call_heading: str
    #: Matches any control token.
    control: re.Pattern[str]

    def closing_after(self, prompt: str) -> str | None:
        """Return the tag that closes the thought which this prompt opens, or None if it opens none."""
        if prompt.rstrip().endswith(self.prompt_end):
            return self.prompt_thought_closing
        return None

    def split(self, text: str, closing: str | None) -> TurnParts:
        """Split a turn's text. `closing` is the result of `closing_after` for its prompt."""
        start = text.lstrip()
        for opening, closing_tag in self.thought_tags.items():
            if start.startswith(opening):
                text = start.removeprefix(opening)
                closing = closing_tag
                break
        if closing is None:
            return TurnParts("", self._without_marks(text))

        reasoning, is_closed, rest = text.partition(closing)
        if not is_closed:
            return TurnParts(reasoning.strip(), None)
        return TurnParts(reasoning.strip(), self._without_marks(rest.lstrip()).lstrip())

    def _without_marks(self, content: str) -> str:
        for opening in sorted(self.content_openings, key=len, reverse=True):
            if content.startswith(opening):
                content = content.removeprefix(opening)
                break
        return content.removesuffix(self.content_closing)

    def before_control_tokens(self, text: str) -> str:
        """Return a text up to its first control token. Some templates lead up to a call with those."""
        return self.control.split(text, maxsplit=1)[0]

    def settled(self, text: str, endings: Iterable[str]) -> str:
        """Return the start of an unfinished text that cannot turn out to be a part of a mark, or of these endings."""
        marks = [*self.thought_tags, *self.thought_tags.values(), *self.content_openings, self.content_closing]
        marks += [self.prompt_thought_closing or "", *endings]
        held = max(_overlap(text, mark) for mark in marks)
        return text[: len(text) - held]


def _overlap(text: str, mark: str) -> int:
    """Return the length of the longest end of a text that is the unfinished start of a mark."""
    if not mark:
        return 0
    position = text.find(mark[0], max(0, len(text) - len(mark) + 1))
    while position >= 0:
        if mark.startswith(text[position:]):
            return len(text) - position
        position = text.find(mark[0], position + 1)
    return 0


@functools.lru_cache(maxsize=4)
def marks_of(dialogue: Dialogue) -> TurnMarks:
    """Find a template's marks, by having it write a plain turn, one with a thought, and one with a call."""
    answer = PROBE_ANSWER["content"]
    thought_tags, prompt_thought_closing = infer_thought_tags(dialogue.probe_prompt, dialogue.probe_with_thought)

    def after_thought(text: str) -> str:
        for closing in (*thought_tags.values(), prompt_thought_closing):
            if closing and closing in text:
                return text.partition(closing)[2].lstrip()
        return text

    before_answer, _, after_answer = dialogue.probe_turn(PROBE_ANSWER).partition(answer)
    openings = [after_thought(before_answer)]
    if PROBE_THOUGHT in dialogue.probe_with_thought:
        openings.append(after_thought(dialogue.probe_with_thought.partition(answer)[0]))

    call_starts = []
    call_heading = ""
    with suppress(Unrenderable):  # the template has no tool calls
        call_starts += dialogue.call_format.tags.opening
        before_name = after_thought(dialogue.probe_with_call.partition(PROBE_TOOL)[0])
        call_starts += TAGS_AND_WORDS.findall(before_name.strip())[:1]
        call_heading, _ = dialogue.call_format.read(dialogue.probe_with_call, tools=[])

        before_call = dialogue.probe_turn({**PROBE_CALL, "content": answer})
        if answer in before_call:
            openings.append(after_thought(before_call.partition(answer)[0]))

    return TurnMarks(
        thought_tags=thought_tags,
        prompt_thought_closing=prompt_thought_closing,
        prompt_end=TAGS_AND_WORDS.findall(dialogue.probe_prompt.rstrip())[-1],
        content_openings=tuple(openings),
        content_closing=after_answer,
        call_starts=tuple(call_starts),
        call_heading=after_thought(call_heading),
        control=dialogue.renderer.encoder.control,
    )
