"""Streams the rows of JSON and JSON Lines files."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from ...errors import InputError
from ..rows import BadRow, Notices, Number, Row
from .limits import MAX_NESTING, MAX_ROW_CHARACTERS, ROW_TOO_LONG, TOO_DEEP
from .text_files import bounded_lines

_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
_PADDING = " \t\n\ufeff\x1a"  # joined files carry a byte-order mark in the middle; DOS ends a file with Ctrl-Z
_NOT_PADDING = re.compile(f"[^{_PADDING}]")
_WRAPPERS = ("train", "data", "rows", "records", "items", "examples")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if value is not values[key] and value != values[key]:
                raise BadRow("is given twice, with different values", key)
    return values


# pandas writes NaN for a missing value.
_DECODER = json.JSONDecoder(parse_float=Number, parse_constant=lambda _: None, object_pairs_hook=_object, strict=False)


def check_nesting(value: Any) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = [child for item in containers for child in (item.values() if isinstance(item, dict) else item)]
    raise BadRow(TOO_DEEP)


def _checked(value: Any, text: str) -> Any:
    if text.count("[") + text.count("{") > MAX_NESTING:
        check_nesting(value)
    if _SURROGATE.search(text):
        fields = value if isinstance(value, dict) else {None: value}
        for key, item in fields.items():
            try:
                json.dumps([key, item], ensure_ascii=False).encode()
            except UnicodeEncodeError:
                raise BadRow("holds half of a character (a lone \\ud800 to \\udfff)", ascii(key)[1:-1]) from None
    return value


def _cause(error: json.JSONDecodeError) -> str:
    """Describe a JSON syntax error by what was found, if known. That helps more than what the parser expected."""
    causes = {"```": "a Markdown fence", "//": "a comment", "/*": "a comment", "#": "a comment", "'": "single quotes"}
    if error.doc[error.pos : error.pos + 1] == "}" and error.doc[: error.pos].rstrip().endswith(","):
        return "a comma after the last field"
    found = (cause for start, cause in causes.items() if error.doc.startswith(start, error.pos))
    return next(found, error.msg.removesuffix(" at"))


def parse_json(text: str) -> Any:
    """Parse JSON, raising `BadRow` for bad syntax, conflicting keys, deep nesting or lone surrogates."""
    try:
        return _checked(_DECODER.decode(text), text)
    except json.JSONDecodeError as error:
        raise BadRow(f"not valid JSON ({_cause(error)} at column {error.colno})") from None
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except ValueError:
        raise BadRow("holds a number of thousands of digits; put it in quotes") from None


def json_rows(file: TextIO, name: str, lines_expected: bool, notices: Notices) -> Iterator[Row]:
    """Yield the rows of a JSON or JSON Lines file. The content decides which it is, as the suffix is often wrong."""
    one_per_line = _has_a_row_per_line(file, lines_expected)
    file.seek(0)
    if not one_per_line:
        yield from _Stream(file, name).rows(notices)
        return
    for number, line in enumerate(bounded_lines(file, name), 1):
        if text := line.strip(_PADDING):
            try:
                yield Row(f"line {number}", parse_json(text))
            except BadRow as problem:
                yield Row(f"line {number}", problem)


def _has_a_row_per_line(file: TextIO, expected: bool) -> bool:
    lines = (text for line in iter(lambda: file.readline(MAX_ROW_CHARACTERS), "") if (text := line.strip(_PADDING)))
    first = next(lines, "")
    try:
        value = parse_json(first)
    except BadRow:
        return expected and not first.startswith("[") and first != "{"
    if isinstance(value, list) and not _is_conversation(value):
        return False
    return expected or next(lines, None) is not None


def _is_conversation(value: list[Any]) -> bool:
    return bool(value) and isinstance(value[0], dict) and ("role" in value[0] or {"from", "value"} <= set(value[0]))


class _Stream:
    """Reads a JSON list of rows, or concatenated JSON rows, holding one row in memory at a time."""

    def __init__(self, file: TextIO, name: str) -> None:
        self.file, self.name = file, name
        self.text, self.at, self.line = "", 0, 1

    def rows(self, notices: Notices) -> Iterator[Row]:
        count = 0
        while start := self._peek():
            if start != "[":
                count += 1
                row = self._value(count)
                yield from _unwrapped(row, self.name, notices) if count == 1 and not self._peek() else [row]
                if self._peek() == ",":
                    self.at += 1
                continue
            self.at += 1
            while self._peek() != "]":
                count += 1
                yield self._value(count)
                if self._peek() == ",":
                    self.at += 1
                elif self._peek() != "]":
                    problem = "a comma is missing" if self._peek() else "the file ends before the list does"
                    raise InputError(f"{self.name}, line {self.line}: not valid JSON ({problem}).")
            self.at += 1

    def _more(self) -> bool:
        more = self.file.read(max(2**18, len(self.text) - self.at))
        if more:
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)

    def _advance(self, to: int) -> None:
        self.line += self.text.count("\n", self.at, to)
        self.at = to

    def _peek(self) -> str:
        while True:
            found = _NOT_PADDING.search(self.text, self.at)
            self._advance(found.start() if found else len(self.text))
            if found or not self._more():
                return found[0] if found else ""

    def _value(self, count: int) -> Row:
        place = f"line {self.line} (row {count})"
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.at)
                break
            except json.JSONDecodeError as error:
                cut_off = error.pos > len(self.text) - 16 or error.msg.startswith("Unterminated")
                if cut_off and len(self.text) - self.at > MAX_ROW_CHARACTERS:
                    raise InputError(
                        f"{self.name}, {place}: {ROW_TOO_LONG}. A large file must be a list of rows, or JSON Lines."
                    ) from None
                if not (cut_off and self._more()):
                    self._advance(error.pos)
                    raise InputError(f"{self.name}, line {self.line}: not valid JSON ({_cause(error)}).") from None
            except BadRow as problem:
                raise InputError(problem.at(f"{self.name}, {place}") + ".") from None
            except RecursionError:
                raise InputError(f"{self.name}, {place}: {TOO_DEEP}.") from None
            except ValueError:
                raise InputError(f"{self.name}, {place}: holds a number of thousands of digits.") from None
        text = self.text[self.at : end]
        self._advance(end)
        try:
            return Row(place, _checked(value, text))
        except BadRow as problem:
            return Row(place, problem)


def _unwrapped(row: Row, name: str, notices: Notices) -> list[Row]:
    """The rows of a file that is one JSON object: `{"data": [...]}`, pandas' table by columns, or else a single row."""
    document = row.values
    if not isinstance(document, dict) or not document:
        return [row]
    lists = {key: value for key, value in document.items() if isinstance(value, list) and not _is_conversation(value)}
    for key in (*_WRAPPERS, *(lists if len(document) == 1 else ())):
        if key in lists and all(isinstance(item, dict) for item in lists[key]):
            if others := [other for other in lists if other != key]:
                notices.warn(f"{name}: reading the rows under `{key}`, and not those under {', '.join(others)}.")
            return [Row(f"row {number} of `{key}`", item) for number, item in enumerate(lists[key], 1)]
    columns = {key: dict(enumerate(value)) for key, value in lists.items()} or document
    first = next(iter(columns.values()))
    if len(columns) == len(document) and all(
        isinstance(column, dict) and column.keys() == first.keys() and all(str(index).isdigit() for index in column)
        for column in columns.values()
    ):
        return [Row(f"row {n}", {key: columns[key][index] for key in columns}) for n, index in enumerate(first, 1)]
    return [row]
