"""Runs a model's chat template, and hands it messages in the form that it reads.

Templates differ in where they expect reasoning, how they take tool calls, and whether they have a system role. Each
trait is found by rendering a small probe conversation, so that no model is known by name.
"""

import json
import re
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any

from ...errors import InputError, first_line
from ..rows import Message, Tools

#: Rewrites a message into the form that some templates read.
MessageForm = Callable[[Message], Message]

#: The day that a template sees when it asks for today's date, so that tokens are the same on any day.
DAY = datetime(2026, 7, 1)
#: The keys under which templates look for a turn's reasoning.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")

# Probe conversations are made of these. Their words are easy to find in what a template writes.
PROBE_QUESTION: Message = {"role": "user", "content": "ProbeQuestion"}
PROBE_ANSWER: Message = {"role": "assistant", "content": "ProbeAnswer"}
PROBE_THOUGHT = "ProbeThought"
PROBE_ARGUMENT = "ProbeValue"
PROBE_CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [
        {
            "id": "probe0001",
            "type": "function",
            "function": {"name": "probe_tool", "arguments": {"key": PROBE_ARGUMENT}},
        }
    ],
}
PROBE_RESULT: Message = {"role": "tool", "content": "ProbeResult", "name": "probe_tool", "tool_call_id": "probe0001"}
_PROBE_SYSTEM: Message = {"role": "system", "content": "ProbeRules"}

#: A tag at which a template's source splits a text, as in `content.split('</think>')`.
_SPLIT_AT_TAG = re.compile(r"""split\(['"]([<\[][^'"]+)['"]""")


class Unrenderable(InputError):
    """This model's template, or its lack of one, cannot express a conversation."""


def reasoning_of(message: Message) -> str:
    """Return the reasoning that a message has under a key of its own, or ""."""
    for key in REASONING_KEYS:
        if message.get(key):
            return message[key]
    return ""


def without_reasoning(message: Message) -> Message:
    """Copy a message without its keys for reasoning."""
    return {key: value for key, value in message.items() if key not in REASONING_KEYS}


def with_defaults(template: str, arguments: dict[str, Any]) -> str:
    """Write default values for a template's variables into it, so that they hold wherever the model is used."""
    lines = []
    for name, value in arguments.items():
        lines.append(f"{{% if {name} is not defined %}}{{% set {name} = {value!r} %}}{{% endif %}}\n")
    return "".join(lines) + template


def _fixed_clock_macro() -> str:
    """Write a Jinja macro that replaces `strftime_now`, as `transformers` lets no Python function into a template."""
    directives = [f"%{letter}" for letter in "aAbBcdDeFHIjmMpSTuUwWxXyYzZ"]
    directives += ["%-d", "%-m", "%-H", "%-I"]
    filters = "".join(f" | replace({directive!r}, {DAY.strftime(directive)!r})" for directive in directives)
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n"


_FIXED_CLOCK = _fixed_clock_macro()


def _content_as_parts(content: Any) -> list[dict[str, str]]:
    if isinstance(content, list):
        return content
    return [{"type": "text", "text": content or ""}]


def _reasoning_under_key(key: str, message: Message) -> Message:
    return {**without_reasoning(message), key: reasoning_of(message)}


def _reasoning_as_part(message: Message) -> Message:
    parts = [{"type": "thinking", "thinking": reasoning_of(message)}, *_content_as_parts(message["content"])]
    return {**without_reasoning(message), "content": parts}


def _unchanged(message: Message) -> Message:
    return message


def _arguments_as_text(message: Message) -> Message:
    calls = []
    for call in message["tool_calls"]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        calls.append({**call, "function": {**call["function"], "arguments": arguments}})
    return {**message, "tool_calls": calls}


def _null_content(message: Message) -> Message:
    return {**message, "content": message["content"] or None}


def _arguments_as_text_and_null_content(message: Message) -> Message:
    return _null_content(_arguments_as_text(message))


# The forms that templates want, the usual one first.
_REASONING_FORMS: list[MessageForm] = [partial(_reasoning_under_key, key) for key in REASONING_KEYS]
_REASONING_FORMS.append(_reasoning_as_part)
_CALL_FORMS: list[MessageForm] = [_unchanged, _arguments_as_text, _null_content, _arguments_as_text_and_null_content]


def _system_as_user(messages: list[Message]) -> list[Message]:
    """Put the system prompt at the start of the user's first turn."""
    system, *rest = messages
    if not rest or rest[0]["role"] != "user":
        return [{**system, "role": "user"}, *rest]
    question, *later = rest
    content = f"{system['content']}\n\n{question['content']}".lstrip()
    return [{**question, "content": content}, *later]


class ChatTemplate:
    """A tokenizer's chat template, with the traits that probing has found in it."""

    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

        # A template that does not show content given as text wants a list of parts. Later probes depend on this.
        self._wants_parts = False
        if PROBE_QUESTION["content"] not in self._probe(PROBE_QUESTION):
            self._wants_parts = True

        self.has_system_role = _PROBE_SYSTEM["content"] in self._probe(_PROBE_SYSTEM, PROBE_QUESTION)
        self._call_form = self._find_call_form()
        self._reasoning_form = self._find_reasoning_form()
        #: The tag up to which the template removes an earlier answer's text, such as `</think>`.
        self.thought_end = self._find_thought_end()

    @property
    def writes_reasoning(self) -> bool:
        """Whether the template writes a turn's reasoning, if it is given apart from the turn's text."""
        return self._reasoning_form is not None

    def render(self, messages: list[Message], tools: Tools = None, *, as_prompt: bool = False) -> str:
        """Render a conversation. `as_prompt` adds what asks the model for the next turn. Raises `Unrenderable`."""
        if messages and messages[0]["role"] == "system" and not self.has_system_role:
            messages = _system_as_user(messages)
        return self._apply([self._in_wanted_form(message) for message in messages], tools, as_prompt)

    def _in_wanted_form(self, message: Message) -> Message:
        if message.get("tool_calls"):
            message = self._call_form(message)
        if self._reasoning_form and reasoning_of(message):
            message = self._reasoning_form(message)
        return message

    def _apply(self, messages: list[Message], tools: Tools, as_prompt: bool) -> str:
        if self._wants_parts:
            messages = [{**message, "content": _content_as_parts(message["content"])} for message in messages]
        try:
            template = _FIXED_CLOCK + self.tokenizer.get_chat_template(tools=tools)
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template, tokenize=False, add_generation_prompt=as_prompt
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise Unrenderable(f"the chat template refuses the conversation ({first_line(error)})") from None

    def _probe(self, *messages: Message) -> str:
        """Render messages as they are. A conversation that the template refuses gives no text."""
        try:
            return self._apply(list(messages), None, as_prompt=messages[-1]["role"] == "user")
        except Unrenderable:
            return ""

    def _find_call_form(self) -> MessageForm:
        for form in _CALL_FORMS:
            if PROBE_ARGUMENT in self._probe(PROBE_QUESTION, form(PROBE_CALL)):
                return form
        return _unchanged

    def _find_reasoning_form(self) -> MessageForm | None:
        for form in _REASONING_FORMS:
            for turn in (PROBE_ANSWER, self._call_form(PROBE_CALL)):
                text = self._probe(PROBE_QUESTION, form({**turn, "reasoning": PROBE_THOUGHT}))
                # A template that does not know a list of parts prints it, with quotes.
                is_quoted = re.search(f"['\"]{PROBE_THOUGHT}", text)
                if PROBE_THOUGHT in text and not is_quoted:
                    return form
        return None

    def _find_thought_end(self) -> str | None:
        answer = PROBE_ANSWER["content"]
        for tag in ["</think>", *_SPLIT_AT_TAG.findall(str(self.tokenizer.chat_template))]:
            earlier_turn = {**PROBE_ANSWER, "content": f"<think>{PROBE_THOUGHT}{tag}{answer}"}
            text = self._probe(PROBE_QUESTION, earlier_turn, PROBE_QUESTION)
            if answer in text and PROBE_THOUGHT not in text:
                return tag
        return None
