"""Label Studio's exports as plain rows: JSON, JSON-MIN and CSV."""

from collections.abc import Iterator
from typing import Any

from ..datasets.json_rows import parse_json
from ..datasets.rows import BadRow, LeftOut, excerpt

_ITS_OWN_COLUMNS = ("id", "annotator", "annotation_id", "created_at", "updated_at", "lead_time")
#: What these say depends on the question: "Is it toxic?" has the same answers as "Is it good?".
_YES_OR_NO = ("yes", "no", "true", "false", "1", "0")


class NeedsMapping(str):
    """A control's value that is a thumb only by its looks, such as one star."""


def _answer_of(value: Any) -> Any:
    """What one control was set to: a side of `Pairwise`, the one of `Choices`, or a `Rating`. None for other kinds."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    if not isinstance(value, dict):
        return None
    if isinstance(choices := value.get("choices"), list) and len(choices) == 1:
        return NeedsMapping(choices[0]) if str(choices[0]).casefold() in _YES_OR_NO else choices[0]
    if value.get("rating") is not None:
        return NeedsMapping(value["rating"])
    return value.get("selected")


def _name_of(person: Any) -> Any:
    return person.get("email") or person.get("id") if isinstance(person, dict) else person


def _annotation(data: dict[str, Any], annotation: Any, control: str | None) -> dict[str, Any] | LeftOut:
    results = annotation.get("result") or [] if isinstance(annotation, dict) else None
    if not (isinstance(results, list) and all(isinstance(result, dict) for result in results)):
        raise BadRow(f"is not as Label Studio writes it: {excerpt(annotation)}", "annotations")
    if annotation.get("was_cancelled") or not results:
        return LeftOut("not_judged")
    answers = {str(result.get("from_name")): _answer_of(result.get("value")) for result in results}
    usable = [name for name, answer in answers.items() if answer is not None and control in (None, name)]
    if len(usable) != 1:
        raise BadRow(
            f"needs one result of Pairwise, Choices or Rating, and has {', '.join(answers)}. Name one with "
            "--column label=NAME",
            "annotations",
        )
    return data | {control or "label": answers[usable[0]], "annotator": _name_of(annotation.get("completed_by"))}


def _flat(values: dict[str, Any], control: str | None) -> dict[str, Any]:
    """A row of JSON-MIN or CSV, where a control has a column of its own name."""
    row = {name: value for name, value in values.items() if name not in _ITS_OWN_COLUMNS}
    for name, value in list(row.items()):
        is_json = isinstance(value, str) and value.lstrip("[").startswith(('{"selected"', '{"rating"', '{"choices"'))
        answer = _answer_of(parse_json(value) if is_json else value)
        if answer is not None and control in (None, name):
            del row[name]
            row[control or "label"] = answer
    return row | {"annotator": values["annotator"]}


def plain_rows(values: dict[str, Any], control: str | None) -> Iterator[dict[str, Any] | LeftOut]:
    """Yield a row for each annotation of a task. A row from elsewhere is yielded as it is."""
    if isinstance(values.get("data"), dict) and isinstance(values.get("annotations"), list):
        yield from (_annotation(values["data"], each, control) for each in values["annotations"] or [{}])
    elif {"annotator", "annotation_id"} <= values.keys():
        yield _flat(values, control) if values["annotation_id"] else LeftOut("not_judged")
    else:
        yield values
