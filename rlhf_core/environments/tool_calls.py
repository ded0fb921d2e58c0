"""Finds the tool calls in a turn, in the format in which the chat template writes them.

A turn is read once from left to right, as thoughts, calls and the text between them. Each call is read to its end
before anything else is looked for, so a tag inside a value is part of that value. `call_syntaxes` reads single calls.

`transformers.parse_response` is not used. It needs a `response_template` for each model. It also cuts a turn at the
first closing tag before it parses a value, so a tool would get only the start of a value that holds such a tag.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..datasets.render.chat_template import Unrenderable
from . import call_syntaxes
from .call_syntaxes import PROBE_KEY, PROBE_TOOL, PROBE_VALUE, TAG, CallSyntax, ParametersByTool, ToolCall

#: A thought that is rendered to find the tags that the template puts around reasoning.
PROBE_THOUGHT = "ProbeIdea"
#: Models write thoughts between these tags even under templates that do not know them.
THINK_OPENING = "<think>"
THINK_CLOSING = "</think>"
_PARSE_ERRORS = (ValueError, SyntaxError, IndexError, TypeError, RecursionError, MemoryError)


class MalformedCall(Exception):
    """A turn has a tool call that cannot be read. The message is written for the model."""


def _names_a_tool(text: str, tools: ParametersByTool) -> bool:
    words = re.findall(r"[\w.-]+", text)
    return not tools.keys().isdisjoint(words)


def _any_of(tags: list[str]) -> str:
    """Return a pattern that matches any of the tags. With no tags, it matches nothing."""
    if not tags:
        return "(?!)"
    return "|".join(re.escape(tag) for tag in tags)


def _tags_of_calls(part_of_probe: str, ordinary_turn: str) -> list[str]:
    """List the tags in a part of the probe that an ordinary turn lacks. `<function=probe_tool>` gives `<function=`."""
    tags = []
    for whole_tag in TAG.findall(part_of_probe):
        tag = re.split(f"{PROBE_TOOL}|{PROBE_KEY}", whole_tag)[0]
        if tag not in ordinary_turn:
            tags.append(tag)
    return tags


class _CallTags:
    """The tags that only tool calls have. Outside a call, such a tag is either mentioned or part of a broken call."""

    #: What stands before a tag that a sentence mentions, as in "use the <tool_call> tag".
    _SENTENCE_BEFORE = re.compile(r"(?:\w[,:]? |>, |[`'\"(*])\Z")
    #: The end of a call's arguments, such as `"Oslo"}}` or `3)]`.
    _END_OF_ARGUMENTS = re.compile(r"""(?:\w|\w ?["'])[)\]}]+\s*\Z""")
    #: A call as plain JSON, such as `{"name": "add", "arguments": {}}`, which a template with tags does not use.
    _CALL_WITHOUT_TAGS = re.compile(
        r'\s*+[\w.-]*+\{\s*"name":\s*"(?P<name>[\w.-]+)",\s*"(?:arguments|parameters|args)":.*\}\s*', re.DOTALL
    )

    def __init__(self, probe: str, ordinary_turn: str) -> None:
        before_value, _, after_value = probe.partition(PROBE_VALUE)
        name_position = before_value.rindex(PROBE_TOOL)

        #: The tags before the tool's name.
        self.opening = []
        inner = []
        for tag in _tags_of_calls(before_value, ordinary_turn):
            if before_value.index(tag) < name_position:
                self.opening.append(tag)
            else:
                inner.append(tag)
        value_end = TAG.match(after_value.lstrip())
        if value_end:
            inner += _tags_of_calls(value_end[0], ordinary_turn)
        #: The tags after the last argument.
        self.closing = [tag for tag in _tags_of_calls(after_value, ordinary_turn) if tag not in inner]

        self._any_tag = re.compile(_any_of([*self.opening, *inner, *self.closing]))
        #: A mention of both tags, as in "between <tool_call>...</tool_call>".
        self._empty_pair = re.compile(rf"(?<=[ `])(?:{_any_of(self.opening)})[ .…]*+(?:{_any_of(self.closing)})")
        self._rest_of_a_call = re.compile(rf"\s*+(?:{_any_of([*inner, *self.closing])})")

    def check(self, text: str, tools: ParametersByTool, follows_a_call: bool, precedes_a_call: bool) -> None:
        """Raise `ValueError` if a text that lies outside all calls holds a part of a call."""
        if self.opening and not follows_a_call and not precedes_a_call:
            self._check_for_call_without_tags(text, tools)

        text = self._empty_pair.sub("", text)
        first_opening = None
        previous_tag_end = 0
        for tag in self._any_tag.finditer(text):
            if self._is_mentioned(text, tag):
                continue
            if tag[0] in self.opening:
                first_opening = first_opening or tag
            elif first_opening:
                raise ValueError(f"what follows {first_opening[0]} is no call")
            else:
                # One closing tag too many after a call does no harm, unless it closes more arguments.
                is_extra_closing = follows_a_call and tag[0] in self.closing
                if not is_extra_closing or self._looks_like_arguments(text[previous_tag_end : tag.start()], tools):
                    raise ValueError(f"{tag[0]} stands outside a call")
            previous_tag_end = tag.end()

        if first_opening:
            opens_the_next_call = precedes_a_call and not _names_a_tool(text[first_opening.end() :], tools)
            if not opens_the_next_call:
                raise ValueError(f"what follows {first_opening[0]} is no call")

    def _check_for_call_without_tags(self, text: str, tools: ParametersByTool) -> None:
        for part in TAG.split(text):
            call = self._CALL_WITHOUT_TAGS.fullmatch(part)
            if call and call["name"] in tools:
                raise ValueError("it is not written in the form that the prompt shows")

    def _is_mentioned(self, text: str, tag: re.Match[str]) -> bool:
        """Return whether a tag is only a word in a sentence."""
        before = text[max(0, tag.start() - 3) : tag.start()]
        if not self._SENTENCE_BEFORE.search(before):
            return False
        return not self._rest_of_a_call.match(text, tag.end())

    def _looks_like_arguments(self, text: str, tools: ParametersByTool) -> bool:
        return _names_a_tool(text, tools) or bool(self._END_OF_ARGUMENTS.search(text[-100:]))


@dataclass(frozen=True)
class _TurnSpan:
    """A part of a turn that is not plain text. A span with no calls is a thought, or a call that is only quoted."""

    start: int
    end: int
    calls: list[ToolCall]


class CallFormat:
    """Reads the tool calls in the turns of one chat template. `infer_format` builds it."""

    def __init__(
        self, syntax: CallSyntax, tags: _CallTags, thought_tags: dict[str, str], prompt_thought_closing: str | None
    ) -> None:
        self.syntax = syntax
        self.tags = tags
        #: The tag that closes a thought, by the text that opens it.
        self.thought_tags = thought_tags
        #: The tag that closes the thought in which each turn begins. None if the prompt does not open a thought.
        self.prompt_thought_closing = prompt_thought_closing
        self._thought_or_call = re.compile(f"{_any_of(list(thought_tags))}|{syntax.head.pattern}")

    def read(self, text: str, tools: list[dict[str, Any]]) -> tuple[str, list[ToolCall]]:
        """Split a turn into the text before its first call, and its calls. Raises `MalformedCall` for a broken call."""
        parameters_by_tool = {}
        for tool in tools:
            function = tool["function"]
            parameters_by_tool[function["name"]] = function.get("parameters") or {}

        try:
            content, calls = self._split(text, parameters_by_tool)
            for call in calls:
                if not isinstance(call.name, str) or not isinstance(call.arguments, dict):
                    raise ValueError("it needs a name, and arguments by name")
            # This refuses what JSON or UTF-8 cannot hold, such as NaN, a set or half of a surrogate pair.
            encoded = json.dumps(calls, ensure_ascii=False, allow_nan=False).encode()
            plain_calls = json.loads(encoded)
        except _PARSE_ERRORS as error:
            raise MalformedCall(f"Error: the tool call could not be read ({error}).") from None
        return content, [ToolCall(name, arguments) for name, arguments in plain_calls]

    def _split(self, text: str, tools: ParametersByTool) -> tuple[str, list[ToolCall]]:
        """Collect the calls of all spans, and check that the text between the spans holds no broken call."""
        end_of_turn = _TurnSpan(len(text), len(text), [])
        spans = [*self._spans(text, tools), end_of_turn]

        content = text
        calls: list[ToolCall] = []
        position = 0
        for span in spans:
            between = text[position : span.start]
            self.tags.check(between, tools, follows_a_call=bool(calls), precedes_a_call=bool(span.calls))
            if span.calls and not calls:
                content = text[: span.start].rstrip()
                for tag in reversed(self.tags.opening):
                    content = content.removesuffix(tag).rstrip()
            calls += span.calls
            position = span.end
        return content, calls

    def _spans(self, text: str, tools: ParametersByTool) -> Iterator[_TurnSpan]:
        """Yield a turn's thoughts and calls from left to right."""
        position = 0
        if self.prompt_thought_closing:
            # A model that sees no need to think goes straight to a call, and never closes the prompt's thought.
            position = self._end_of_thought(text, 0, self.prompt_thought_closing, tools) or 0
            yield _TurnSpan(0, position, [])

        never_closed = set()
        while opening := self._thought_or_call.search(text, position):
            head = self.syntax.head.match(text, opening.start())
            if head:
                calls, position = self.syntax.read(text, head, tools)
                yield _TurnSpan(head.start(), position, calls)
                continue

            position = opening.end()
            if opening[0] in never_closed:
                continue
            end = self._end_of_thought(text, position, self.thought_tags[opening[0]], tools)
            if end is None and text[: opening.start()].strip():
                # An unclosed tag in the middle of a turn is only mentioned.
                never_closed.add(opening[0])
                continue
            position = end or len(text)
            yield _TurnSpan(opening.start(), position, [])

    def _end_of_thought(self, text: str, start: int, closing_tag: str, tools: ParametersByTool) -> int | None:
        """Return the position after the first closing tag that is not inside a call. None if there is no such tag."""
        while True:
            position = text.find(closing_tag, start)
            if position < 0:
                return None
            end_of_call = self._end_of_call_around(text, start, position, tools)
            if end_of_call is None:
                return position + len(closing_tag)
            start = end_of_call

    def _end_of_call_around(self, text: str, start: int, position: int, tools: ParametersByTool) -> int | None:
        """Return the end of the call that begins after `start` and contains `position`. None if there is none."""
        heads = list(self.syntax.head.finditer(text, start, position))
        if not heads:
            return None
        call_start = heads[-1].start()

        # A call that a thought only begins must not swallow the real call after it.
        next_head = self.syntax.head.search(text, position)
        limit = next_head.start() if next_head else len(text)
        call_text = text[call_start:limit]
        head = self.syntax.head.match(call_text)
        if not head:
            return None

        try:
            calls, length = self.syntax.read(call_text, head, tools)
        except _PARSE_ERRORS:
            return None
        if calls and call_start + length > position:
            return call_start + length
        return None


def infer_thought_tags(prompt: str, ordinary_turn: str) -> tuple[dict[str, str], str | None]:
    """Work out how a template marks reasoning, from a prompt and a turn with the thought `PROBE_THOUGHT`.

    Returns the tag that closes a thought, by the text that opens it. The second result is the tag that closes the
    thought which the prompt opens, if it opens one.
    """
    thought_tags = {THINK_OPENING: THINK_CLOSING}
    prompt_thought_closing = None
    if prompt.rstrip().endswith(THINK_OPENING):
        prompt_thought_closing = THINK_CLOSING
    before_thought, _, after_thought = ordinary_turn.partition(PROBE_THOUGHT)
    tags_after_thought = TAG.findall(after_thought)
    if tags_after_thought and before_thought.strip():
        thought_tags[before_thought.strip()] = tags_after_thought[0]
    elif tags_after_thought:
        prompt_thought_closing = tags_after_thought[0]
    return thought_tags, prompt_thought_closing


def infer_format(prompt: str, probe: str, ordinary_turn: str) -> CallFormat:
    """Work out a template's format of tool calls, from a prompt and two turns that it has rendered.

    `probe` is a turn that calls `PROBE_TOOL`. `ordinary_turn` has the thought `PROBE_THOUGHT`, and then an answer.
    Raises `Unrenderable` if no known syntax reads the probe back.
    """
    probe = probe.rpartition(THINK_CLOSING)[2]
    thought_tags, prompt_thought_closing = infer_thought_tags(prompt, ordinary_turn)
    tags_after_thought = TAG.findall(ordinary_turn.partition(PROBE_THOUGHT)[2])

    syntax_builders: list[Callable[[str], CallSyntax]] = [
        call_syntaxes.BareJson,
        call_syntaxes.MarkedJson,
        call_syntaxes.PythonCall,
        call_syntaxes.NameThenJson,
        lambda probe: call_syntaxes.AddressedMessage(probe, tags_after_thought),
        call_syntaxes.TaggedArguments,
    ]
    for build_syntax in syntax_builders:
        with suppress(ValueError, IndexError, MalformedCall):
            syntax = build_syntax(probe)
            call_format = CallFormat(syntax, _CallTags(probe, ordinary_turn), thought_tags, prompt_thought_closing)
            _, calls = call_format.read(probe, tools=[])
            if calls == [ToolCall(PROBE_TOOL, {PROBE_KEY: PROBE_VALUE})]:
                return call_format
    raise Unrenderable(
        "the chat template does not write tool calls, or not in a form that can be read back. Set model.chat_template "
        "to one that does, or leave `tools` out and read the calls from the text"
    )
