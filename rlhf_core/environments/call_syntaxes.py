"""The ways in which chat templates write one tool call. Each is set up from a probe: a call that a template rendered.

A constructor raises `ValueError` or `IndexError` if the probe is not in its syntax. No model is known by name.
"""

import ast
import json
import re
import warnings
from contextlib import suppress
from typing import Any, Protocol

from .argument_types import Schema, literal, typed

#: The tool, the argument and the value of the probe.
NAME, KEY, VALUE = "probe_tool", "probe_key", "ProbeValue"
TAG = re.compile(r"<[^<>]+>|\[/?[A-Z_]+\]")
_WORD = r"[\w.-]++"
_JSON = json.JSONDecoder(strict=False)

#: A tool's name and its arguments.
Call = tuple[Any, Any]
#: The schema of each tool's arguments, by the tool's name.
Offered = dict[str, Schema]


class Syntax(Protocol):
    #: Matches where a call may begin.
    head: re.Pattern[str]

    def read(self, text: str, head: re.Match[str], tools: Offered) -> tuple[list[Call], int]:
        """Return the calls that begin at `head`, and where they end. No calls means that this is only text.

        Raises `ValueError` or `SyntaxError` if a call begins there and cannot be read.
        """


def lead(before: str) -> str:
    """Return the end of a text, from its last opening of a tag."""
    return before[max(0, before.rfind("<"), before.rfind("[")) :].lstrip()


def _loosely(text: str) -> str:
    """Return a pattern for a text, with any white space where it has some."""
    return r"\s*+".join(map(re.escape, text.split()))


def _preceding(text: str, at: int) -> str:
    """Return enough of the text before a place to tell what stands there."""
    return text[max(0, at - 100) : at]


class _JsonObjects:
    """Reads `{"name": "add", "arguments": {"a": 1}}`, under the keys that the template uses."""

    def __init__(self, probe: str) -> None:
        self.name_key = re.findall(rf'"(\w+)":\s*"{NAME}"', probe)[0]
        own_key = re.findall(rf'"(\w+)":\s*"?\{{\s*\\?"{KEY}', probe)[0]
        self.argument_keys = (own_key, "arguments", "parameters")
        self.known_keys = {*re.findall(r'"(\w+)":', probe), *self.argument_keys, "type", "id"}
        #: What the template writes before the object, or before the list of them.
        self.before = probe[: probe.index("{")].rstrip().removesuffix("[").strip()

    @staticmethod
    def objects(value: Any) -> list[Any]:
        """Return the objects of a list or the one object, out of the `function` in which OpenAI's API has them."""
        listed = value if isinstance(value, list) else [value]
        return [
            each["function"] if isinstance(each, dict) and isinstance(each.get("function"), dict) else each
            for each in listed
        ]

    def call(self, found: Any) -> Call:
        if not isinstance(found, dict):
            raise ValueError("it is no JSON object")
        given = [found[key] for key in self.argument_keys if key in found]
        if not given and found.keys() - self.known_keys:
            raise ValueError(f'its arguments belong in "{self.argument_keys[0]}"')
        arguments = given[0] if given and given[0] is not None else {}
        return found.get(self.name_key), literal(arguments) if isinstance(arguments, str) else arguments


class MarkedJson(_JsonObjects):
    """`<tool_call>{"name": "add", "arguments": {"a": 1}}</tool_call>`, or a list of such objects after a mark."""

    _ANOTHER = re.compile(r'[\s,;]*+(?=\{\s*")')
    _MORE_KEYS = re.compile(r'[\s}\],]*+"\w+"\s*:')

    def __init__(self, probe: str) -> None:
        super().__init__(probe)
        mark = (TAG.findall(self.before) or self.before.split())[-1]
        rest = _loosely(self.before.rpartition(mark)[2])
        self.head = re.compile(rf"{re.escape(mark)}\s*+(?:{rest}|```(?:json)?)?\s*+(?=\{{|\[\s*\{{)")
        self.is_closed_by_a_tag = bool(TAG.search(probe, probe.rindex("}")))

    def read(self, text: str, head: re.Match[str], tools: Offered) -> tuple[list[Call], int]:
        value, end = _JSON.raw_decode(text, head.end())
        found = self.objects(value)
        while self.is_closed_by_a_tag and (another := self._ANOTHER.match(text, end)):
            value, end = _JSON.raw_decode(text, another.end())
            found += self.objects(value)
        if self._MORE_KEYS.match(text, end):
            raise ValueError("its braces close too early")
        return [self.call(each) for each in found], end


class BareJson(_JsonObjects):
    """`{"name": "add", "parameters": {"a": 1}}` with no mark. Its keys and its place tell a call from other JSON."""

    head = re.compile(r"""(?:\[\s*+)?\{\s*+["']""")
    _APART_BEFORE = re.compile(r"(?:\A|[\n>}.:!?;]|\},)[ \t]*\Z")
    _APART_AFTER = re.compile(r"[ \t;,]*+(?:\Z|[\r\n<{])")
    _NO_WORDS_BEFORE = re.compile(r"(?:\A|[>}])[\s;,]*\Z")
    _FENCE = re.compile(r"```\w*\s*\Z")

    def __init__(self, probe: str) -> None:
        super().__init__(probe)
        if self.before:
            raise ValueError("calls have a mark")

    def _is_call(self, found: Any, tools: Offered) -> bool:
        if not (isinstance(found, dict) and isinstance(found.get(self.name_key), str)):
            return False
        is_a_tool = found[self.name_key] in tools
        has_arguments = any(key in found for key in self.argument_keys)
        has_no_other_keys = found.keys() <= self.known_keys
        return sum([is_a_tool, has_arguments, has_no_other_keys]) >= 2

    def _resembles_a_call(self, broken: str, tools: Offered) -> bool:
        names = re.findall(rf"""["']{self.name_key}["']\s*:\s*["']({_WORD})""", broken)
        return bool(names) and (names[0] in tools or f'"{self.argument_keys[0]}"' in broken)

    def read(self, text: str, head: re.Match[str], tools: Offered) -> tuple[list[Call], int]:
        before = _preceding(text, head.start())
        is_apart = self._APART_BEFORE.search(before) and not self._FENCE.search(before)
        try:
            value, end = _JSON.raw_decode(text, head.start())
        except (ValueError, RecursionError) as error:
            fault = getattr(error, "pos", len(text))
            end_of_line = (text.find("\n", head.start()) + 1) or len(text)
            if is_apart and self._resembles_a_call(text[head.start() : max(fault, end_of_line)], tools):
                raise
            # A quotation mark that is left open runs into the next line, where a call may begin.
            line_of_fault = text.rfind("\n", head.start(), fault) + 1
            return [], line_of_fault or (end_of_line if is_apart else fault)
        found = self.objects(value)
        stands_alone = is_apart and (self._NO_WORDS_BEFORE.search(before) or self._APART_AFTER.match(text, end))
        if stands_alone and all(self._is_call(each, tools) for each in found):
            return [self.call(each) for each in found], end
        return [], end


class NameThenJson:
    """`[TOOL_CALLS]add[ARGS]{"a": 1}`, also with bare keys and a token for the quotation mark."""

    def __init__(self, probe: str) -> None:
        before, after = probe.rsplit(NAME, 1)
        if not lead(before) or not (TAG.search(before) or TAG.search(after) is None):
            raise ValueError("no mark stands before the name")
        between = after[: after.index("{")]
        # The template may write the call's number or id there, and the model writes another.
        gap = r"[^{}]{0,100}?" if re.search(r"\d", between) else rf"\s*+{_loosely(between)}\s*+"
        self.head = re.compile(rf"{_loosely(lead(before))}\s*+(?P<name>{_WORD}){gap}(?=\{{)")
        self.quote = re.findall(rf'\{{\s*"?{KEY}"?:\s*(.+?){VALUE}', probe)[0]
        quote = re.escape(self.quote)
        self._piece = re.compile(
            rf'\s*+(?:{quote}(?P<text>.*?){quote}|(?P<sign>[{{}}\[\],:])|(?P<json>"(?:\\.|[^"\\])*+")'
            rf"|(?P<bare>(?:(?!{quote})[^{{}}\[\],:])++)(?P<colon>(?=:))?)",
            re.DOTALL,
        )

    def _with_own_quotes(self, text: str, at: int) -> tuple[Any, int]:
        """Read `{a:<q>text<q>,b:None}` by rewriting it as JSON."""
        pieces = []
        depth = 0
        while piece := self._piece.match(text, at):
            at = piece.end()
            if piece["text"] is not None:
                pieces.append(json.dumps(piece["text"]))
            elif piece["colon"] is not None:
                pieces.append(json.dumps(piece["bare"].strip()))
            elif piece["bare"]:
                word = piece["bare"].strip()
                pieces.append({"None": "null", "True": "true", "False": "false"}.get(word, word))
            else:
                pieces.append(piece["sign"] or piece["json"])
            depth += (piece["sign"] == "{") - (piece["sign"] == "}")
            if depth == 0:
                return _JSON.decode("".join(pieces)), at
        raise ValueError("its arguments are not closed")

    def read(self, text: str, head: re.Match[str], tools: Offered) -> tuple[list[Call], int]:
        decode = _JSON.raw_decode if self.quote == '"' else self._with_own_quotes
        arguments, end = decode(text, head.end())
        return [(head["name"], arguments)], end


class Addressed:
    """` to=functions.add<|channel|>commentary<|message|>{"a": 1}`: a message whose header names the tool.

    A turn is a row of messages. The same words in the body of one are text.
    """

    def __init__(self, probe: str, between_messages: list[str]) -> None:
        before, after = probe.rsplit(NAME, 1)
        self.body = TAG.findall(after[: after.index("{")])[-1]
        self.ends_of_body = [tag for tag in between_messages if tag not in probe]
        address, namespace = re.findall(r"^\s*(\S+?)(\w+\.)?$", before)[0]
        self.head = re.compile(rf"(?<!\w){re.escape(address)}(?:{re.escape(namespace)})?(?P<name>{_WORD})")
        self._header = re.compile(rf"[^{{}}]{{0,100}}?{re.escape(self.body)}\s*")

    def read(self, text: str, head: re.Match[str], tools: Offered) -> tuple[list[Call], int]:
        body = text.rfind(self.body, 0, head.start())
        if body >= 0 and all(text.find(tag, body, head.start()) < 0 for tag in self.ends_of_body):
            ends = [text.find(tag, head.end()) for tag in self.ends_of_body]
            return [], min((end for end in ends if end >= 0), default=len(text))
        header = self._header.match(text, head.end())
        if not header:
            raise ValueError(f"it has no {self.body}")
        arguments, end = _JSON.raw_decode(text, header.end())
        return [(head["name"], arguments)], end


class _JsonWords(ast.NodeTransformer):
    """Makes constants of JSON's three words, and a text of any other bare word."""

    def visit_Name(self, node: ast.Name) -> ast.Constant:
        return ast.Constant(literal(node.id))


class PythonCall:
    """`<calls>[add(a=1)]</calls>`, where a value may also be JSON."""

    _STRING = r"""'''(?:\\.|[^\\])*?'''|\"\"\"(?:\\.|[^\\])*?\"\"\"|'(?:\\.|[^'\\])*+'|"(?:\\.|[^"\\])*+\""""

    def __init__(self, probe: str) -> None:
        before, after = probe.split(f"{NAME}({KEY}")
        opening = re.escape(TAG.findall(before)[-1])
        closing = re.escape(TAG.findall(after)[0])
        self.head = re.compile(rf"{opening}\s*+(?=\[?\s*+{_WORD}\()")
        self._piece = re.compile(
            rf"(?P<end>{closing})|(?P<string>{self._STRING})|(?P<name>(?<![\w.-]){_WORD}(?=\s*[(=]))|['\"]", re.DOTALL
        )

    @staticmethod
    def _as_python(string: str) -> str:
        """Respell a string that JSON's escapes or a bare line break keep Python from reading rightly."""
        with suppress(ValueError):
            return repr(_JSON.decode(string))
        return string.replace("\\\n", "").replace("\n", "\\n").replace("\r", "\\r")

    def _code(self, text: str, at: int) -> tuple[str, dict[str, str], int]:
        """Return the code up to the closing tag, the names that it stands for, and its end.

        Tools and arguments get stand-ins, since Python would refuse `get-time` or `from`.
        """
        code = []
        names: dict[str, str] = {}
        for piece in self._piece.finditer(text, at):
            code.append(text[at : piece.start()])
            at = piece.end()
            if piece["end"]:
                return "".join(code).strip(), names, at
            if piece["string"]:
                code.append(self._as_python(piece["string"]))
            elif piece["name"]:
                code.append(f"_{len(names)}")
                names[code[-1]] = piece["name"]
            else:
                raise ValueError("a quotation mark is not closed")
        raise ValueError("a tag is not closed")

    @staticmethod
    def _call(node: ast.AST, names: dict[str, str]) -> Call:
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)) or node.args:
            raise ValueError("every argument needs its name")
        arguments = {}
        for each in node.keywords:
            key = names.get(each.arg or "")
            if key is None or key in arguments:
                raise ValueError("every argument needs a name of its own")
            try:
                arguments[key] = ast.literal_eval(_JsonWords().visit(each.value))
            except ValueError:
                raise ValueError(f"the value of {key} is not a literal") from None
        return names.get(node.func.id), arguments

    def read(self, text: str, head: re.Match[str], tools: Offered) -> tuple[list[Call], int]:
        code, names, end = self._code(text, head.end())
        with warnings.catch_warnings(action="ignore"):
            lines = ast.parse(code).body
        calls = []
        for line in lines:
            value = getattr(line, "value", line)
            nodes = value.elts if isinstance(value, ast.List | ast.Tuple) else [value]
            calls += [self._call(node, names) for node in nodes]
        return calls, end


class Tagged:
    """`<function=add><parameter=a>1</parameter></function>`, where only the schema says which values are text.

    Nothing is escaped. So a value ends only at a closing tag that the next argument or the end of the call follows.
    """

    def __init__(self, probe: str) -> None:
        before_name, after_name = probe.rsplit(NAME, 1)
        before_key, between, after = re.split(f"{KEY}|{VALUE}", after_name)
        key_lead = lead(before_key)
        end_of_name = before_key.removesuffix(key_lead)
        end_of_value, end_of_call, *outer = TAG.findall(after)
        next_part = rf"\s*+(?:{re.escape(key_lead)}|{re.escape(end_of_call)})"
        self.head = re.compile(
            rf"{re.escape(lead(before_name))}\s*+(?P<name>{_WORD}){_loosely(end_of_name)}(?={next_part})"
        )
        middle = _loosely(between).replace("true", "(?P<is_text>true|false)")
        argument = rf"{re.escape(key_lead)}(?P<key>[^<>\n\"]{{1,200}}+){middle}"
        self._next = re.compile(rf"\s*+(?:{argument}|{re.escape(end_of_call)})")
        self._in_value = re.compile(
            rf"{self.head.pattern}|{argument}|{re.escape(end_of_value)}(?P<ends>(?={next_part}))?"
        )
        self.has_own_lines = between.endswith("\n")
        #: The tags around all of a turn's calls, if there are any, and what may stand right before a call.
        self.outer_closing = outer[0] if outer else ""
        self.leading = (*TAG.findall(before_name)[-1:], end_of_call)
        self._follows = re.compile(rf"\s*+(?:{re.escape(self.outer_closing)}|{re.escape(lead(before_name))}|\Z)")

    def _end_of_value(self, text: str, start: int, parameters: Schema) -> re.Match[str]:
        """Find a value's closing tag. Arguments that the value quotes, with both of their tags, belong to it."""
        depth = 0
        quotes_a_call = False
        for found in self._in_value.finditer(text, start):
            if found["name"]:
                quotes_a_call = True
            elif found["key"]:
                follows_a_tag = _preceding(text, found.start()).rstrip().endswith(">")
                depth += follows_a_tag or found["key"] in (parameters.get("properties") or ())
            elif found["ends"] is None or (depth and quotes_a_call):
                depth = max(0, depth - 1)
            elif depth:  # the next argument began before this one was closed
                break
            else:
                return found
        raise ValueError("a tag is not closed")

    def _is_quoted(self, text: str, start: int, end: int) -> bool:
        """Whether a call stands within a sentence, with neither of the outer tags that make it a call."""
        before = _preceding(text, start)
        if not self.outer_closing or before.rstrip().endswith(self.leading) or self._follows.match(text, end):
            return False
        if before.rpartition("\n")[2].strip() or "```" in before:
            return True
        raise ValueError("the tags around it are missing")

    def read(self, text: str, head: re.Match[str], tools: Offered) -> tuple[list[Call], int]:
        parameters = tools.get(head["name"], {})
        arguments = {}
        at = head.end()
        while (part := self._next.match(text, at)) and part["key"]:
            key = part["key"].strip()
            if key in arguments:
                raise ValueError(f"{key} is given twice")
            closing = self._end_of_value(text, part.end(), parameters)
            value = text[part.end() : closing.start()]
            if self.has_own_lines:
                value = value.removeprefix("\n").removesuffix("\n")
            marked_as_text = {"true": True, "false": False}.get(part.groupdict().get("is_text") or "")
            arguments[key] = typed(value, parameters, key, marked_as_text)
            at = closing.end()
        if not part:
            raise ValueError("a tag is not closed")
        # In "between <tool_call> and </tool_call>", the word between the tags is no tool.
        is_a_phrase = not arguments and head["name"] not in tools and text.endswith((" ", "`"), 0, head.start())
        if is_a_phrase or self._is_quoted(text, head.start(), part.end()):
            return [], part.end()
        return [(head["name"], arguments)], part.end()
