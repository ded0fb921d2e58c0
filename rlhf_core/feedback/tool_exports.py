"""Turns the annotations that a labelling tool exports into plain rows, each with the vote on one question."""

from collections.abc import Sequence
from typing import Any

from ..config.data import Columns
from ..datasets.column_names import normalise_name
from ..datasets.parse.labels import NAMED_WINNER, TIES, normalise_label
from ..datasets.parse.raw_values import is_blank
from ..datasets.rows import BadRow, LeftOut, Notices, RawRow
from . import argilla, label_studio
from .verdicts import BOTH_BAD, COLUMNS, SIDES, THUMBS, Annotation, Vote

_VERDICT_WORDS = {*SIDES, *TIES, *BOTH_BAD, *THUMBS["good"], *THUMBS["bad"]}


def annotations_in(row: RawRow, mapping: Columns) -> list[Annotation] | None:
    """Return the annotations in a row, or None if it is from neither Label Studio nor Argilla."""
    return label_studio.annotations_in(row, mapping) or argilla.annotations_in(row.values)


def _is_verdict(name: str, annotation: Annotation, mapping: Columns) -> bool:
    """Return whether one of an annotation's texts is a verdict, going by its name and by what it says."""
    label = normalise_label(annotation.texts[name])
    if normalise_name(name) in COLUMNS:
        return True
    if label.lstrip("+-").isdigit():  # a bare number may be any data
        return False
    if label in _VERDICT_WORDS or NAMED_WINNER.fullmatch(label):
        return True

    mapped_labels = [normalise_label(value) for value in (*mapping.first_wins, *mapping.second_wins)]
    data_columns = [normalise_name(column) for column in annotation.data]
    return label in mapped_labels or normalise_name(label) in data_columns


def find_verdict_question(annotations: Sequence[Annotation], mapping: Columns, notices: Notices) -> str | None:
    """Return the name of the question that holds the file's verdicts. Raises `BadRow` if that would be a guess."""
    candidates: set[str] = set()
    text_names: set[str] = set()
    for annotation in annotations:
        candidates.update(annotation.votes)
        text_names.update(annotation.texts)
    if mapping.label in candidates or mapping.label in text_names:
        return mapping.label

    for annotation in annotations:
        for name in annotation.texts:
            if _is_verdict(name, annotation, mapping):
                candidates.add(name)

    listed = ", ".join(sorted(candidates))
    if mapping.label and candidates:
        raise BadRow(f"no annotation answers `{mapping.label}`. They answer {listed}")
    if len(candidates) > 1:
        raise BadRow(f"the verdict could be any of {listed}. Name one with --column label=NAME")
    if candidates:
        return candidates.pop()

    if text_names:
        names = ", ".join(sorted(text_names))
        notices.warn(f"No verdicts were found. If one of {names} holds them, name it with --column label=NAME.")
    return None


def as_row_values(annotation: Annotation, question: str | None, mapping: Columns) -> dict[str, Any]:
    """Return an annotation as a row with a label and a labeller. Raises `LeftOut` if it has no vote on `question`."""
    answers = annotation.texts | annotation.votes
    vote = answers.get(question or "")
    is_deselected = question in annotation.votes and vote == "none"  # the annotator clicked a side twice
    if is_blank(vote) or is_deselected:
        raise LeftOut("not_judged")
    if isinstance(vote, list | dict):
        raise BadRow(f"holds {len(vote)} choices, and a verdict is one", question)
    if not isinstance(vote, Vote):
        vote = Vote(vote)

    values = dict(annotation.data)
    values[mapping.label or "label"] = vote
    if not is_blank(annotation.annotator):
        values["labeller"] = annotation.annotator
    return values
