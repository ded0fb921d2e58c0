"""Gives an argument that a model wrote as bare text, between two tags, the type that the tool's schema declares."""

import ast
import json
import warnings
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

Schema = dict[str, Any]

_JSON_TYPES = {
    type(None): ("null",),
    bool: ("boolean",),
    int: ("integer", "number"),
    float: ("number",),
    list: ("array",),
    dict: ("object",),
}


def literal(text: str) -> Any:
    """Return the value that a text spells in JSON or Python, or else the text itself."""
    with suppress(ValueError, RecursionError):
        value = json.loads(text, strict=False)
        json.dumps(value, allow_nan=False)  # "NaN" and "Infinity" are words
        return value
    if text.strip() in ("None", "True", "False") or text.lstrip().startswith(("[", "{")):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            with warnings.catch_warnings(action="ignore"):
                value = ast.literal_eval(text.strip())
            return json.loads(json.dumps(value, allow_nan=False))
    return text


def _choices(schema: Any, root: Schema, followed: tuple[str, ...] = ()) -> Iterator[Schema]:
    """Yield a schema and all the alternatives that it names, through references and unions."""
    if not isinstance(schema, dict):
        return
    yield schema
    reference = schema.get("$ref")
    if isinstance(reference, str) and reference not in followed:
        target: Any = root
        for key in reference.split("/")[1:]:
            target = target.get(key) if isinstance(target, dict) else None
        yield from _choices(target, root, (*followed, reference))
    for union in ("anyOf", "oneOf", "allOf"):
        for choice in schema.get(union) or ():
            yield from _choices(choice, root, followed)


def _allowed(schema: Any, root: Schema) -> tuple[set[str], list[Any]]:
    """Return the JSON types of which a schema allows any value, and the single values that it allows."""
    types: set[str] = set()
    members: list[Any] = []
    for choice in _choices(schema, root):
        if "const" in choice:
            members.append(choice["const"])
        elif choice.get("enum"):
            members += choice["enum"]
        elif isinstance(choice.get("type"), str):
            types.add(choice["type"])
        else:
            types.update(choice.get("type") or ())
        has_none_as_default = choice.get("default", ...) is None
        if choice.get("nullable") or (has_none_as_default and "type" in choice):
            members.append(None)
    return types, members


def typed(text: str, parameters: Schema, key: str, marked_as_text: bool | None = None) -> Any:
    """Return the value of the argument `key`. Some templates mark for each value whether it is text.

    With `str | None`, "None" is `None` and "12" stays text. With an enum of texts, "3.10" stays text.
    """
    schema = (parameters.get("properties") or {}).get(key, parameters.get("additionalProperties"))
    types, members = _allowed(schema, parameters)
    if marked_as_text and ("string" in types or text in members or not (types or members)):
        return text
    value = literal(text)
    if marked_as_text is False and value is None and (None in members or "null" in types):
        return None
    if text in members:
        return text
    if "string" not in types:
        if text.strip() in members:
            return text.strip()
        # Templates write a text without quotation marks, so any that stand there belong to it.
        return text if isinstance(value, str) and value not in members else value
    if isinstance(value, str):
        return text
    fits = not types.isdisjoint(_JSON_TYPES[type(value)]) or value in members
    loses_digits = type(value) in (int, float) and str(value) != text
    return value if fits and not loses_digits else text
