"""Converts a tool argument that a model wrote as bare text between two tags to the type that its schema declares."""

import ast
import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

Schema = dict[str, Any]

#: The JSON Schema types that a value of each Python type satisfies.
_JSON_TYPES = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    list: ("array",),
    dict: ("object",),
}


def parse_literal(text: str) -> Any:
    """Parse a text as a JSON value or as a Python literal. If it is neither, return the text itself."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False)  # raises for "NaN" and "Infinity", which are taken as words
        return value

    looks_like_python = text.strip() in ("None", "True", "False") or text.lstrip().startswith(("[", "{"))
    if looks_like_python:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(text.strip())
            return json.loads(json.dumps(value, allow_nan=False))
    return text


def _resolve(reference: str, root: Schema) -> Any:
    """Return the schema that a reference such as `#/$defs/City` points to, or None."""
    target: Any = root
    for key in reference.split("/")[1:]:
        if not isinstance(target, dict):
            return None
        target = target.get(key)
    return target


def _alternatives(schema: Any, root: Schema, followed: tuple[str, ...] = ()) -> Iterator[Schema]:
    """Yield a schema, and every schema that it names through references and unions."""
    if not isinstance(schema, dict):
        return
    yield schema

    reference = schema.get("$ref")
    if isinstance(reference, str) and reference not in followed:
        yield from _alternatives(_resolve(reference, root), root, (*followed, reference))
    for union in ("anyOf", "oneOf", "allOf"):
        for alternative in schema.get(union) or ():
            yield from _alternatives(alternative, root, followed)


def _allowed_types_and_constants(schema: Any, root: Schema) -> tuple[set[str], list[Any]]:
    """Return the JSON types that a schema allows in full, and the single values that it allows besides."""
    types: set[str] = set()
    constants: list[Any] = []
    for alternative in _alternatives(schema, root):
        if "const" in alternative:
            constants.append(alternative["const"])
        elif alternative.get("enum"):
            constants += alternative["enum"]
        elif isinstance(alternative.get("type"), str):
            types.add(alternative["type"])
        elif alternative.get("type"):
            types.update(alternative["type"])

        defaults_to_none = "default" in alternative and alternative["default"] is None
        if alternative.get("nullable") or (defaults_to_none and "type" in alternative):
            constants.append(None)
    return types, constants


def parse_argument(text: str, parameters: Schema, key: str, marked_as_text: bool | None = None) -> Any:
    """Convert the text of the argument `key` to the type that the tool's `parameters` declare for it.

    With `str | None`, "None" becomes `None` and "12" stays text. With an enum of strings, "3.10" stays text.
    Some templates mark each value as text or not. For all others, `marked_as_text` is None.
    """
    properties = parameters.get("properties") or {}
    schema = properties.get(key, parameters.get("additionalProperties"))
    types, constants = _allowed_types_and_constants(schema, parameters)
    allows_anything = not types and not constants
    allows_none = None in constants or "null" in types

    if marked_as_text and ("string" in types or text in constants or allows_anything):
        return text
    value = parse_literal(text)
    if marked_as_text is False and value is None and allows_none:
        return None
    if text in constants:
        return text

    if "string" not in types:
        if text.strip() in constants:
            return text.strip()
        if isinstance(value, str) and value not in constants:
            # Templates write a string without quotation marks, so any that it has are part of it.
            return text
        return value

    # The argument may be a string. So the text is only converted if another allowed type holds it exactly.
    if isinstance(value, str):
        return text
    is_allowed = not types.isdisjoint(_JSON_TYPES[type(value)]) or value in constants
    loses_digits = type(value) in (int, float) and str(value) != text
    if is_allowed and not loses_digits:
        return value
    return text
