"""Parses JSON strictly enough for training data, and streams the rows of JSON and JSON Lines files."""

import json
import re
from collections.abc import Iterator
from typing import Any, TextIO

from ...errors import InputError
from ..rows import BadRow, JsonNumber, Notices, RawRow
from .limits import MAX_NESTING, MAX_ROW_CHARACTERS, ROW_TOO_LONG, TOO_DEEP
from .text_files import bounded_lines

_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")
#: What may stand between rows. Joined files have a byte-order mark in the middle, and DOS ends a file with Ctrl-Z.
_PADDING = " \t\n\ufeff\x1a"
_NOT_PADDING = re.compile(f"[^{_PADDING}]")
#: The keys under which a file that is one object may hold its list of rows.
_WRAPPER_KEYS = ("train", "data", "rows", "records", "items", "examples")
#: What people write into JSON by mistake, by the characters that it starts with.
_COMMON_MISTAKES = {
    "```": "a Markdown fence",
    "//": "a comment",
    "/*": "a comment",
    "#": "a comment",
    "'": "single quotes",
}


def _object_without_conflicts(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    values = dict(pairs)
    if len(values) < len(pairs):
        for key, value in pairs:
            if value is not values[key] and value != values[key]:
                raise BadRow("is given twice, with different values", key)
    return values


_DECODER = json.JSONDecoder(
    parse_float=JsonNumber,
    parse_constant=lambda _: None,  # pandas writes NaN for a missing value
    object_pairs_hook=_object_without_conflicts,
    strict=False,
)


def parse_json(text: str) -> Any:
    """Parse JSON, raising `BadRow` for bad syntax, conflicting keys, deep nesting or lone surrogates."""
    try:
        value = _DECODER.decode(text)
        _check_value(value, text)
    except json.JSONDecodeError as error:
        raise BadRow(f"not valid JSON ({_describe_syntax_error(error)} at column {error.colno})") from None
    except RecursionError:
        raise BadRow(TOO_DEEP) from None
    except ValueError:
        raise BadRow("holds a number of thousands of digits; put it in quotes") from None
    return value


def check_nesting(value: Any) -> None:
    """Raise `BadRow` if a value has more levels of lists and objects than the limit."""
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return
        level = []
        for container in containers:
            level.extend(container.values() if isinstance(container, dict) else container)
    raise BadRow(TOO_DEEP)


def _check_value(value: Any, text: str) -> None:
    """Raise `BadRow` for deep nesting or a lone surrogate. The value is searched only if its `text` could hold one."""
    if text.count("[") + text.count("{") > MAX_NESTING:
        check_nesting(value)
    if _ESCAPED_SURROGATE.search(text):
        fields = value if isinstance(value, dict) else {None: value}
        for key, item in fields.items():
            try:
                json.dumps([key, item], ensure_ascii=False).encode()
            except UnicodeEncodeError:
                raise BadRow("holds half of a character (a lone \\ud800 to \\udfff)", ascii(key)[1:-1]) from None


def _describe_syntax_error(error: json.JSONDecodeError) -> str:
    """Describe a syntax error by what was found, if that is known. It helps more than what the parser expected."""
    if error.doc.startswith("}", error.pos) and error.doc[: error.pos].rstrip().endswith(","):
        return "a comma after the last field"
    for start, mistake in _COMMON_MISTAKES.items():
        if error.doc.startswith(start, error.pos):
            return mistake
    return error.msg.removesuffix(" at")


def json_rows(file: TextIO, name: str, notices: Notices, *, lines_expected: bool) -> Iterator[RawRow]:
    """Yield the rows of a JSON or JSON Lines file. The content decides which it is, as the suffix is often wrong."""
    has_a_row_per_line = _has_a_row_per_line(file, lines_expected)
    file.seek(0)
    if not has_a_row_per_line:
        yield from _JsonStream(file, name).rows(notices)
        return

    for number, line in enumerate(bounded_lines(file, name), 1):
        text = line.strip(_PADDING)
        if not text:
            continue
        try:
            values = parse_json(text)
        except BadRow as problem:
            values = problem
        yield RawRow(f"line {number}", values)


def _has_a_row_per_line(file: TextIO, lines_expected: bool) -> bool:
    first = _next_filled_line(file)
    try:
        value = parse_json(first)
    except BadRow:
        opens_a_document = first.startswith("[") or first == "{"
        return lines_expected and not opens_a_document
    if isinstance(value, list) and not _is_conversation(value):
        return False
    return lines_expected or bool(_next_filled_line(file))


def _next_filled_line(file: TextIO) -> str:
    """Read up to the next line that is not empty and return it, or "" at the end of the file."""
    while line := file.readline(MAX_ROW_CHARACTERS):
        text = line.strip(_PADDING)
        if text:
            return text
    return ""


def _is_conversation(value: list[Any]) -> bool:
    """Whether a list holds messages, and so is one row and not a list of rows."""
    if not value or not isinstance(value[0], dict):
        return False
    first = value[0]
    return "role" in first or ("from" in first and "value" in first)


class _JsonStream:
    """Reads a JSON list of rows, or JSON rows one after the other, holding one row in memory at a time."""

    def __init__(self, file: TextIO, name: str) -> None:
        self.file = file
        self.name = name
        self.buffer = ""
        #: How far the buffer has been parsed, and the number of the line there.
        self.position = 0
        self.line = 1
        self.row_count = 0

    def rows(self, notices: Notices) -> Iterator[RawRow]:
        """Yield the rows of the whole file."""
        while self._peek():
            if self._skip("["):
                yield from self._rows_of_list()
                continue
            row = self._read_row()
            is_whole_file = self.row_count == 1 and not self._peek()
            if is_whole_file:
                yield from _rows_of_document(row, self.name, notices)
            else:
                yield row
            self._skip(",")

    def _rows_of_list(self) -> Iterator[RawRow]:
        """Yield the rows of a list whose opening bracket has been read."""
        while not self._skip("]"):
            yield self._read_row()
            if not self._skip(",") and self._peek() != "]":
                problem = "a comma is missing" if self._peek() else "the file ends before the list does"
                raise InputError(f"{self.name}, line {self.line}: not valid JSON ({problem}).")

    def _read_row(self) -> RawRow:
        self.row_count += 1
        place = f"line {self.line} (row {self.row_count})"
        value, end = self._decode(f"{self.name}, {place}")
        text = self.buffer[self.position : end]
        self._advance(end)
        try:
            _check_value(value, text)
        except BadRow as problem:
            return RawRow(place, problem)
        return RawRow(place, value)

    def _decode(self, where: str) -> tuple[Any, int]:
        """Return the next value and its end in the buffer, reading more of the file until the value is complete."""
        while True:
            try:
                return _DECODER.raw_decode(self.buffer, self.position)
            except json.JSONDecodeError as error:
                may_be_cut_off = error.pos > len(self.buffer) - 16 or error.msg.startswith("Unterminated")
                if may_be_cut_off and len(self.buffer) - self.position > MAX_ROW_CHARACTERS:
                    raise InputError(
                        f"{where}: {ROW_TOO_LONG}. A large file must be a list of rows, or JSON Lines."
                    ) from None
                if may_be_cut_off and self._read_more():
                    continue
                self._advance(error.pos)
                cause = _describe_syntax_error(error)
                raise InputError(f"{self.name}, line {self.line}: not valid JSON ({cause}).") from None
            except BadRow as problem:
                raise InputError(problem.at(where) + ".") from None
            except RecursionError:
                raise InputError(f"{where}: {TOO_DEEP}.") from None
            except ValueError:
                raise InputError(f"{where}: holds a number of thousands of digits.") from None

    def _peek(self) -> str:
        """Pass over padding and return the next character, or "" at the end of the file."""
        while True:
            character = _NOT_PADDING.search(self.buffer, self.position)
            if character:
                self._advance(character.start())
                return character[0]
            self._advance(len(self.buffer))
            if not self._read_more():
                return ""

    def _skip(self, character: str) -> bool:
        """Pass over `character` if it comes next, and return whether it did."""
        if self._peek() != character:
            return False
        self.position += 1
        return True

    def _advance(self, position: int) -> None:
        self.line += self.buffer.count("\n", self.position, position)
        self.position = position

    def _read_more(self) -> bool:
        """At least double the unparsed part of the buffer, and return whether the file had more."""
        unparsed = len(self.buffer) - self.position
        more = self.file.read(max(2**18, unparsed))
        if not more:
            return False
        self.buffer = self.buffer[self.position :] + more
        self.position = 0
        return True


def _rows_of_document(row: RawRow, name: str, notices: Notices) -> list[RawRow]:
    """Return the rows of a file that is one JSON object: `{"data": [...]}`, a table by columns, or a single row."""
    document = row.values
    if not isinstance(document, dict) or not document:
        return [row]
    lists = {key: value for key, value in document.items() if isinstance(value, list) and not _is_conversation(value)}

    wrapper_keys = list(_WRAPPER_KEYS)
    if len(document) == 1:
        wrapper_keys += lists
    for key in wrapper_keys:
        if key in lists and all(isinstance(item, dict) for item in lists[key]):
            other_keys = [other for other in lists if other != key]
            if other_keys:
                notices.warn(f"{name}: reading the rows under `{key}`, and not those under {', '.join(other_keys)}.")
            return [RawRow(f"row {number} of `{key}`", item) for number, item in enumerate(lists[key], 1)]

    # pandas writes a column as an object by row number, and other tools write it as a list.
    columns = document
    if lists:
        columns = {key: dict(enumerate(items)) for key, items in lists.items()}
    if len(columns) < len(document) or not _is_table_by_columns(columns):
        return [row]

    first_column = next(iter(columns.values()))
    rows = []
    for number, index in enumerate(first_column, 1):
        values = {key: column[index] for key, column in columns.items()}
        rows.append(RawRow(f"row {number}", values))
    return rows


def _is_table_by_columns(columns: dict[str, Any]) -> bool:
    """Whether every value is an object with the same row numbers as its keys."""
    first_column = next(iter(columns.values()))
    for column in columns.values():
        if not isinstance(column, dict) or column.keys() != first_column.keys():
            return False
    return all(str(index).isdigit() for index in first_column)
