"""Finds the text that a model has to write, after the prompt that sampling gives it, to make a turn.

Usually that is what the template adds when the turn is appended. But a prompt may open a thought, or hold an empty one,
that a finished turn does not show. The turn is then fitted to the prompt.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from .chat_template import (
    ANSWER,
    CALL,
    THOUGHT,
    ChatTemplate,
    Message,
    Tools,
    Unrenderable,
    reasoning_of,
    without_reasoning,
)

_MARK = "ProbeMark"
#: A thought at the start of a message's text. Its opening tag is missing where the prompt held that.
#: A closing tag in quotes is only being talked about.
_INLINE_THOUGHT = re.compile(r"""\s*(?:<think>)?(.*?)(?:(?<!['"`])</think>|</think>(?!['"`]))\s*""", re.DOTALL)
_EMPTY_THOUGHT = re.compile(r"\s*(?:<think>)?\s*</think>\s*")
_LAST_TAG = re.compile(r"([<\[])([\w:-]+[>\]])\s*\Z")
_PARTS = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\w+|\W")


def split_reasoning(message: Message) -> tuple[str, Message]:
    """Return a message's reasoning, from its own field or the start of its text, and the message without it."""
    reasoning, plain = reasoning_of(message), without_reasoning(message)
    content = plain["content"]
    may_hold_one = "</think>" in content and (not reasoning or content.lstrip().startswith("<think>"))
    if may_hold_one and (inline := _INLINE_THOUGHT.match(content)):
        thoughts = dict.fromkeys(filter(None, [reasoning.strip(), inline[1].strip()]))
        return "\n\n".join(thoughts), {**plain, "content": content[inline.end() :]}
    return reasoning.strip(), plain


def _shared_start(one: str, other: str) -> str:
    """The start that two texts share, in whole tags and words."""
    return "".join(os.path.commonprefix([_PARTS.findall(one), _PARTS.findall(other)]))  # noqa: RUF071 (of lists)


@dataclass
class Opening:
    """A conversation that waits for the assistant's next turn."""

    template: ChatTemplate
    history: list[Message]
    tools: Tools = None

    @cached_property
    def prompt(self) -> str:
        return self.template.render(self.history, self.tools, as_prompt=True)

    def text_of(self, message: Message) -> str:
        """Return the turn's text, with all that the template writes after it. Reasoning is in it if it can be."""
        reasoning, plain = split_reasoning(message)
        for version in self._versions(message, reasoning, plain):
            with suppress(Unrenderable):
                text = self._continuation(version)
                if text is not None and reasoning in text and not self._leaves_thought_open(text):
                    return text.replace(THOUGHT, "")
        return self._fitted(reasoning, plain)

    def _versions(self, message: Message, reasoning: str, plain: Message) -> list[Message]:
        """The ways of giving the turn to the template, the best first."""
        if self.prompt.rstrip().endswith("</think>"):  # thinking is off
            return [plain]
        if not self.template.writes_reasoning:
            return [message]
        if reasoning:
            return [{**plain, "reasoning_content": reasoning}]
        with_empty_thought = {**plain, "reasoning_content": THOUGHT}
        # Given no reasoning, a template may cut the text at a tag that it only mentions.
        return [with_empty_thought] if "</think>" in plain["content"] else [plain, with_empty_thought]

    def _continuation(self, message: Message) -> str | None:
        """What the template writes for the turn beyond the prompt, or None if it does not go on from the prompt."""
        whole = self.template.render([*self.history, message], self.tools)
        if whole.startswith(self.prompt):
            return whole[len(self.prompt) :]
        # Adding a turn may rewrite the earlier ones, so compare only what follows them.
        ending = self._after_history(message)
        return ending[len(self._cue) :] if ending.startswith(self._cue) else None

    def _after_history(self, *turn: Message) -> str:
        *earlier, last = self.history
        marked = [*earlier, {**last, "content": last["content"] + _MARK}]
        _, found, ending = self.template.render([*marked, *turn], self.tools, as_prompt=not turn).rpartition(_MARK)
        if not found:
            raise Unrenderable(f"the chat template does not write out the turn of the {last['role']}")
        return ending

    @cached_property
    def _cue(self) -> str:
        """The end of the prompt, after the last message's text."""
        return self._after_history()

    @cached_property
    def _header(self) -> str:
        """The part of the cue that a finished turn has too."""
        return _shared_start(self._cue, self._after_history(ANSWER))

    def _leaves_thought_open(self, text: str) -> bool:
        tag = _LAST_TAG.search(self.prompt[-64:])
        return bool(tag and "think" in tag[2].lower() and f"{tag[1]}/{tag[2]}" not in text)

    def _closing_tag(self) -> str | None:
        """The tag that ends the thought which the prompt opens, if it opens one."""
        extra, end = self._cue[len(self._header) :], self.template.thought_end
        if (tag := _LAST_TAG.search(self._cue)) and (tag[0] in extra or self._leaves_thought_open("")):
            return f"{tag[1]}/{tag[2]}"
        return end if end and extra.strip() and end not in self._cue else None

    def _thought_before_a_call(self) -> str | None:
        """How the template writes a thought, if it does so only before tool calls."""
        with suppress(Unrenderable):
            bare, whole = (self._continuation(call) for call in (CALL, {**CALL, "reasoning": THOUGHT}))
            if bare and whole and THOUGHT in whole and whole.endswith(bare):
                return whole.removesuffix(bare)
        return None

    def _fitted(self, reasoning: str, plain: Message) -> str:
        """Join the prompt and the turn as the template writes it without reasoning."""
        text = self._continuation(plain)
        if reasoning and text is not None and (thought := self._thought_before_a_call()):
            return thought.replace(THOUGHT, reasoning) + text
        if text is None:
            text = self._after_history(plain).removeprefix(self._header)
        empty = _EMPTY_THOUGHT.match(text)
        said = text[empty.end() :] if empty else text
        if closing := self._closing_tag():
            line = "\n" if self.prompt.endswith("\n") else ""
            return f"{reasoning}{line}{closing}{line * 2}{said}"
        if "</think>" in self._cue:
            return said
        if reasoning and self.template.thought_end == "</think>":  # the model thinks, though no finished turn shows it
            return f"<think>\n{reasoning}\n</think>\n\n{said}"
        return text
