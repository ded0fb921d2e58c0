"""Expands quotes and variables in shell words.

A variable that the script never sets is an "open variable". It stays in the expanded word as a marker with its name,
so that the user can be told what to fill in.
"""

import ast
import fnmatch
import operator
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import NamedTuple

from ..errors import InputError
from .shell_syntax import OPENER, construct_end

MAX_VALUE_CHARS = 1 << 20
#: The marker is made of private-use characters, so that it survives being quoted, joined and parsed again.
OPEN_VARIABLE = re.compile("\ue000([^\ue000\ue001]*)\ue001")
#: The names of the open variables for `$(...)`, which is never run, and for a blank such as `<your model>`.
COMMAND_OUTPUT = "command_output"
PLACEHOLDER = "placeholder"
CONTINUATION = re.compile(r"(\\\\)|\\\n")
PLAIN = re.compile(r""".[^\\$`'"]*""", re.DOTALL)
NAME = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?$!])")
#: The inside of `${...}`: a name, an index, an operator and the operator's argument.
PARAMETER = re.compile(r"(\w+|[@*#])(?:\[([^\]]*)\])?(:?[-=+?]|##?|%%?|//?|)(.*)", re.DOTALL)
PRINTED_HEREDOC = re.compile(r"""\$\(\s*cat\s*<<-?\s*(['"]?)(\w+)\1[ \t]*\n(.*)\n\s*\2\s*\)""", re.DOTALL)
ARITHMETIC: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}

#: Shell variables by name. Each is an array, and most have one item.
Variables = dict[str, list[str]]


class _Piece(NamedTuple):
    """One expanded part of a word, such as a quoted text or a variable."""

    #: Only an array has several.
    items: list[str]
    #: Whether white space in the items separates words, as it does for a variable outside quotes.
    splits: bool = False


def open_variable(name: str) -> str:
    """Return the marker of an open variable."""
    return f"\ue000{name}\ue001"


def open_names(word: str) -> list[str]:
    """Return the names of the open variables in a word."""
    return OPEN_VARIABLE.findall(word)


def without_open(word: str) -> str:
    """Remove a word's open variables, as if the script ran with no arguments and no environment."""
    return OPEN_VARIABLE.sub("", word)


def with_placeholders(word: str) -> str:
    """Write open variables as `<NAME>`, and `${` as `{`, since DVC would take `${NAME}` for another setting."""
    return OPEN_VARIABLE.sub(r"<\1>", word).replace("${", "{")


def expand_text(source: str, variables: Variables) -> str:
    """Expand text as in a here-document: variables are replaced, and quotes are ordinary characters."""
    pieces = _limited_pieces(source, variables, quoted=True)
    return "".join(" ".join(piece.items) for piece in pieces)


def expand_word(source: str, variables: Variables) -> str:
    """Expand a word as in an assignment: to one value, whatever white space it holds."""
    pieces = _limited_pieces(source, variables, quoted=False)
    return "".join(" ".join(piece.items) for piece in pieces)


def expand_words(source: str, variables: Variables) -> list[str]:
    """Expand a word as in a command: an array, or a variable outside quotes, can give any number of words."""
    words: list[str | None] = [None]  # None is a word that has not begun, unlike the empty word `""`
    for piece in _limited_pieces(source, variables, quoted=False):
        parts = piece.items
        if piece.splits:
            parts = re.split(r"\s+", " ".join(piece.items))

        # The first part continues the current word, and each further part begins a new one.
        for position, part in enumerate(parts):
            if position > 0:
                words.append(None)
            if part or not piece.splits:
                words[-1] = (words[-1] or "") + part
    return [word for word in words if word is not None]


def _limited_pieces(source: str, variables: Variables, quoted: bool) -> Iterator[_Piece]:
    """Yield the expanded pieces of `source`, and raise an `InputError` as soon as they are too long together."""
    size = 0
    for piece in _pieces(source, variables, quoted):
        size += sum(len(item) + 1 for item in piece.items)
        if size > MAX_VALUE_CHARS:
            raise InputError(f"a variable grows beyond {MAX_VALUE_CHARS:,} characters.")
        yield piece


def _pieces(source: str, variables: Variables, quoted: bool) -> Iterator[_Piece]:
    """Expand `source` piece by piece. `quoted` says whether it stands between double quotes."""
    if "'" not in source:
        source = CONTINUATION.sub(r"\1", source)

    at = 0
    while at < len(source):
        start = at
        name = NAME.match(source, start)
        opener = OPENER.match(source, start)

        if source[start] == "\\":
            at = start + 2
            escaped = source[start + 1 : at]
            if escaped == "\n":
                continue
            if quoted and escaped not in '$`"\\':  # between double quotes, other backslashes stay
                escaped = "\\" + escaped
            yield _Piece([escaped])

        elif name:
            at = name.end()
            yield _Piece(_expand_parameter(name[1], variables), splits=not quoted)

        elif opener and opener[0] in ("$(", "${", "`"):
            at = construct_end(source, start, opener[0])
            yield _Piece(_expand_substitution(source[start:at], variables), splits=not quoted)

        elif opener and not quoted:
            at = construct_end(source, start, opener[0])
            inside = source[opener.end() : at - 1]
            if opener[0] == '"' and inside:
                yield from _pieces(inside, variables, quoted=True)
            else:
                yield _Piece([inside])

        else:
            plain = PLAIN.match(source, start)
            assert plain  # it matches any one character
            at = plain.end()
            yield _Piece([plain[0]])


def _expand_substitution(source: str, variables: Variables) -> list[str]:
    """Expand `${...}`, `$((...))`, `$(...)` or a command in backticks. No command is run."""
    if source.startswith("${"):
        return _expand_parameter(source[2:-1], variables)
    if source.startswith("$((") and source.endswith("))"):
        return [_expand_arithmetic(source[3:-2], variables)]

    heredoc = PRINTED_HEREDOC.fullmatch(source)
    if heredoc:
        quote, _, body = heredoc.groups()
        if quote:
            return [body]
        return [expand_text(body, variables)]

    is_comment = re.match(r"`\s*#", source)
    if is_comment:
        return []
    return [open_variable(COMMAND_OUTPUT)]


def _expand_parameter(source: str, variables: Variables) -> list[str]:
    """Expand `${source}`. Only a whole array gives several items. A form that is not supported stays open."""
    parameter = PARAMETER.fullmatch(source)
    if not parameter:
        return [open_variable(COMMAND_OUTPUT)]

    name, index, operation, argument = parameter.groups()
    name = name.replace("*", "@")
    items = _look_up(name, index, variables)
    value = " ".join(items)
    # With a colon, as in `:-`, an empty variable counts as unset.
    is_set = bool(without_open(value)) or (name in variables and ":" not in operation)

    # `${A:-}` leaves an open variable open.
    if operation.endswith(("-", "=")) and not is_set and (argument or not value):
        default = expand_word(argument, variables)
        if operation.endswith("="):
            variables[name] = [default]
        return [default]

    if operation.endswith("+"):
        if is_set:
            return [expand_word(argument, variables)]
        return [""]

    is_plain = not operation and not argument
    if is_plain or operation.endswith(("-", "=", "?")) or open_names(value):
        return items

    if operation.startswith(("#", "%")) and len(value) <= 4096:
        return [_trim(value, operation, expand_word(argument, variables))]

    old, _, new = argument.partition("/")
    if operation.startswith("/") and re.fullmatch(r"[\w.-]+", old) and len(new) < 256:
        replacement = expand_word(new, variables)[:256]
        if operation == "//":
            return [value.replace(old, replacement)]
        return [value.replace(old, replacement, 1)]
    return [open_variable(name)]


def _look_up(name: str, index: str | None, variables: Variables) -> list[str]:
    """Return all items of a variable for `$@` and `${name[@]}`, and otherwise the one at `index`, if there is one."""
    items = variables.get(name, [open_variable(name)])
    if name == "@" or index in ("@", "*"):
        return items

    index = expand_text(index or "0", variables)
    if not index.isdecimal():
        return [open_variable(name)]
    position = int(index)
    return items[position : position + 1]


def _trim(value: str, operation: str, pattern: str) -> str:
    """Remove a matching prefix (`#`) or suffix (`%`): the shortest, or the longest if the sign is doubled."""
    sizes = list(range(len(value) + 1))
    if operation in ("##", "%%"):
        sizes.reverse()

    for size in sizes:
        if operation.startswith("#"):
            removed = value[:size]
            kept = value[size:]
        else:
            kept = value[: len(value) - size]
            removed = value[len(value) - size :]
        if fnmatch.fnmatchcase(removed, pattern):
            return kept
    return value


def _expand_arithmetic(source: str, variables: Variables) -> str:
    """Expand `$((source))` to its value or, if that cannot be computed, to the open variables that it depends on."""
    expression = expand_text(source, variables).strip()
    if re.fullmatch(r"[\w\s()+*/%-]{1,500}", expression):
        with suppress(SyntaxError, ValueError, LookupError, ZeroDivisionError):
            tree = ast.parse(expression, mode="eval")
            return str(_calculate(tree.body, variables))

    # Arithmetic may name variables without a `$`.
    parts = [expression]
    for name in re.findall(r"[A-Za-z_]\w*", without_open(expression)):
        parts += variables.get(name, [open_variable(name)])

    unknown_names = open_names("".join(parts)) or [COMMAND_OUTPUT]
    return "".join(open_variable(name) for name in dict.fromkeys(unknown_names))


def _calculate(node: ast.expr, variables: Variables) -> int:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    if isinstance(node, ast.Name):
        return int(variables[node.id][0])
    if isinstance(node, ast.BinOp):
        operation = ARITHMETIC[type(node.op)]
        return operation(_calculate(node.left, variables), _calculate(node.right, variables))
    raise ValueError("not integer arithmetic")
