"""Reads the annotations in Label Studio's exports: JSON, JSON-MIN and CSV."""

import re
from typing import Any

from ..config.data import Columns
from ..datasets.column_names import NAMES, count_known, mapped_names, normalised
from ..datasets.io.json_files import parse_json
from ..datasets.parse.raw_values import is_blank
from ..datasets.rows import BadRow, Row, excerpt
from .verdicts import COLUMNS, Annotation, Stars

_ITS_OWN_COLUMNS = ("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement")
_VOTE_KEYS = ("selected", "rating", "choices")


def _vote_in(value: Any) -> Any:
    """What one control was set to: a side of `Pairwise`, `Choices`, or a `Rating`. None for other kinds."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, dict):
        return None
    if isinstance(choices := value.get("choices"), list) and choices:
        return choices[0] if len(choices) == 1 else choices
    if value.get("rating") is not None:
        return Stars(value["rating"])
    return value.get("selected")


def _name_of(person: Any) -> Any:
    if isinstance(person, dict):
        return person.get("email") or person.get("id")
    if re.fullmatch(r"\d+\.0", str(person)):  # as pandas writes a column of numbers that has gaps
        return str(person).removesuffix(".0")
    return person


def _nested(data: dict[str, Any], annotation: Any) -> Annotation:
    """Read one of a task's annotations in the JSON export."""
    results = annotation.get("result") or [] if isinstance(annotation, dict) else None
    if not (isinstance(results, list) and all(isinstance(result, dict) for result in results)):
        raise BadRow(f"is not as Label Studio writes it: {excerpt(annotation)}", "annotations")
    found = Annotation(data, _name_of(annotation.get("completed_by")))
    if annotation.get("was_cancelled") or annotation.get("skipped"):
        return found
    for result in results:
        if (vote := _vote_in(result.get("value"))) is not None:
            found.votes[str(result.get("from_name"))] = vote
    return found


def _parsed(cell: Any) -> Any:
    """Parse a control's value that CSV has written as JSON."""
    starts = tuple(f'{{"{key}"' for key in _VOTE_KEYS)
    if isinstance(cell, str) and cell.lstrip("[").startswith(starts):
        return parse_json(cell)
    return cell


def _data_columns(row: Row, mapping: Columns) -> set[str]:
    """The columns of JSON-MIN or CSV that are known to be the task's data."""
    names = list(row.values)
    mapped = mapped_names(mapping)
    known = {name for name in names if count_known([name], mapped) and normalised(name) not in COLUMNS}
    if not row.cells and "id" in names[: names.index("annotator")]:  # JSON-MIN writes the controls after the id
        known.update(names[: names.index("id")])
    return known - {mapping.label}


def _flat(row: Row, mapping: Columns) -> Annotation:
    """Read a row of JSON-MIN or CSV, where a control has a column of its own name."""
    found = Annotation({}, _name_of(row.values["annotator"]))
    if is_blank(row.values["annotation_id"]):
        return found
    data_columns = _data_columns(row, mapping)
    for name, value in row.values.items():
        if name in _ITS_OWN_COLUMNS:
            continue
        if (vote := _vote_in(_parsed(value))) is not None:
            found.votes[name] = vote
        elif name in data_columns or name.startswith("_data_"):  # CSV renames data that has a control's name
            found.data[name.removeprefix("_data_")] = value
        elif normalised(name) not in NAMES["reasoning"]:  # that would be the labeller's, and not the model's
            found.data[name] = value
            if isinstance(value, str | int | float) and not is_blank(value):
                found.texts[name] = str(value)
    return found


def _own_spelling(name: str) -> str:
    return normalised(name) if normalised(name) in _ITS_OWN_COLUMNS else name


def annotations_in(row: Row, mapping: Columns) -> list[Annotation] | None:
    """Return the annotations in a row, or None if it is not from Label Studio. A task without any has an empty one."""
    values = row.values
    if isinstance(values.get("data"), dict) and isinstance(values.get("annotations"), list):
        return [_nested(values["data"], each) for each in values["annotations"] or [{}]]
    # A trip through a spreadsheet may have changed the headers' spelling.
    values = {_own_spelling(name): value for name, value in values.items()}
    if {"annotator", "annotation_id"} <= values.keys():
        return [_flat(row._replace(values=values), mapping)]
    return None
