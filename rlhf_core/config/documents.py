"""Reads and changes documents by dotted key, such as `ppo.lora.rank`.

A document is the nested mapping of a settings file or of a DVC record, before any validation.
"""

from collections.abc import Mapping
from typing import Any

from ruamel.yaml.comments import CommentedMap


def value_at(document: Mapping[str, Any], key: str) -> Any:
    """Return the value of a dotted key, or `...` if the key is missing. None is a value like any other."""
    value: Any = document
    for name in key.split("."):
        if not isinstance(value, Mapping) or name not in value:
            return ...
        value = value[name]
    return value


def assign(document: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key. A mapping is merged into an existing block, so that the block keeps its other keys."""
    head, _, rest = key.partition(".")
    has_block = isinstance(document.get(head), dict)

    if rest:
        if not has_block:
            document[head] = CommentedMap()
        assign(document[head], rest, value)
    elif has_block and isinstance(value, Mapping) and value:
        for name, item in value.items():
            assign(document[head], str(name), item)
    else:
        document[head] = value
        _drop_inner_comments(document, head)


def _drop_inner_comments(document: dict[str, Any], key: str) -> None:
    """Forget the comments inside a list that was replaced. Left there, they make ruamel write `[]` as broken YAML."""
    if isinstance(document, CommentedMap) and key in document.ca.items:
        document.ca.items[key][3] = None


def fill_missing(document: dict[str, Any], complete: Mapping[str, Any]) -> None:
    """Add the keys of `complete` that the document lacks, at every depth."""
    for key, value in complete.items():
        if key not in document:
            document[key] = value
        elif isinstance(value, dict) and isinstance(document[key], dict):
            fill_missing(document[key], value)
