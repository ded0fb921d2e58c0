"""Expands quotes and variables in shell words. A variable that the script never sets stays as an "open variable"."""

import ast
import fnmatch
import operator
import re
from collections.abc import Callable, Iterator

from ..errors import InputError
from .shell_syntax import OPENER, construct_end

MAX_VALUE_CHARS = 1 << 20
# Private-use characters, so that an open variable survives being quoted, joined and parsed again.
OPEN_VARIABLE = re.compile("\ue000([^\ue000\ue001]*)\ue001")
COMMAND_OUTPUT = "command_output"
CONTINUATION = re.compile(r"(\\\\)|\\\n")
PLAIN = re.compile(r""".[^\\$`'"]*""", re.DOTALL)
NAME = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?$!])")
PARAMETER = re.compile(r"(\w+|[@*#])(?:\[([^\]]*)\])?(:?[-=+?]|##?|%%?|//?|)(.*)", re.DOTALL)
PRINTED_HEREDOC = re.compile(r"""\$\(\s*cat\s*<<-?\s*(['"]?)(\w+)\1[ \t]*\n(.*)\n\s*\2\s*\)""", re.DOTALL)
ARITHMETIC: dict[type[ast.operator], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.floordiv,
    ast.Mod: operator.mod,
}

Variables = dict[str, list[str]]
"""Shell variables by name. Each is an array, and most have one item."""


def open_variable(name: str) -> str:
    return f"\ue000{name}\ue001"


def open_names(word: str) -> list[str]:
    return OPEN_VARIABLE.findall(word)


def without_open(word: str) -> str:
    """Remove a word's open variables, as if the script ran with no arguments and no environment."""
    return OPEN_VARIABLE.sub("", word)


def with_placeholders(word: str) -> str:
    """Write open variables as `<NAME>`, and `${` as `{`, since DVC would take `${NAME}` for another setting."""
    return OPEN_VARIABLE.sub(r"<\1>", word).replace("${", "{")


def _calculate(node: ast.expr, variables: Variables) -> int:
    if isinstance(node, ast.Constant) and isinstance(node.value, int):
        return node.value
    if isinstance(node, ast.Name):
        return int(variables[node.id][0])
    if isinstance(node, ast.BinOp):
        return ARITHMETIC[type(node.op)](_calculate(node.left, variables), _calculate(node.right, variables))
    raise ValueError("not integer arithmetic")


def _arithmetic(source: str, variables: Variables) -> str:
    expression = expand_text(source, variables).strip()
    try:
        if re.fullmatch(r"[\w\s()+*/%-]{1,500}", expression):
            return str(_calculate(ast.parse(expression, mode="eval").body, variables))
    except (SyntaxError, ValueError, LookupError, ZeroDivisionError):
        pass
    names = re.findall(r"[A-Za-z_]\w*", without_open(expression))
    unknown = open_names(expression + "".join("".join(variables.get(name, [open_variable(name)])) for name in names))
    return "".join(map(open_variable, dict.fromkeys(unknown or [COMMAND_OUTPUT])))


def _trim(value: str, how: str, pattern: str) -> str:
    from_start, longest = how[0] == "#", len(how) == 2
    for size in sorted(range(len(value) + 1), reverse=longest):
        cut = size if from_start else len(value) - size
        removed, kept = (value[:cut], value[cut:]) if from_start else (value[cut:], value[:cut])
        if fnmatch.fnmatchcase(removed, pattern):
            return kept
    return value


def _parameter(source: str, variables: Variables) -> list[str]:
    """Expand `${source}`. Only a whole array gives several items."""
    if not (found := PARAMETER.fullmatch(source)):
        return [open_variable(COMMAND_OUTPUT)]
    name, index, how, argument = found.groups()
    name = name.replace("*", "@")
    items = variables.get(name, [open_variable(name)])
    if name != "@" and index not in ("@", "*"):
        position = expand_text(index or "0", variables)
        items = items[int(position) :][:1] if position.isdecimal() else [open_variable(name)]
    value = " ".join(items)
    is_set = bool(without_open(value)) or (name in variables and ":" not in how)
    if how.endswith(("-", "=")) and not is_set and (argument or not value):
        fallback = expand_word(argument, variables)
        if how.endswith("="):
            variables[name] = [fallback]
        return [fallback]
    if how.endswith("+"):
        return [expand_word(argument, variables) if is_set else ""]
    if how.endswith(("-", "=", "?")) or not (how or argument) or open_names(value):
        return items
    if how.startswith(("#", "%")) and len(value) <= 4096:
        return [_trim(value, how, expand_word(argument, variables))]
    old, _, new = argument.partition("/")
    if how.startswith("/") and re.fullmatch(r"[\w.-]+", old) and len(new) < 256:
        return [value.replace(old, expand_word(new, variables)[:256], -1 if how == "//" else 1)]
    return [open_variable(name)]


def _substitution(source: str, variables: Variables) -> list[str]:
    if source.startswith("${"):
        return _parameter(source[2:-1], variables)
    if source.startswith("$((") and source.endswith("))"):
        return [_arithmetic(source[3:-2], variables)]
    if heredoc := PRINTED_HEREDOC.fullmatch(source):
        return [heredoc[3] if heredoc[1] else expand_text(heredoc[3], variables)]
    return [] if re.match(r"`\s*#", source) else [open_variable(COMMAND_OUTPUT)]


def _pieces(source: str, variables: Variables, quoted: bool) -> Iterator[tuple[list[str], bool]]:
    """Expand `source` piece by piece, yielding each piece's items and whether white space in them splits words."""
    if "'" not in source:
        source = CONTINUATION.sub(r"\1", source)
    at = 0
    while at < len(source):
        start, opener = at, OPENER.match(source, at)
        if source[at] == "\\":
            escaped, at = source[at + 1 : at + 2], at + 2
            if escaped != "\n":
                yield [source[start:at] if quoted and escaped not in '$`"\\' else escaped], False
        elif name := NAME.match(source, at):
            at = name.end()
            yield _parameter(name[1], variables), not quoted
        elif opener and opener[0] in ("$(", "${", "`"):
            at = construct_end(source, at, opener[0])
            yield _substitution(source[start:at], variables), not quoted
        elif opener and not quoted:
            at = construct_end(source, at, opener[0])
            inside = source[opener.end() : at - 1]
            if opener[0] == '"' and inside:
                yield from _pieces(inside, variables, quoted=True)
            else:
                yield [inside], False
        else:
            plain = PLAIN.match(source, at)
            at = plain.end() if plain else len(source)
            yield [source[start:at]], False


def _bounded(source: str, variables: Variables, quoted: bool) -> Iterator[tuple[list[str], bool]]:
    size = 0
    for items, splits in _pieces(source, variables, quoted):
        size += sum(len(item) + 1 for item in items)
        if size > MAX_VALUE_CHARS:
            raise InputError(f"a variable grows beyond {MAX_VALUE_CHARS:,} characters.")
        yield items, splits


def expand_text(source: str, variables: Variables) -> str:
    """Expand text as in a here-document: variables are replaced, and quotes are ordinary characters."""
    return "".join(" ".join(items) for items, _ in _bounded(source, variables, quoted=True))


def expand_word(source: str, variables: Variables) -> str:
    """Expand a word as in an assignment: to one value, whatever white space it holds."""
    return "".join(" ".join(items) for items, _ in _bounded(source, variables, quoted=False))


def expand_words(source: str, variables: Variables) -> list[str]:
    """Expand a word as in a command: an array, or a variable outside quotes, can give any number of words."""
    words: list[str | None] = [None]
    for items, splits in _bounded(source, variables, quoted=False):
        parts = re.split(r"\s+", " ".join(items)) if splits else items
        for position, part in enumerate(parts):
            if position:
                words.append(None)
            if part or not splits:
                words[-1] = (words[-1] or "") + part
    return [word for word in words if word is not None]
