"""Reads the annotations in Label Studio's exports: JSON, JSON-MIN and CSV."""

import re
from typing import Any

from ..config.data import Columns
from ..datasets.column_names import NAMES_BY_ROLE, count_known_names, mapped_names, normalise_name
from ..datasets.io.json_files import parse_json
from ..datasets.parse.raw_values import is_blank
from ..datasets.rows import BadRow, RawRow, excerpt
from .verdicts import COLUMNS, Annotation, Stars

_STUDIO_COLUMNS = ("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement")
#: How a control's value begins when CSV has written it as JSON.
_JSON_VOTE_STARTS = ('{"selected"', '{"rating"', '{"choices"')
#: The CSV export puts this before a column of data that has the name of a control.
_DATA_PREFIX = "_data_"


def _vote_in(value: Any) -> Any:
    """Return the value of a `Pairwise`, `Choices` or `Rating` control, or None for any other value."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, dict):
        return None

    choices = value.get("choices")
    if isinstance(choices, list) and choices:
        return choices[0] if len(choices) == 1 else choices
    if value.get("rating") is not None:
        return Stars(value["rating"])
    return value.get("selected")


def _annotator_name(annotator: Any) -> Any:
    if isinstance(annotator, dict):
        return annotator.get("email") or annotator.get("id")
    if re.fullmatch(r"\d+\.0", str(annotator)):  # as pandas writes a column of numbers that has gaps
        return str(annotator).removesuffix(".0")
    return annotator


def _read_nested(data: dict[str, Any], exported: Any) -> Annotation:
    """Read one of a task's annotations in the JSON export."""
    results = None
    if isinstance(exported, dict):
        results = exported.get("result") or []
    if not isinstance(results, list) or not all(isinstance(result, dict) for result in results):
        raise BadRow(f"is not as Label Studio writes it: {excerpt(exported)}", "annotations")

    annotation = Annotation(data, _annotator_name(exported.get("completed_by")))
    if exported.get("was_cancelled") or exported.get("skipped"):
        return annotation

    for result in results:
        vote = _vote_in(result.get("value"))
        if vote is not None:
            annotation.votes[str(result.get("from_name"))] = vote
    return annotation


def _parse_cell(cell: Any) -> Any:
    """Parse a control's value that CSV has written as JSON. Any other cell is returned as it is."""
    if isinstance(cell, str) and cell.lstrip("[").startswith(_JSON_VOTE_STARTS):
        return parse_json(cell)
    return cell


def _data_columns(row: RawRow, mapping: Columns) -> set[str]:
    """Return the columns of a JSON-MIN or CSV row that are known to be the task's data, and not a control."""
    names = list(row.values)
    mapped = mapped_names(mapping)
    data_columns = {name for name in names if count_known_names([name], mapped) and normalise_name(name) not in COLUMNS}

    # JSON-MIN writes the data before the id, and the controls after it.
    before_annotator = names[: names.index("annotator")]
    if not row.cells and "id" in before_annotator:
        data_columns.update(names[: names.index("id")])
    return data_columns - {mapping.label}


def _read_flat(row: RawRow, mapping: Columns) -> Annotation:
    """Read a row of JSON-MIN or CSV, where each control has a column of its name."""
    annotation = Annotation({}, _annotator_name(row.values["annotator"]))
    if is_blank(row.values["annotation_id"]):
        return annotation

    data_columns = _data_columns(row, mapping)
    for name, value in row.values.items():
        if name in _STUDIO_COLUMNS:
            continue

        vote = _vote_in(_parse_cell(value))
        if vote is not None:
            annotation.votes[name] = vote
        elif name in data_columns or name.startswith(_DATA_PREFIX):
            annotation.data[name.removeprefix(_DATA_PREFIX)] = value
        elif (
            normalise_name(name) not in NAMES_BY_ROLE["reasoning"]
        ):  # that would be the annotator's reasoning, not the model's
            annotation.data[name] = value
            if isinstance(value, str | int | float) and not is_blank(value):
                annotation.texts[name] = str(value)
    return annotation


def _restore_header(name: str) -> str:
    """Give one of Label Studio's columns its own spelling back, which a trip through a spreadsheet may have changed."""
    spelling = normalise_name(name)
    return spelling if spelling in _STUDIO_COLUMNS else name


def annotations_in(row: RawRow, mapping: Columns) -> list[Annotation] | None:
    """Return the annotations in a row, or None if it is not from Label Studio. A task without any gets an empty one."""
    values = row.values
    is_nested = isinstance(values.get("data"), dict) and isinstance(values.get("annotations"), list)
    if is_nested:
        exported_annotations = values["annotations"] or [{}]
        return [_read_nested(values["data"], exported) for exported in exported_annotations]

    values = {_restore_header(name): value for name, value in values.items()}
    if "annotator" in values and "annotation_id" in values:
        return [_read_flat(row._replace(values=values), mapping)]
    return None
