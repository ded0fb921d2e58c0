"""Reads one value of a raw row as text, or as the list or object that its text spells."""

import ast
import datetime
import json
import warnings
from decimal import Decimal
from typing import Any

from ..io.json_files import check_nesting, parse_json
from ..io.limits import MAX_ROW_CHARACTERS, ROW_TOO_LONG
from ..rows import BadRow, JsonNumber, excerpt

#: Python's parser needs far more memory than its input, so a longer text is not tried as a Python literal.
_LITERAL_LENGTH_LIMIT = 2**20


def is_missing(value: Any) -> bool:
    """Check for None, or for NaN, which pandas writes in its place."""
    return value is None or value != value


def is_blank(value: Any) -> bool:
    """Check whether a value is missing, an empty list, or only white space."""
    if isinstance(value, str):
        return not value.strip()
    return is_missing(value) or value == []


def to_text(value: Any, field: str) -> str:
    """Convert a scalar to text. A JSON number keeps its spelling. Raises `BadRow`, which names `field`."""
    if isinstance(value, str):
        if len(value) > MAX_ROW_CHARACTERS:
            raise BadRow(ROW_TOO_LONG, field)
        return value
    if isinstance(value, JsonNumber):
        return value.spelling
    if is_missing(value):
        raise BadRow("has no value", field)
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, bytes):
        try:
            return to_text(value.decode(), field)
        except UnicodeDecodeError:
            raise BadRow("holds bytes that are not UTF-8 text", field) from None
    raise BadRow(f"must be text, not {excerpt(value)}", field)


def parse_structure(value: Any, field: str) -> Any:
    """Parse a list or object that is stored as text: as JSON, or as the Python literal that pandas writes into CSV.

    A value that is not text is returned as it is.
    """
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except BadRow as json_problem:
        try:
            return _parse_python_literal(value)
        except (BadRow, SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise BadRow(json_problem.problem, field) from None


def _parse_python_literal(text: str) -> Any:
    if len(text) >= _LITERAL_LENGTH_LIMIT:
        raise ValueError("too long for a Python literal")
    with warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval(text.strip())
    check_nesting(value)
    return parse_json(json.dumps(value))  # so that it holds only what JSON can, and passes the same checks
