"""Runs a model's chat template, and hands it messages in the form that it reads.

Templates differ in where they expect reasoning, how they take tool calls, and whether they have a system role. Each
trait is found by rendering a small conversation, so that no model is known by name.
"""

import json
import re
from collections.abc import Callable
from datetime import datetime
from typing import Any

from ...errors import InputError, first_line

Message = dict[str, Any]
Tools = list[dict[str, Any]] | None

#: The day that a template sees when it asks for today's date.
DAY = datetime(2026, 7, 1)
_DIRECTIVES = [*(f"%{letter}" for letter in "aAbBcdDeFHIjmMpSTuUwWxXyYzZ"), "%-d", "%-m", "%-H", "%-I"]
_FILTERS = "".join(f" | replace({directive!r}, {DAY.strftime(directive)!r})" for directive in _DIRECTIVES)
#: Takes the place of the function of that name. `transformers` lets no Python function into a template.
_FIXED_CLOCK = "{% macro strftime_now(format) %}{{ format" + _FILTERS + " }}{% endmacro %}\n"
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning", "thought")

QUESTION: Message = {"role": "user", "content": "ProbeQuestion"}
ANSWER: Message = {"role": "assistant", "content": "ProbeAnswer"}
THOUGHT = "ProbeThought"
ARGUMENT = "ProbeValue"
_FUNCTION = {"name": "probe_tool", "arguments": {"key": ARGUMENT}}
CALL: Message = {
    **ANSWER,
    "content": "",
    "tool_calls": [{"id": "probe0001", "type": "function", "function": _FUNCTION}],
}
RESULT: Message = {"role": "tool", "content": "ProbeResult", "name": "probe_tool", "tool_call_id": "probe0001"}


class Unrenderable(InputError):
    """This model's template, or its lack of one, cannot express a conversation."""


def reasoning_of(message: Message) -> str:
    return next((message[key] for key in REASONING_KEYS if message.get(key)), "")


def without_reasoning(message: Message) -> Message:
    return {key: value for key, value in message.items() if key not in REASONING_KEYS}


def _under(key: str) -> Callable[[Message], Message]:
    return lambda message: {**without_reasoning(message), key: reasoning_of(message)}


def _parts_of(content: Any) -> list[dict[str, str]]:
    return content if isinstance(content, list) else [{"type": "text", "text": content or ""}]


def _as_a_part(message: Message) -> Message:
    parts = [{"type": "thinking", "thinking": reasoning_of(message)}, *_parts_of(message["content"])]
    return {**without_reasoning(message), "content": parts}


def _arguments_as_text(message: Message) -> Message:
    def as_text(function: dict[str, Any]) -> dict[str, Any]:
        return {**function, "arguments": json.dumps(function["arguments"], ensure_ascii=False)}

    return {
        **message,
        "tool_calls": [{**call, "function": as_text(call["function"])} for call in message["tool_calls"]],
    }


def _null_content(message: Message) -> Message:
    return {**message, "content": message["content"] or None}


#: The forms that templates want, the usual one first.
_REASONING_FORMS = (*map(_under, REASONING_KEYS), _as_a_part)
_CALL_FORMS: tuple[Callable[[Message], Message], ...] = (
    dict,
    _arguments_as_text,
    _null_content,
    lambda message: _null_content(_arguments_as_text(message)),
)


def _system_as_user(messages: list[Message]) -> list[Message]:
    """Put the system prompt at the start of the user's first turn."""
    system, *rest = messages
    if not rest or rest[0]["role"] != "user":
        return [{**system, "role": "user"}, *rest]
    return [{**rest[0], "content": f"{system['content']}\n\n{rest[0]['content']}".lstrip()}, *rest[1:]]


def with_defaults(template: str, arguments: dict[str, Any]) -> str:
    """Write default values for a template's variables into it, so that they hold wherever the model is used."""
    lines = [
        f"{{% if {k} is not defined %}}{{% set {k} = {value!r} %}}{{% endif %}}\n" for k, value in arguments.items()
    ]
    return "".join(lines) + template


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self._wants_parts = False
        self._wants_parts = QUESTION["content"] not in self._probe(QUESTION)
        self.has_system_role = "ProbeRules" in self._probe({"role": "system", "content": "ProbeRules"}, QUESTION)
        self._call_form = next((f for f in _CALL_FORMS if ARGUMENT in self._probe(QUESTION, f(CALL))), dict)
        self._reasoning_form = next(filter(self._shows_reasoning, _REASONING_FORMS), None)
        #: The mark up to which the template removes an earlier answer's text, such as `</think>`.
        self.thought_end = next(filter(self._cuts_at, self._possible_marks()), None)

    @property
    def writes_reasoning(self) -> bool:
        return self._reasoning_form is not None

    def render(self, messages: list[Message], tools: Tools = None, *, as_prompt: bool = False) -> str:
        """Render a conversation. `as_prompt` adds what asks the model for the next turn. Raises `Unrenderable`."""
        if messages and messages[0]["role"] == "system" and not self.has_system_role:
            messages = _system_as_user(messages)
        return self._run([self._in_its_form(message) for message in messages], tools, as_prompt)

    def _in_its_form(self, message: Message) -> Message:
        if message.get("tool_calls"):
            message = self._call_form(message)
        if self._reasoning_form and reasoning_of(message):
            message = self._reasoning_form(message)
        return message

    def _run(self, messages: list[Message], tools: Tools, as_prompt: bool) -> str:
        if self._wants_parts:
            messages = [{**message, "content": _parts_of(message["content"])} for message in messages]
        try:
            template = _FIXED_CLOCK + self.tokenizer.get_chat_template(tools=tools)
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=template, tokenize=False, add_generation_prompt=as_prompt
            )
        except Exception as error:  # a template is a program, and fails as it likes
            raise Unrenderable(f"the chat template refuses the conversation ({first_line(error)})") from None

    def _probe(self, *messages: Message) -> str:
        """Render messages as they are. A conversation that the template refuses gives no text."""
        try:
            return self._run(list(messages), None, as_prompt=messages[-1]["role"] == "user")
        except Unrenderable:
            return ""

    def _shows_reasoning(self, form: Callable[[Message], Message]) -> bool:
        turns = (form({**turn, "reasoning": THOUGHT}) for turn in (ANSWER, self._call_form(CALL)))
        texts = [self._probe(QUESTION, turn) for turn in turns]
        # A template that does not know a list of parts prints it, with quotes.
        return any(THOUGHT in text and not re.search(f"['\"]{THOUGHT}", text) for text in texts)

    def _possible_marks(self) -> list[str]:
        return ["</think>", *re.findall(r"""split\(['"]([<\[][^'"]+)['"]""", str(self.tokenizer.chat_template))]

    def _cuts_at(self, mark: str) -> bool:
        earlier = {**ANSWER, "content": f"<think>{THOUGHT}{mark}{ANSWER['content']}"}
        text = self._probe(QUESTION, earlier, QUESTION)
        return ANSWER["content"] in text and THOUGHT not in text
