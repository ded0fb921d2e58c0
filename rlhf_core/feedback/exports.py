"""Turns the annotations of a labelling tool into plain rows, each with the vote on one question."""

from collections.abc import Sequence
from typing import Any

from ..config.data import Columns
from ..datasets.column_names import normalised
from ..datasets.parse.labels import NAMED_WINNER, TIES, label_text
from ..datasets.parse.raw_values import is_blank
from ..datasets.rows import BadRow, LeftOut, Notices, Row
from . import argilla, label_studio
from .verdicts import BOTH_BAD, COLUMNS, SIDES, THUMBS, Annotation, Vote

_VERDICTS = {*SIDES, *TIES, *BOTH_BAD, *THUMBS["good"], *THUMBS["bad"]}


def annotations_in(row: Row, mapping: Columns) -> list[Annotation] | None:
    """Return the annotations in a row, or None if no labelling tool has written it."""
    return label_studio.annotations_in(row, mapping) or argilla.annotations_in(row.values)


def _is_verdict(name: str, annotation: Annotation, mapping: Columns) -> bool:
    """Whether a text is a verdict, by its name or by what it says. A bare number may be any data."""
    label = label_text(annotation.texts[name])
    if normalised(name) in COLUMNS:
        return True
    if label.lstrip("+-").isdigit():
        return False
    mapped = map(label_text, (*mapping.first_wins, *mapping.second_wins))
    names_an_answer = NAMED_WINNER.fullmatch(label) or normalised(label) in map(normalised, annotation.data)
    return label in _VERDICTS or label in mapped or bool(names_an_answer)


def question_of(annotations: Sequence[Annotation], mapping: Columns, notices: Notices) -> str | None:
    """Name the question whose answers are the file's verdicts. Raises `BadRow` if that would be a guess."""
    votes = {name for each in annotations for name in each.votes}
    texts = {name for each in annotations for name in each.texts}
    if mapping.label in votes | texts:
        return mapping.label
    votes |= {name for each in annotations for name in each.texts if _is_verdict(name, each, mapping)}
    if mapping.label and votes:
        raise BadRow(f"no annotation answers `{mapping.label}`. They answer {', '.join(sorted(votes))}")
    if len(votes) > 1:
        raise BadRow(f"the verdict could be any of {', '.join(sorted(votes))}. Name one with --column label=NAME")
    if texts and not votes:
        names = ", ".join(sorted(texts))
        notices.warn(f"No verdicts were found. If one of {names} holds them, name it with --column label=NAME.")
    return next(iter(votes), None)


def plain_values(annotation: Annotation, question: str | None, mapping: Columns) -> dict[str, Any]:
    """Write an annotation as a row with a label and a labeller. Raises `LeftOut` if it leaves the question open."""
    vote = (annotation.texts | annotation.votes).get(question or "")
    if is_blank(vote) or (question in annotation.votes and vote == "none"):  # a side that was clicked twice
        raise LeftOut("not_judged")
    if isinstance(vote, list | dict):
        raise BadRow(f"holds {len(vote)} choices, and a verdict is one", question)
    label = mapping.label or "label"
    values = dict(annotation.data)
    values[label] = vote if isinstance(vote, Vote) else Vote(vote)
    if not is_blank(annotation.person):
        values["labeller"] = annotation.person
    return values
