"""Finds the text that a model has to write, after the prompt that sampling gives it, to make a turn.

Usually that is what the template adds when the turn is appended. But a prompt may open a thought, or hold an empty one,
that a finished turn does not show. The turn is then fitted to the prompt.

For a prompt that ends in `Is 15 odd?<|end|><|assistant|><think>`, this module uses these words:

    cue     `<|end|><|assistant|><think>`   all that follows the last message's text
    header  `<|end|><|assistant|>`          the part of the cue that a finished turn has too
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property

from ..rows import Message, Tools
from .chat_template import (
    PROBE_ANSWER,
    PROBE_CALL,
    PROBE_THOUGHT,
    ChatTemplate,
    Unrenderable,
    reasoning_of,
    without_reasoning,
)

#: Is added to the last message's text, to find where that ends in what the template writes.
_END_OF_HISTORY = "ProbeMark"
#: A thought at the start of a message's text. Its opening tag is missing where the prompt held that.
#: A closing tag in quotes is only being talked about.
_INLINE_THOUGHT = re.compile(r"""\s*(?:<think>)?(.*?)(?:(?<!['"`])</think>|</think>(?!['"`]))\s*""", re.DOTALL)
_EMPTY_THOUGHT = re.compile(r"\s*(?:<think>)?\s*</think>\s*")
#: An opening tag at the end of a text, such as `<think>` or `[THINK]`.
_LAST_TAG = re.compile(r"(?P<bracket>[<\[])(?P<rest>[\w:-]+[>\]])\s*\Z")
TAGS_AND_WORDS = re.compile(r"<[^<>]*>|\[[^\[\]]*\]|\w+|\W")


def split_reasoning(message: Message) -> tuple[str, Message]:
    """Return a message's reasoning, from its own field or the start of its text, and the message without it."""
    reasoning = reasoning_of(message)
    plain = without_reasoning(message)
    content = plain["content"]

    # Beside a field of reasoning, the text holds a thought only if it has the opening tag too.
    may_hold_thought = "</think>" in content and (not reasoning or content.lstrip().startswith("<think>"))
    inline = _INLINE_THOUGHT.match(content) if may_hold_thought else None
    if not inline:
        return reasoning.strip(), plain

    thoughts = [thought for thought in (reasoning.strip(), inline[1].strip()) if thought]
    return "\n\n".join(dict.fromkeys(thoughts)), {**plain, "content": content[inline.end() :]}


@dataclass
class NextTurn:
    """A conversation that waits for the assistant's next turn."""

    template: ChatTemplate
    history: list[Message]
    tools: Tools = None

    @cached_property
    def prompt(self) -> str:
        """The text that sampling gives the model."""
        return self.template.render(self.history, self.tools, as_prompt=True)

    def text_of(self, message: Message) -> str:
        """Return the turn's text, with all that the template writes after it.

        The text includes the message's reasoning, if the template has a way to render that.
        """
        reasoning, plain = split_reasoning(message)
        for version in self._versions(message, reasoning, plain):
            with suppress(Unrenderable):
                text = self._continuation(version)
                if text is not None and reasoning in text and not self._leaves_thought_open(text):
                    return text.replace(PROBE_THOUGHT, "")
        return self._fit_to_prompt(reasoning, plain)

    def _versions(self, message: Message, reasoning: str, plain: Message) -> list[Message]:
        """Return the ways of giving the turn to the template, the best first."""
        if self.prompt.rstrip().endswith("</think>"):  # thinking is off
            return [plain]
        if not self.template.writes_reasoning:
            return [message]
        if reasoning:
            return [{**plain, "reasoning_content": reasoning}]

        # `text_of` takes the probe's word out again, which leaves the tags of an empty thought.
        with_empty_thought = {**plain, "reasoning_content": PROBE_THOUGHT}
        if "</think>" in plain["content"]:  # given no reasoning, a template may cut the text at a tag that it mentions
            return [with_empty_thought]
        return [plain, with_empty_thought]

    def _continuation(self, message: Message) -> str | None:
        """Return what the template writes for the turn after the prompt, or None if it does not go on from that."""
        conversation = self.template.render([*self.history, message], self.tools)
        if conversation.startswith(self.prompt):
            return conversation.removeprefix(self.prompt)

        # Adding a turn may rewrite the earlier ones, so compare only what follows them.
        ending = self._text_after_history(message)
        if ending.startswith(self._cue):
            return ending.removeprefix(self._cue)
        return None

    def _text_after_history(self, turn: Message | None) -> str:
        """Return what the template writes after the last message's text: `turn`, or the cue if there is none."""
        *earlier, last = self.history
        messages = [*earlier, {**last, "content": last["content"] + _END_OF_HISTORY}]
        if turn is not None:
            messages.append(turn)
        text = self.template.render(messages, self.tools, as_prompt=turn is None)
        if _END_OF_HISTORY not in text:
            raise Unrenderable(f"the chat template does not write out the turn of the {last['role']}")
        return text.rpartition(_END_OF_HISTORY)[2]

    @cached_property
    def _cue(self) -> str:
        return self._text_after_history(None)

    @cached_property
    def _header(self) -> str:
        return _shared_start(self._cue, self._text_after_history(PROBE_ANSWER))

    def _leaves_thought_open(self, text: str) -> bool:
        """Whether the prompt ends by opening a thought that `text` does not close."""
        tag = _LAST_TAG.search(self.prompt[-64:])
        return tag is not None and "think" in tag["rest"].lower() and _closing_form(tag) not in text

    def _closing_tag(self) -> str | None:
        """Return the tag that ends the thought which the prompt opens, or None if it opens none."""
        only_in_cue = self._cue[len(self._header) :]
        tag = _LAST_TAG.search(self._cue)
        if tag and (tag[0] in only_in_cue or self._leaves_thought_open("")):
            return _closing_form(tag)

        thought_end = self.template.thought_end
        if thought_end and only_in_cue.strip() and thought_end not in self._cue:
            return thought_end
        return None

    def _thought_before_a_call(self) -> str | None:
        """Return the probe's thought as the template writes it, if the template does so before tool calls."""
        with suppress(Unrenderable):
            without_thought = self._continuation(PROBE_CALL)
            with_thought = self._continuation({**PROBE_CALL, "reasoning": PROBE_THOUGHT})
            if not without_thought or not with_thought:
                return None
            if PROBE_THOUGHT in with_thought and with_thought.endswith(without_thought):
                return with_thought.removesuffix(without_thought)
        return None

    def _fit_to_prompt(self, reasoning: str, plain: Message) -> str:
        """Build the turn's text from what the template writes for it without reasoning, and from the prompt's tags."""
        text = self._continuation(plain)
        if text is None:
            text = self._text_after_history(plain).removeprefix(self._header)
        elif reasoning:
            thought = self._thought_before_a_call()
            if thought:
                return thought.replace(PROBE_THOUGHT, reasoning) + text

        answer = text
        empty_thought = _EMPTY_THOUGHT.match(text)
        if empty_thought:
            answer = text[empty_thought.end() :]

        closing_tag = self._closing_tag()
        if closing_tag:
            newline = "\n" if self.prompt.endswith("\n") else ""
            return f"{reasoning}{newline}{closing_tag}{newline * 2}{answer}"
        if "</think>" in self._cue:  # the prompt holds a finished thought
            return answer
        if reasoning and self.template.thought_end == "</think>":  # the model thinks, though no finished turn shows it
            return f"<think>\n{reasoning}\n</think>\n\n{answer}"
        return text


def _closing_form(tag: re.Match[str]) -> str:
    """Turn a match of `_LAST_TAG`, such as `<think>`, into `</think>`."""
    return f"{tag['bracket']}/{tag['rest']}"


def _shared_start(one: str, other: str) -> str:
    """Return the start that two texts share, in whole tags and words."""
    shared = os.path.commonprefix([TAGS_AND_WORDS.findall(one), TAGS_AND_WORDS.findall(other)])  # noqa: RUF071
    return "".join(shared)
