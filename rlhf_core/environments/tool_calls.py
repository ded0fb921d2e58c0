"""Finds the tool calls in a turn, in the format in which the chat template writes them.

A turn is read once from left to right, as thoughts, calls and the text between them. Each call is read to its end
before anything else is looked for, so a tag inside a value is part of that value. `syntaxes` reads single calls.

`transformers.parse_response` is not used. It needs a `response_template` for each model, and it cuts a turn at the
first closing tag before it parses a value, so it gives a tool the stump of a value that holds one.
"""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..datasets.render.chat_template import Unrenderable
from . import call_syntaxes
from .call_syntaxes import KEY, NAME, TAG, VALUE, Call, Offered, Syntax

THOUGHT = "ProbeIdea"
#: Models write thoughts between these tags also under templates that know nothing of them.
THINK, END_OF_THINK = "<think>", "</think>"
_UNREADABLE = (ValueError, SyntaxError, IndexError, TypeError, RecursionError, MemoryError)


class Malformed(Exception):
    """A turn has begun a call that cannot be read. The message is for the model."""


def _names_a_tool(text: str, tools: Offered) -> bool:
    return not tools.keys().isdisjoint(re.findall(r"[\w.-]+", text))


class _CallTags:
    """The tags that only calls have. Outside a call, one is either talked about or what is left of a broken call."""

    _IN_A_SENTENCE = re.compile(r"(?:\w[,:]? |>, |[`'\"(*])\Z")
    _END_OF_ARGUMENTS = re.compile(r"""(?:\w|\w ?["'])[)\]}]+\s*\Z""")
    _ONLY_JSON = re.compile(
        r'\s*+[\w.-]*+\{\s*"name":\s*"([\w.-]+)",\s*"(?:arguments|parameters|args)":.*\}\s*', re.DOTALL
    )

    def __init__(self, probe: str, ordinary: str) -> None:
        def own(part: str) -> list[str]:
            tags = [re.split(f"{NAME}|{KEY}", tag)[0] for tag in TAG.findall(part)]
            return [tag for tag in tags if tag not in ordinary]

        def pattern(tags: list[str]) -> str:
            return "|".join(map(re.escape, tags)) or "(?!)"

        before, _, after = probe.partition(VALUE)
        name = before.rindex(NAME)
        self.opening = [tag for tag in own(before) if before.index(tag) < name]
        end_of_value = TAG.match(after.lstrip())
        inner = [tag for tag in own(before) if tag not in self.opening] + own(end_of_value[0] if end_of_value else "")
        self.closing = [tag for tag in own(after) if tag not in inner]
        self._any = re.compile(pattern([*self.opening, *inner, *self.closing]))
        self._empty_pair = re.compile(rf"(?<=[ `])(?:{pattern(self.opening)})[ .…]*+(?:{pattern(self.closing)})")
        self._rest_of_a_call = re.compile(rf"\s*+(?:{pattern([*inner, *self.closing])})")

    def _is_talked_about(self, text: str, tag: re.Match[str]) -> bool:
        in_a_sentence = self._IN_A_SENTENCE.search(text[max(0, tag.start() - 3) : tag.start()])
        return bool(in_a_sentence) and not self._rest_of_a_call.match(text, tag.end())

    def _has_arguments(self, text: str, tools: Offered) -> bool:
        """Whether the text before a closing tag is part of a call, so that the tag is not merely one too many."""
        return _names_a_tool(text, tools) or bool(self._END_OF_ARGUMENTS.search(text[-100:]))

    def check(self, text: str, tools: Offered, follows_a_call: bool, precedes_a_call: bool) -> None:
        """Raise `ValueError` if a text outside the calls holds a part of one."""
        for part in TAG.split(text):
            unmarked = self._ONLY_JSON.fullmatch(part)
            if unmarked and unmarked[1] in tools and self.opening and not (follows_a_call or precedes_a_call):
                raise ValueError("it is not written in the form that the prompt shows")
        text = self._empty_pair.sub("", text)
        opened = None
        start = 0
        for tag in self._any.finditer(text):
            if self._is_talked_about(text, tag):
                continue
            if tag[0] in self.opening:
                opened = opened or tag
            elif opened:
                raise ValueError(f"what follows {opened[0]} is no call")
            elif not (follows_a_call and tag[0] in self.closing) or self._has_arguments(
                text[start : tag.start()], tools
            ):
                raise ValueError(f"{tag[0]} stands outside a call")
            start = tag.end()
        if opened and (not precedes_a_call or _names_a_tool(text[opened.end() :], tools)):
            raise ValueError(f"what follows {opened[0]} is no call")


@dataclass(frozen=True)
class _Span:
    """A part of a turn that is not plain text. One with no calls is a thought, or a call that is only quoted."""

    start: int
    end: int
    calls: list[Call]


class CallFormat:
    """Reads the turns of one chat template."""

    def __init__(self, syntax: Syntax, tags: _CallTags, thoughts: dict[str, str], begins_in: str | None) -> None:
        self.syntax = syntax
        self.tags = tags
        #: The tag that ends a thought, by the text that opens it.
        self.thoughts = thoughts
        #: The tag that ends the thought which the prompt has opened, if it has.
        self.begins_in = begins_in
        self._next = re.compile("|".join([*map(re.escape, thoughts), syntax.head.pattern]))

    def _end_of_call_around(self, text: str, start: int, place: int, tools: Offered) -> int | None:
        """Return the end of the call that begins after `start` and has `place` inside it, if there is one."""
        heads = list(self.syntax.head.finditer(text, start, place))
        if not heads:
            return None
        # A call that a thought only begins must not swallow the real one after it.
        following = self.syntax.head.search(text, place)
        alone = text[heads[-1].start() : following.start() if following else len(text)]
        with suppress(*_UNREADABLE):
            if head := self.syntax.head.match(alone):
                calls, length = self.syntax.read(alone, head, tools)
                if calls and heads[-1].start() + length > place:
                    return heads[-1].start() + length
        return None

    def _end_of_thought(self, text: str, start: int, closing: str, tools: Offered) -> int | None:
        """Find the first closing tag that is not in the value of a call."""
        while (place := text.find(closing, start)) >= 0:
            end_of_call = self._end_of_call_around(text, start, place, tools)
            if end_of_call is None:
                return place + len(closing)
            start = end_of_call
        return None

    def _spans(self, text: str, tools: Offered) -> Iterator[_Span]:
        at = 0
        if self.begins_in:
            # Models that see no need to think go straight to a call, and never close the prompt's thought.
            at = self._end_of_thought(text, 0, self.begins_in, tools) or 0
            yield _Span(0, at, [])
        never_closed = set()
        while found := self._next.search(text, at):
            if head := self.syntax.head.match(text, found.start()):
                calls, at = self.syntax.read(text, head, tools)
                yield _Span(head.start(), at, calls)
                continue
            at = found.end()
            if found[0] in never_closed:
                continue
            end = self._end_of_thought(text, at, self.thoughts[found[0]], tools)
            if end is None and text[: found.start()].strip():  # the tag is only talked about
                never_closed.add(found[0])
                continue
            at = end or len(text)
            yield _Span(found.start(), at, [])

    def _split(self, text: str, tools: Offered) -> tuple[str, list[Call]]:
        said = text
        calls: list[Call] = []
        at = 0
        for span in [*self._spans(text, tools), _Span(len(text), len(text), [])]:
            between = text[at : span.start]
            self.tags.check(between, tools, follows_a_call=bool(calls), precedes_a_call=bool(span.calls))
            if span.calls and not calls:
                said = text[: span.start].rstrip()
                for tag in reversed(self.tags.opening):
                    said = said.removesuffix(tag).rstrip()
            calls += span.calls
            at = span.end
        return said, calls

    def read(self, text: str, tools: list[dict[str, Any]]) -> tuple[str, list[Call]]:
        """Split a turn into what it says before its calls, and those calls. Raises `Malformed`."""
        offered = {each["function"]["name"]: each["function"].get("parameters") or {} for each in tools}
        try:
            said, calls = self._split(text, offered)
            if not all(isinstance(name, str) and isinstance(values, dict) for name, values in calls):
                raise ValueError("it needs a name, and arguments by name")
            plain = json.loads(json.dumps(calls, ensure_ascii=False, allow_nan=False).encode())
        except _UNREADABLE as error:
            raise Malformed(f"Error: the tool call could not be read ({error}).") from None
        return said, [tuple(call) for call in plain]


def infer_format(prompt: str, probe: str, ordinary: str) -> CallFormat:
    """Find the format from a prompt and two turns as the template writes them.

    `probe` is a call of `NAME`, and `ordinary` is the thought `THOUGHT` with an answer.
    """
    probe = probe.rpartition(END_OF_THINK)[2]
    thoughts = {THINK: END_OF_THINK}
    begins_in = END_OF_THINK if prompt.rstrip().endswith(THINK) else None
    opening, _, after_thought = ordinary.partition(THOUGHT)
    later_tags = TAG.findall(after_thought)
    if later_tags and opening.strip():
        thoughts[opening.strip()] = later_tags[0]
    elif later_tags:
        begins_in = later_tags[0]
    candidates: list[Callable[[str], Syntax]] = [
        call_syntaxes.BareJson,
        call_syntaxes.MarkedJson,
        call_syntaxes.PythonCall,
        call_syntaxes.NameThenJson,
        lambda probe: call_syntaxes.Addressed(probe, later_tags),
        call_syntaxes.Tagged,
    ]
    for candidate in candidates:
        with suppress(ValueError, IndexError, Malformed):
            found = CallFormat(candidate(probe), _CallTags(probe, ordinary), thoughts, begins_in)
            if found.read(probe, [])[1] == [(NAME, {KEY: VALUE})]:
                return found
    raise Unrenderable(
        "the chat template does not write tool calls, or not in a form that can be read back. Set model.chat_template "
        "to one that does, or leave `tools` out and read the calls in `step`"
    )
