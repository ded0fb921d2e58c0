"""Reads the responses in Argilla's exports, nested or flat. Suggestions are a model's, and are not read."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..datasets.parse.labels import label_text
from ..datasets.parse.raw_values import is_blank, structure_of
from ..datasets.rows import BadRow, excerpt
from .verdicts import THUMBS, Annotation, Stars

_RESPONSES = ".responses"
_ITS_OWN_COLUMNS = ("id", "status", "_server_id")
#: Labels that rate an answer, and that cannot name one in a ranking.
_ONLY_THUMBS = {*THUMBS["good"], *THUMBS["bad"]} - {"0", "1"}


class Response(NamedTuple):
    question: str
    value: Any
    person: Any
    status: Any


def _nested(responses: dict[str, Any]) -> Iterator[Response]:
    for question, given in responses.items():
        if not isinstance(given or [], list) or not all(isinstance(each, dict) for each in given or []):
            raise BadRow(f"is not as Argilla writes it: {excerpt(given)}", f"responses.{question}")
        for each in given or []:
            yield Response(question, each.get("value"), each.get("user_id"), each.get("status"))


def _list_in(values: dict[str, Any], column: str) -> list[Any]:
    if is_blank(values.get(column)):
        return []
    items = structure_of(values[column], column)
    if not isinstance(items, list):
        raise BadRow(f"must be a list, not {excerpt(items)}", column)
    return items


def _flat(values: dict[str, Any]) -> Iterator[Response]:
    for column in (name for name in values if name.endswith(_RESPONSES)):
        given = _list_in(values, column)
        people = _list_in(values, f"{column}.users") or [None] * len(given)
        statuses = _list_in(values, f"{column}.status") or [None] * len(given)
        if not len(given) == len(people) == len(statuses):
            raise BadRow("must have a user and a status for each response", column)
        for response in zip(given, people, statuses, strict=True):
            yield Response(column.removesuffix(_RESPONSES), *response)


def _best_of(ranking: list[Any]) -> Any:
    """Name the winner of a ranking: a list of names with the best first, or of objects with a `value` and a `rank`."""
    if all(isinstance(item, str) for item in ranking):
        is_several_labels = len(ranking) == 2 and any(label_text(item) in _ONLY_THUMBS for item in ranking)
        return ranking if len(ranking) > 2 or is_several_labels else ranking[0]
    if not all(isinstance(item, dict) and isinstance(item.get("rank"), int) for item in ranking):
        return None  # spans
    if len(ranking) != 2:
        return ranking
    best, other = sorted(ranking, key=lambda item: item["rank"])
    return "tie" if best["rank"] == other["rank"] else best.get("value")


def _by_person(data: dict[str, Any], responses: Iterator[Response]) -> list[Annotation]:
    found: dict[str, Annotation] = {}
    for question, value, person, status in responses:
        annotation = found.setdefault(str(person), Annotation(data, None if person == "None" else person))
        if is_blank(value) or status in ("draft", "discarded"):
            continue
        if isinstance(value, str | bool):  # a label question's or a text question's
            annotation.texts[question] = str(value)
        elif isinstance(value, int | float):
            annotation.votes[question] = Stars(value)
        elif isinstance(value, list) and (best := _best_of(value)) is not None:
            annotation.votes[question] = best
    return list(found.values()) or [Annotation(data)]


def annotations_in(values: dict[str, Any]) -> list[Annotation] | None:
    """Return each person's responses to a record, or None if it is not from Argilla."""
    if isinstance(values.get("fields"), dict) and isinstance(values.get("responses"), dict):
        return _by_person(values["fields"], _nested(values["responses"]))
    if "_server_id" in values or any(name.endswith(f"{_RESPONSES}.users") for name in values):
        own = [name for name in values if name in _ITS_OWN_COLUMNS or _RESPONSES in name or ".suggestion" in name]
        return _by_person({name: value for name, value in values.items() if name not in own}, _flat(values))
    return None
