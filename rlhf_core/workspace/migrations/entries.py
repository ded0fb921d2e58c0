"""Editing a stage's entry in `dvc.yaml`, with the user's comments kept."""

from typing import Any


def own_list(entry: dict[str, Any], key: str) -> list[Any]:
    """Return one of the entry's lists for editing. One that other stages share by an anchor is copied first."""
    listed = entry.setdefault(key, [])
    if getattr(listed, "anchor", None) and listed.anchor.value:
        entry[key] = list(listed)
    return entry[key]


def add_missing(entry: dict[str, Any], key: str, items: list[Any]) -> None:
    if missing := [item for item in items if item not in entry.get(key, ())]:
        own_list(entry, key).extend(missing)
