"""Reads the responses in Argilla's exports, nested or flat. Suggestions come from a model, so they are not read."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ..datasets.parse.labels import normalise_label
from ..datasets.parse.raw_values import is_blank, parse_structure
from ..datasets.rows import BadRow, excerpt
from .verdicts import THUMBS, Annotation, Stars

_RESPONSES = ".responses"
_ARGILLA_COLUMNS = ("id", "status", "_server_id")
#: Labels that rate an answer, and so cannot be the name of an answer in a ranking.
_RATING_LABELS = {*THUMBS["good"], *THUMBS["bad"]} - {"0", "1"}


class Response(NamedTuple):
    """One annotator's answer to one question about a record."""

    question: str
    value: Any
    annotator: Any
    status: Any


def _nested_responses(responses_by_question: dict[str, Any]) -> Iterator[Response]:
    """Yield the responses of a record in the nested export."""
    for question, responses in responses_by_question.items():
        if not responses:
            continue
        if not isinstance(responses, list) or not all(isinstance(response, dict) for response in responses):
            raise BadRow(f"is not as Argilla writes it: {excerpt(responses)}", f"responses.{question}")
        for response in responses:
            yield Response(question, response.get("value"), response.get("user_id"), response.get("status"))


def _list_in(values: dict[str, Any], column: str) -> list[Any]:
    """Return the list in a column. A blank or missing column gives an empty one."""
    if is_blank(values.get(column)):
        return []
    items = parse_structure(values[column], column)
    if not isinstance(items, list):
        raise BadRow(f"must be a list, not {excerpt(items)}", column)
    return items


def _flat_responses(values: dict[str, Any]) -> Iterator[Response]:
    """Yield the responses of a record in the flat export, where each question has three columns of lists."""
    for column in values:
        if not column.endswith(_RESPONSES):
            continue

        answers = _list_in(values, column)
        unknown = [None] * len(answers)
        annotators = _list_in(values, f"{column}.users") or unknown
        statuses = _list_in(values, f"{column}.status") or unknown
        if len(annotators) != len(answers) or len(statuses) != len(answers):
            raise BadRow("must have a user and a status for each response", column)

        question = column.removesuffix(_RESPONSES)
        for answer, annotator, status in zip(answers, annotators, statuses, strict=True):
            yield Response(question, answer, annotator, status)


def _vote_in_list(items: list[Any]) -> Any:
    """Return the winner of a ranking of two answers.

    A ranking is a list of names with the best first, or of objects with a `value` and a `rank`. A list of several
    choices is returned as it is, to be refused later. Any other list, such as one of spans, gives None.
    """
    if all(isinstance(item, str) for item in items):
        is_two_ratings = len(items) == 2 and any(normalise_label(item) in _RATING_LABELS for item in items)
        if len(items) > 2 or is_two_ratings:
            return items
        return items[0]

    if not all(isinstance(item, dict) and isinstance(item.get("rank"), int) for item in items):
        return None
    if len(items) != 2:
        return items

    best, other = sorted(items, key=lambda item: item["rank"])
    if best["rank"] == other["rank"]:
        return "tie"
    return best.get("value")


def _group_by_annotator(data: dict[str, Any], responses: Iterator[Response]) -> list[Annotation]:
    """Collect a record's responses into one annotation for each annotator. With no responses, there is an empty one."""
    annotations: dict[str, Annotation] = {}
    for question, value, annotator, status in responses:
        if annotator == "None":
            annotator = None
        annotation = annotations.setdefault(str(annotator), Annotation(data, annotator))
        if is_blank(value) or status in ("draft", "discarded"):
            continue

        if isinstance(value, str | bool):  # the answer to a label question, or to a text question
            annotation.texts[question] = str(value)
        elif isinstance(value, int | float):
            annotation.votes[question] = Stars(value)
        elif isinstance(value, list):
            vote = _vote_in_list(value)
            if vote is not None:
                annotation.votes[question] = vote
    return list(annotations.values()) or [Annotation(data)]


def _is_argilla_column(name: str) -> bool:
    return name in _ARGILLA_COLUMNS or _RESPONSES in name or ".suggestion" in name


def annotations_in(values: dict[str, Any]) -> list[Annotation] | None:
    """Return each annotator's responses to a record, or None if the record is not from Argilla."""
    is_nested = isinstance(values.get("fields"), dict) and isinstance(values.get("responses"), dict)
    if is_nested:
        return _group_by_annotator(values["fields"], _nested_responses(values["responses"]))

    is_flat = "_server_id" in values or any(name.endswith(f"{_RESPONSES}.users") for name in values)
    if is_flat:
        data = {name: value for name, value in values.items() if not _is_argilla_column(name)}
        return _group_by_annotator(data, _flat_responses(values))
    return None
