"""Reads tool calls in the format in which a chat template writes them, which is found by rendering a probe.

Templates have four families of format: JSON that holds the name, a name and then JSON, a Python call, and tags around
each key and value. No model is known by name.
"""

import ast
import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ..datasets.template import Unrenderable

NAME, KEY, VALUE, THOUGHT = "probe_tool", "probe_key", "ProbeValue", "ProbeIdea"
END_OF_THOUGHT = "</think>"
_TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")
_WORD = r"([\w.-]+)"
_JSON = json.JSONDecoder(strict=False)

#: A tool's name and its arguments.
Call = tuple[Any, Any]
#: Whether this tool's argument is declared as text.
IsText = Callable[[str, str], bool]


class Malformed(Exception):
    """A turn has begun a call that cannot be read. The message is for the model."""


def _lead(before: str) -> str:
    """The end of a text, from its last opening of a tag."""
    return before[max(0, before.rfind("<"), before.rfind("[")) :].lstrip()


def _literal(text: str) -> Any:
    for parse in (_JSON.decode, ast.literal_eval):
        with suppress(ValueError, SyntaxError):
            return parse(text.strip())
    return text


class _NamedJson:
    """`{"name": "add", "arguments": {"a": 1}}`"""

    def __init__(self, probe: str) -> None:
        self.name_key = re.findall(rf'"(\w+)":\s*"{NAME}"', probe)[0]
        self.arguments_key = re.findall(rf'"(\w+)":\s*"?\{{\s*\\?"{KEY}', probe)[0]

    def read(self, text: str, is_text: IsText) -> Iterator[Call]:
        end = 0
        while (start := text.find("{", end)) >= 0:
            call, end = _JSON.raw_decode(text, start)
            arguments = call.get(self.arguments_key, call.get("arguments", {}))
            yield call.get(self.name_key), _literal(arguments) if isinstance(arguments, str) else arguments


class _NameThenJson:
    """`[TOOL_CALLS]add[ARGS]{"a": 1}`, also with bare keys and a token for the quotation mark."""

    def __init__(self, probe: str) -> None:
        self.name = re.compile(re.escape(_lead(probe[: probe.rindex(NAME)])) + _WORD)
        self.quote = re.findall(rf'\{{\s*"?{KEY}"?:\s*(.+?){VALUE}', probe)[0]

    def _as_json(self, text: str) -> str:
        if self.quote == '"':
            return text
        texts_and_keys = re.compile(rf"{re.escape(self.quote)}(.*?){re.escape(self.quote)}|([\w-]+)(?=:)", re.DOTALL)
        return texts_and_keys.sub(lambda found: json.dumps(found[2] or found[1]), text)

    def read(self, text: str, is_text: IsText) -> Iterator[Call]:
        for found in self.name.finditer(text):
            yield found[1], _JSON.raw_decode(self._as_json(text[text.index("{", found.end()) :]))[0]


class _PythonCall:
    """`[add(a=1)]`, where a value may also be JSON."""

    def __init__(self, probe: str) -> None:
        before, after = probe.split(f"{NAME}({KEY}")
        self.opening, self.closing = _TAG.findall(before)[-1], _TAG.findall(after)[0]

    def read(self, text: str, is_text: IsText) -> Iterator[Call]:
        code = text[: text.index(self.closing)].partition(self.opening)[2].strip()
        for line in ast.parse(code).body:
            value = getattr(line, "value", line)
            for call in value.elts if isinstance(value, ast.List) else [value]:
                if not isinstance(call, ast.Call) or call.args:
                    raise ValueError("every argument needs its name")
                values = {each.arg: _literal(ast.get_source_segment(code, each.value) or "") for each in call.keywords}
                yield ast.unparse(call.func), values


class _Tagged:
    """`<function=add><parameter=a>1</parameter></function>`, where only the schema says which values are text."""

    def __init__(self, probe: str) -> None:
        before_name, after_name = probe.rsplit(NAME, 1)
        before_key, between, after = re.split(f"{KEY}|{VALUE}", after_name)
        self.name_lead, self.key_lead = _lead(before_name), _lead(before_key)
        end_of_value, self.end_of_call = _TAG.findall(after)[:2]
        middle = r"\s*".join(map(re.escape, between.split())).replace("true", "(?:true|false)")
        line = r"\n?" if between.endswith("\n") else ""
        value = f"{line}(.*?){line}{re.escape(end_of_value)}"
        self.argument = re.compile(re.escape(self.key_lead) + _WORD + middle + value, re.DOTALL)

    def read(self, text: str, is_text: IsText) -> Iterator[Call]:
        for call in text.split(self.name_lead)[1:]:
            name, pairs = re.findall(_WORD, call)[0], self.argument.findall(call)
            rest = self.argument.sub("", call)
            if self.end_of_call not in rest or self.key_lead in rest:
                raise ValueError("a tag is not closed")
            yield name, {key: value if is_text(name, key) else _literal(value) for key, value in pairs}


_Family = _NamedJson | _NameThenJson | _PythonCall | _Tagged
_FAMILIES: tuple[Callable[[str], _Family], ...] = (_NamedJson, _PythonCall, _NameThenJson, _Tagged)


def _is_text(tools: list[dict[str, Any]]) -> IsText:
    def is_text(name: str, key: str) -> bool:
        tool: dict[str, Any] = next((each["function"] for each in tools if each["function"]["name"] == name), {})
        schema = tool.get("parameters", {}).get("properties", {}).get(key, {})
        return any("string" in each.get("type", ()) for each in schema.get("anyOf", [schema]))

    return is_text


@dataclass(frozen=True)
class CallFormat:
    #: The text with which a turn's calls begin.
    start: str
    family: _Family
    #: What the template writes before a thought, unless its prompt does, and the tag that ends one.
    thought: tuple[str, str]

    def _after_thought(self, text: str) -> int:
        opening, closing = self.thought
        if opening not in text:
            return text.rfind(END_OF_THOUGHT) + 1
        end = text.find(closing, text.index(opening))
        return len(text) if opening and end < 0 else end + 1

    def read(self, text: str, tools: list[dict[str, Any]]) -> tuple[str, list[Call]]:
        """Split a turn into what it says and the calls that it makes. One in its thought is only thought about."""
        at = text.find(self.start, self._after_thought(text))
        if at < 0:
            return text, []
        try:
            calls = list(self.family.read(text[at:], _is_text(tools)))
            if not (calls and all(isinstance(name, str) and isinstance(values, dict) for name, values in calls)):
                raise ValueError("it needs a name, and arguments by name")
            plain = json.loads(json.dumps(calls, ensure_ascii=False, allow_nan=False).encode())
        except (ValueError, SyntaxError, IndexError, TypeError, RecursionError, MemoryError) as error:
            raise Malformed(f"Error: the tool call could not be read ({error}).") from None
        return text[:at].rstrip(), [tuple(call) for call in plain]


def infer_format(probe: str, ordinary: str) -> CallFormat:
    """Find the format from two turns as the template writes them: a call of `NAME`, and a thought with an answer."""
    probe = probe.rpartition(END_OF_THOUGHT)[2]
    before = probe.rpartition(NAME)[0]
    own_tags = [tag for tag in _TAG.findall(before) if tag not in ordinary]
    start = own_tags[0] if own_tags else _TAG.split(before)[-1].strip()
    opening, _, rest = ordinary.partition(THOUGHT)
    thought = (opening.strip(), end[0]) if (end := _TAG.search(rest)) else ("", END_OF_THOUGHT)
    for family in _FAMILIES if start else ():
        with suppress(ValueError, IndexError, Malformed):
            found = CallFormat(start, family(probe), thought)
            if found.read(probe, [])[1] == [(NAME, {KEY: VALUE})]:
                return found
    raise Unrenderable(
        "the chat template does not write tool calls, or not in a form that can be read back. Set model.chat_template "
        "to one that does, or leave `tools` out and read the calls in `step`"
    )
