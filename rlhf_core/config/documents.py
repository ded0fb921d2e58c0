"""Settings as they stand in a file or in a record of DVC: nested mappings, addressed by dotted keys."""

from collections.abc import Mapping
from typing import Any

from ruamel.yaml.comments import CommentedMap


def value_at(document: Mapping[str, Any], key: str) -> Any:
    """Look a dotted key up. One that is left out gives `...`."""
    value: Any = document
    for name in key.split("."):
        if not isinstance(value, Mapping) or name not in value:
            return ...
        value = value[name]
    return value


def assign(document: dict[str, Any], key: str, value: Any) -> None:
    """Set a dotted key. A mapping is merged into the block, so that the block's other keys stay written out."""
    head, _, rest = key.partition(".")
    if rest:
        if not isinstance(document.get(head), dict):
            document[head] = CommentedMap()
        assign(document[head], rest, value)
    elif isinstance(value, Mapping) and value and isinstance(document.get(head), dict):
        for name, item in value.items():
            assign(document[head], str(name), item)
    else:
        document[head] = value


def fill(document: dict[str, Any], complete: Mapping[str, Any]) -> None:
    """Add the keys of `complete` that the document lacks, at every depth."""
    for key, value in complete.items():
        if key not in document:
            document[key] = value
        elif isinstance(value, dict) and isinstance(document[key], dict):
            fill(document[key], value)
