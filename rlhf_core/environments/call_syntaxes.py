"""Parsers for the ways in which chat templates write one tool call.

No model is known by name. Each parser is built from a probe: a known call, as the template has rendered it. A
constructor raises `ValueError` or `IndexError` if the probe is not in its syntax.
"""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any, NamedTuple, Protocol

from .argument_types import Schema, parse_argument, parse_literal

#: The probe is the call `probe_tool(probe_key="ProbeValue")`.
PROBE_TOOL = "probe_tool"
PROBE_KEY = "probe_key"
PROBE_VALUE = "ProbeValue"

#: A tag such as `<tool_call>` or `[TOOL_CALLS]`.
TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")
#: The name of a tool or of an argument.
_NAME = r"[\w.-]++"
_JSON = json.JSONDecoder(strict=False)
_JSON_SPELLINGS = {"None": "null", "True": "true", "False": "false"}

#: The schema of each tool's arguments, by the tool's name.
ParametersByTool = dict[str, Schema]


class ToolCall(NamedTuple):
    """A call as the model wrote it. The types of its parts are not checked yet."""

    name: Any
    arguments: Any


class CallSyntax(Protocol):
    """A parser for one way of writing tool calls."""

    #: Matches at each place where a call may begin.
    head: re.Pattern[str]

    def read(self, text: str, head: re.Match[str], tools: ParametersByTool) -> tuple[list[ToolCall], int]:
        """Return the calls that begin at `head`, and the position at which they end.

        The list is empty if this is only text. Raises `ValueError` or `SyntaxError` if a call begins here but cannot
        be read.
        """


def _from_last_tag(text: str) -> str:
    """Return the end of a text, from the bracket that opens its last tag."""
    start = max(0, text.rfind("<"), text.rfind("["))
    return text[start:].lstrip()


def _with_any_spacing(text: str) -> str:
    """Return a pattern that matches a text, with any amount of white space wherever the text has some."""
    return r"\s*+".join(re.escape(word) for word in text.split())


def _text_before(text: str, position: int) -> str:
    """Return enough of the text before a position to tell what stands there."""
    return text[max(0, position - 100) : position]


class _JsonObjects:
    """The base of the syntaxes that write `{"name": "add", "arguments": {"a": 1}}`, under the template's own keys."""

    def __init__(self, probe: str) -> None:
        self.name_key = re.findall(rf'"(\w+)":\s*"{PROBE_TOOL}"', probe)[0]
        self.arguments_key = re.findall(rf'"(\w+)":\s*"?\{{\s*\\?"{PROBE_KEY}', probe)[0]
        self.accepted_arguments_keys = (self.arguments_key, "arguments", "parameters")
        keys_in_probe = re.findall(r'"(\w+)":', probe)
        self.known_keys = {*keys_in_probe, *self.accepted_arguments_keys, "type", "id"}

        before_object = probe[: probe.index("{")]
        #: What the template writes before the object, or before the list of objects.
        self.prefix = before_object.rstrip().removesuffix("[").strip()

    @staticmethod
    def objects_in(value: Any) -> list[Any]:
        """Return a list of objects from one object or a list. Unwrap the `function` key that OpenAI's API adds."""
        items = value if isinstance(value, list) else [value]
        objects = []
        for item in items:
            if isinstance(item, dict) and isinstance(item.get("function"), dict):
                objects.append(item["function"])
            else:
                objects.append(item)
        return objects

    def as_call(self, json_object: Any) -> ToolCall:
        """Take the name and the arguments out of a JSON object."""
        if not isinstance(json_object, dict):
            raise ValueError("it is no JSON object")

        present_keys = [key for key in self.accepted_arguments_keys if key in json_object]
        unknown_keys = json_object.keys() - self.known_keys
        if unknown_keys and not present_keys:
            raise ValueError(f'its arguments belong in "{self.arguments_key}"')

        arguments = json_object[present_keys[0]] if present_keys else None
        if arguments is None:
            arguments = {}
        elif isinstance(arguments, str):
            arguments = parse_literal(arguments)
        return ToolCall(json_object.get(self.name_key), arguments)


class MarkedJson(_JsonObjects):
    """Reads `<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>`, or a list of objects after a marker."""

    #: The gap before a further object inside the same pair of tags.
    _GAP_BEFORE_OBJECT = re.compile(r'[\s,;]*+(?=\{\s*")')
    #: A key that follows the end of the object, as in `}, "days": 3`.
    _STRAY_KEY = re.compile(r'[\s}\],]*+"\w+"\s*:')

    def __init__(self, probe: str) -> None:
        super().__init__(probe)
        possible_markers = TAG.findall(self.prefix) or self.prefix.split()
        marker = possible_markers[-1]
        after_marker = _with_any_spacing(self.prefix.rpartition(marker)[2])
        self.head = re.compile(
            rf"{re.escape(marker)}\s*+"
            rf"(?:{after_marker}|```(?:json)?)?\s*+"  # what the template writes next, or a code fence
            r"(?=\{|\[\s*\{)"  # an object, or a list of objects
        )
        self.is_closed_by_a_tag = bool(TAG.search(probe, probe.rindex("}")))

    def read(self, text: str, head: re.Match[str], tools: ParametersByTool) -> tuple[list[ToolCall], int]:
        """Read the objects after the marker."""
        value, end = _JSON.raw_decode(text, head.end())
        objects = self.objects_in(value)
        if self.is_closed_by_a_tag:
            while gap := self._GAP_BEFORE_OBJECT.match(text, end):
                value, end = _JSON.raw_decode(text, gap.end())
                objects += self.objects_in(value)

        if self._STRAY_KEY.match(text, end):
            raise ValueError("its braces close too early")
        return [self.as_call(json_object) for json_object in objects], end


class BareJson(_JsonObjects):
    """Reads `{"name": "add", "parameters": {"a": 1}}` with no marker.

    Only its keys and its place in the turn tell a call from other JSON.
    """

    head = re.compile(r"""(?:\[\s*+)?\{\s*+["']""")
    #: Before an object: the end of a line, a sentence, a tag or another object.
    _BREAK_BEFORE = re.compile(r"(?:\A|[\n>}.:!?;]|\},)[ \t]*\Z")
    #: After an object: the end of the line, a tag or another object.
    _BREAK_AFTER = re.compile(r"[ \t;,]*+(?:\Z|[\r\n<{])")
    #: Before an object: nothing but the start of the turn, a tag or another object.
    _NO_WORDS_BEFORE = re.compile(r"(?:\A|[>}])[\s;,]*\Z")
    _CODE_FENCE_BEFORE = re.compile(r"```\w*\s*\Z")

    def __init__(self, probe: str) -> None:
        super().__init__(probe)
        if self.prefix:
            raise ValueError("calls have a mark")

    def read(self, text: str, head: re.Match[str], tools: ParametersByTool) -> tuple[list[ToolCall], int]:
        """Read the JSON at `head` as calls, if it looks like calls and is not part of a sentence."""
        start = head.start()
        before = _text_before(text, start)
        follows_a_break = self._BREAK_BEFORE.search(before) and not self._CODE_FENCE_BEFORE.search(before)

        try:
            value, end = _JSON.raw_decode(text, start)
        except (ValueError, RecursionError) as error:
            error_position = getattr(error, "pos", len(text))
            newline = text.find("\n", start)
            end_of_line = len(text) if newline < 0 else newline + 1
            broken_json = text[start : max(error_position, end_of_line)]
            if follows_a_break and self._resembles_a_call(broken_json, tools):
                raise

            # A quotation mark that is left open runs into the next line, where a real call may begin.
            newline_before_error = text.rfind("\n", start, error_position)
            if newline_before_error >= 0:
                return [], newline_before_error + 1
            if follows_a_break:
                return [], end_of_line
            return [], error_position

        objects = self.objects_in(value)
        stands_alone = follows_a_break and (self._NO_WORDS_BEFORE.search(before) or self._BREAK_AFTER.match(text, end))
        if stands_alone and all(self._is_call(json_object, tools) for json_object in objects):
            return [self.as_call(json_object) for json_object in objects], end
        return [], end

    def _is_call(self, json_object: Any, tools: ParametersByTool) -> bool:
        """Return whether an object has a name, and at least two of the three other signs of a call."""
        if not isinstance(json_object, dict) or not isinstance(json_object.get(self.name_key), str):
            return False
        names_a_tool = json_object[self.name_key] in tools
        has_arguments = any(key in json_object for key in self.accepted_arguments_keys)
        has_no_other_keys = json_object.keys() <= self.known_keys
        return [names_a_tool, has_arguments, has_no_other_keys].count(True) >= 2

    def _resembles_a_call(self, broken_json: str, tools: ParametersByTool) -> bool:
        """Return whether JSON that cannot be parsed was meant as a call."""
        names = re.findall(rf"""["']{self.name_key}["']\s*:\s*["']({_NAME})""", broken_json)
        if not names:
            return False
        return names[0] in tools or f'"{self.arguments_key}"' in broken_json


class NameThenJson:
    """Reads `[TOOL_CALLS]add[ARGS]{"a": 1}`. The keys may be bare, and a token may replace the quotation mark."""

    def __init__(self, probe: str) -> None:
        before_name, after_name = probe.rsplit(PROBE_TOOL, 1)
        marker = _from_last_tag(before_name)
        has_tags_only_after_name = TAG.search(after_name) and not TAG.search(before_name)
        if not marker or has_tags_only_after_name:
            raise ValueError("no mark stands before the name")

        before_arguments = after_name[: after_name.index("{")]
        if re.search(r"\d", before_arguments):
            # The template writes the call's number or id there, and the model will write another.
            gap = r"[^{}]{0,100}?"
        else:
            gap = rf"\s*+{_with_any_spacing(before_arguments)}\s*+"
        self.head = re.compile(rf"{_with_any_spacing(marker)}\s*+(?P<name>{_NAME}){gap}(?=\{{)")

        #: What the template writes on both sides of a string.
        self.quote = re.findall(rf'\{{\s*"?{PROBE_KEY}"?:\s*(.+?){PROBE_VALUE}', probe)[0]
        quote = re.escape(self.quote)
        self._token = re.compile(
            r"\s*+(?:"
            rf"{quote}(?P<text>.*?){quote}"  # a string in the template's own quotes
            r"|(?P<sign>[{}\[\],:])"
            r'|(?P<json>"(?:\\.|[^"\\])*+")'  # a string in JSON's quotes
            rf"|(?P<bare>(?:(?!{quote})[^{{}}\[\],:])++)(?P<colon>(?=:))?"  # 12 or None, or a key if a colon follows
            r")",
            re.DOTALL,
        )

    def read(self, text: str, head: re.Match[str], tools: ParametersByTool) -> tuple[list[ToolCall], int]:
        """Read the arguments that follow the tool's name."""
        if self.quote == '"':
            arguments, end = _JSON.raw_decode(text, head.end())
        else:
            arguments, end = self._decode_with_own_quotes(text, head.end())
        return [ToolCall(head["name"], arguments)], end

    def _decode_with_own_quotes(self, text: str, position: int) -> tuple[Any, int]:
        """Parse `{a:<q>text<q>,b:None}` by rewriting it as JSON. Return the value and its end."""
        json_pieces = []
        depth = 0
        while token := self._token.match(text, position):
            position = token.end()
            json_pieces.append(self._as_json(token))
            if token["sign"] == "{":
                depth += 1
            elif token["sign"] == "}":
                depth -= 1
            if depth == 0:
                return _JSON.decode("".join(json_pieces)), position
        raise ValueError("its arguments are not closed")

    def _as_json(self, token: re.Match[str]) -> str:
        if token["text"] is not None:
            return json.dumps(token["text"])
        if token["colon"] is not None:
            return json.dumps(token["bare"].strip())
        if token["bare"]:
            word = token["bare"].strip()
            return _JSON_SPELLINGS.get(word, word)
        return token["sign"] or token["json"]


class AddressedMessage:
    """Reads ` to=functions.add<|channel|>commentary<|message|>{"a": 1}`: a message whose header names the tool.

    In this syntax, a turn is a series of messages. The same words in the body of a message are only text.
    """

    def __init__(self, probe: str, tags_between_messages: list[str]) -> None:
        before_name, after_name = probe.rsplit(PROBE_TOOL, 1)
        header = after_name[: after_name.index("{")]
        self.body_start_tag = TAG.findall(header)[-1]
        self.body_end_tags = [tag for tag in tags_between_messages if tag not in probe]

        # In the example above, the address is "to=" and the namespace is "functions.".
        address, namespace = re.findall(r"^\s*(\S+?)(\w+\.)?$", before_name)[0]
        self.head = re.compile(rf"(?<!\w){re.escape(address)}(?:{re.escape(namespace)})?(?P<name>{_NAME})")
        self._rest_of_header = re.compile(rf"[^{{}}]{{0,100}}?{re.escape(self.body_start_tag)}\s*")

    def read(self, text: str, head: re.Match[str], tools: ParametersByTool) -> tuple[list[ToolCall], int]:
        """Read the message's body as the arguments. If `head` is itself inside a body, skip to the end of that."""
        if self._is_inside_a_body(text, head.start()):
            positions = [text.find(tag, head.end()) for tag in self.body_end_tags]
            body_ends = [position for position in positions if position >= 0]
            return [], min(body_ends, default=len(text))

        header = self._rest_of_header.match(text, head.end())
        if not header:
            raise ValueError(f"it has no {self.body_start_tag}")
        arguments, end = _JSON.raw_decode(text, header.end())
        return [ToolCall(head["name"], arguments)], end

    def _is_inside_a_body(self, text: str, position: int) -> bool:
        body_start = text.rfind(self.body_start_tag, 0, position)
        if body_start < 0:
            return False
        return all(text.find(tag, body_start, position) < 0 for tag in self.body_end_tags)


class _BareWordsAsConstants(ast.NodeTransformer):
    """Turns JSON's `true`, `false` and `null` into constants, and any other bare word into a string."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(parse_literal(node.id))


class PythonCall:
    """Reads `<calls>[add(a=1)]</calls>`, where a value may also be JSON."""

    _STRING = (
        r"'''(?:\\.|[^\\])*?'''"  # '''text'''
        r'|"""(?:\\.|[^\\])*?"""'  # """text"""
        r"|'(?:\\.|[^'\\])*+'"  # 'text'
        r'|"(?:\\.|[^"\\])*+"'  # "text"
    )

    def __init__(self, probe: str) -> None:
        before_call, after_key = probe.split(f"{PROBE_TOOL}({PROBE_KEY}")
        opening_tag = re.escape(TAG.findall(before_call)[-1])
        closing_tag = re.escape(TAG.findall(after_key)[0])
        self.head = re.compile(rf"{opening_tag}\s*+(?=\[?\s*+{_NAME}\()")
        self._token = re.compile(
            rf"(?P<end>{closing_tag})"
            rf"|(?P<string>{self._STRING})"
            rf"|(?P<name>(?<![\w.-]){_NAME}(?=\s*[(=]))"  # the "add" and the "a" of add(a=1)
            r"|['\"]",  # a quotation mark that is never closed
            re.DOTALL,
        )

    def read(self, text: str, head: re.Match[str], tools: ParametersByTool) -> tuple[list[ToolCall], int]:
        """Parse the code between the tags. Each statement is a call, or a list of calls."""
        code, real_names, end = self._extract_code(text, head.end())
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(code).body

        calls = []
        for statement in statements:
            expression = getattr(statement, "value", statement)
            nodes = expression.elts if isinstance(expression, ast.List | ast.Tuple) else [expression]
            for node in nodes:
                calls.append(self._as_call(node, real_names))
        return calls, end

    def _extract_code(self, text: str, position: int) -> tuple[str, dict[str, str], int]:
        """Return the code up to the closing tag as valid Python, the real names of its placeholders, and its end.

        The names of tools and arguments are replaced by placeholders, since Python would refuse `get-time` or `from`.
        """
        pieces = []
        real_names: dict[str, str] = {}
        for token in self._token.finditer(text, position):
            pieces.append(text[position : token.start()])
            position = token.end()
            if token["end"]:
                return "".join(pieces).strip(), real_names, position
            if token["string"]:
                pieces.append(self._as_python_string(token["string"]))
            elif token["name"]:
                placeholder = f"_{len(real_names)}"
                real_names[placeholder] = token["name"]
                pieces.append(placeholder)
            else:
                raise ValueError("a quotation mark is not closed")
        raise ValueError("a tag is not closed")

    @staticmethod
    def _as_python_string(string: str) -> str:
        """Rewrite a string literal that Python would misread, because it has JSON's escapes or a bare line break."""
        with suppress(ValueError):
            return repr(_JSON.decode(string))
        return string.replace("\\\n", "").replace("\n", "\\n").replace("\r", "\\r")

    @staticmethod
    def _as_call(node: ast.AST, real_names: dict[str, str]) -> ToolCall:
        if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name) or node.args:
            raise ValueError("every argument needs its name")

        arguments = {}
        for keyword in node.keywords:
            key = real_names.get(keyword.arg or "")
            if key is None or key in arguments:
                raise ValueError("every argument needs a name of its own")
            try:
                arguments[key] = ast.literal_eval(_BareWordsAsConstants().visit(keyword.value))
            except ValueError:
                raise ValueError(f"the value of {key} is not a literal") from None
        return ToolCall(real_names.get(node.func.id), arguments)


class TaggedArguments:
    """Reads `<function=add><parameter=a>1</parameter></function>`, where only the schema says which values are text.

    Nothing is escaped. So a closing tag ends a value only if the next argument or the end of the call follows it.
    """

    def __init__(self, probe: str) -> None:
        # The comments show each part for the example above.
        before_name, after_name = probe.rsplit(PROBE_TOOL, 1)
        before_key, before_value, after_value = re.split(f"{PROBE_KEY}|{PROBE_VALUE}", after_name)
        call_start = _from_last_tag(before_name)  # <function=
        key_start = _from_last_tag(before_key)  # <parameter=
        name_end = before_key.removesuffix(key_start)  # >
        value_end, call_end, *outer_closing_tags = TAG.findall(after_value)  # </parameter> and </function>

        next_part = rf"\s*+(?:{re.escape(key_start)}|{re.escape(call_end)})"
        self.head = re.compile(
            rf"{re.escape(call_start)}\s*+(?P<name>{_NAME}){_with_any_spacing(name_end)}(?={next_part})"
        )
        # Some templates write `string="true"` after the key, to say whether the value is text.
        key_end = _with_any_spacing(before_value).replace("true", "(?P<is_text>true|false)")
        argument_start = rf"{re.escape(key_start)}(?P<key>[^<>\n\"]{{1,200}}+){key_end}"
        self._argument_or_call_end = re.compile(rf"\s*+(?:{argument_start}|{re.escape(call_end)})")
        self._tag_in_value = re.compile(
            rf"{self.head.pattern}|{argument_start}|{re.escape(value_end)}(?P<ends>(?={next_part}))?"
        )
        self.values_have_own_lines = before_value.endswith("\n")

        #: The tag after all of a turn's calls, such as `</tool_call>`. Empty if the template has none.
        self.outer_closing_tag = outer_closing_tags[0] if outer_closing_tags else ""
        #: The tags that may stand right before a call: the outer opening tag, and the end of another call.
        self.tags_before_call = (*TAG.findall(before_name)[-1:], call_end)
        self._after_call = re.compile(rf"\s*+(?:{re.escape(self.outer_closing_tag)}|{re.escape(call_start)}|\Z)")

    def read(self, text: str, head: re.Match[str], tools: ParametersByTool) -> tuple[list[ToolCall], int]:
        """Read the arguments one by one, up to the tag that ends the call."""
        name = head["name"]
        parameters = tools.get(name, {})
        arguments = {}
        position = head.end()
        while True:
            tag = self._argument_or_call_end.match(text, position)
            if not tag:
                raise ValueError("a tag is not closed")
            if not tag["key"]:
                break

            key = tag["key"].strip()
            if key in arguments:
                raise ValueError(f"{key} is given twice")
            closing_tag = self._find_value_end(text, tag.end(), parameters)
            value = text[tag.end() : closing_tag.start()]
            if self.values_have_own_lines:
                value = value.removeprefix("\n").removesuffix("\n")
            text_mark = tag.groupdict().get("is_text")
            marked_as_text = None if text_mark is None else text_mark == "true"
            arguments[key] = parse_argument(value, parameters, key, marked_as_text)
            position = closing_tag.end()

        end = tag.end()
        # In "between <tool_call> and </tool_call>", the word between the tags is no tool.
        follows_a_word = text.endswith((" ", "`"), 0, head.start())
        is_a_phrase = follows_a_word and not arguments and name not in tools
        if is_a_phrase or self._is_quoted(text, head.start(), end):
            return [], end
        return [ToolCall(name, arguments)], end

    def _find_value_end(self, text: str, start: int, parameters: Schema) -> re.Match[str]:
        """Find a value's closing tag. An argument that the value quotes, with both of its tags, is part of it."""
        open_arguments = 0
        quotes_a_call = False
        for tag in self._tag_in_value.finditer(text, start):
            if tag["name"]:
                quotes_a_call = True
            elif tag["key"]:
                follows_a_tag = _text_before(text, tag.start()).rstrip().endswith(">")
                if follows_a_tag or tag["key"] in (parameters.get("properties") or ()):
                    open_arguments += 1
            elif tag["ends"] is None or (open_arguments and quotes_a_call):
                open_arguments = max(0, open_arguments - 1)
            elif open_arguments:  # the next argument began before this one was closed
                break
            else:
                return tag
        raise ValueError("a tag is not closed")

    def _is_quoted(self, text: str, start: int, end: int) -> bool:
        """Return whether a call is only quoted: it is in a sentence or a code block, with neither outer tag."""
        if not self.outer_closing_tag:
            return False
        before = _text_before(text, start)
        if before.rstrip().endswith(self.tags_before_call) or self._after_call.match(text, end):
            return False

        words_on_same_line = before.rpartition("\n")[2].strip()
        if words_on_same_line or "```" in before:
            return True
        raise ValueError("the tags around it are missing")
