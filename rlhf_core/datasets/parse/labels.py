"""Reads what a row's label says: which of two answers is better, or whether its one answer is good."""

import re
from collections.abc import Iterable

from ...config.data import Columns
from ..column_names import CANDIDATE_COLUMN, normalise_name
from ..rows import BadRow, LeftOut, WrongColumns, excerpt
from .column_roles import HOW_TO_MAP, Column, Roles
from .raw_values import is_blank, to_text
from .row_values import RowValues

TIES = ("tie", "tie_(bothbad)", "equal", "draw", "same", "both", "neither")
#: A label that names an answer by its letter or number, such as `model_a`, `(b)` or `response_1_is_better`.
NAMED_WINNER = re.compile(r"(?:(?:model|output|response|answer|completion)[_-]?)?\(?([012ab])\)?(?:_is_better|_wins)?")
_THUMBS_DOWN = ("false", "bad", "thumbs_down", "thumbs-down", "dislike", "undesirable", "\N{THUMBS DOWN SIGN}")


class UnclearLabel(WrongColumns):
    """A label's meaning would be a guess. It is never dropped as a bad row, as it casts doubt on the other labels."""


def normalise_label(text: str) -> str:
    """Return a label in the form in which labels are compared: `Model A` becomes `model_a`, and `1.0` becomes `1`."""
    joined = "_".join(text.casefold().split())
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", joined)


def check_thumb(row: RowValues, mapping: Columns) -> None:
    """Raise `LeftOut` for a thumbs-down, and `UnclearLabel` for a label that may be one."""
    label = normalise_label(str(row.raw("label")))
    if _is_among(label, mapping.second_wins or _THUMBS_DOWN):
        raise LeftOut("thumbs_down")
    if mapping.second_wins or label not in ("0", "-1"):
        return
    if normalise_name(row.plan.roles["label"].key) == "kto_tag":
        raise LeftOut("thumbs_down")

    role = "answer" if row.has("answer") else "messages"
    raise UnclearLabel(
        f"whether the label {label} marks a bad answer would be a guess. If it does, give first_wins=1 and "
        f"second_wins={label} {HOW_TO_MAP}. If it does not, give {role}={row.plan.roles.get(role, 'NAME')} alone",
        row.field("label"),
    )


def order_by_label(row: RowValues, mapping: Columns, unmapped_labels: set[str]) -> list[str]:
    """Return the roles `first` and `second`, the better answer's first. Raises `LeftOut` for a tie.

    A label that is read without the user's `first_wins` and `second_wins` is added to `unmapped_labels`.
    """
    roles = row.plan.roles
    if is_blank(row.raw("label")):
        raise BadRow("has no value", row.field("label"))
    written_label = to_text(row.raw("label"), row.field("label"))
    label = normalise_label(written_label)
    if _is_among(label, mapping.tie):
        raise LeftOut("tie")

    if mapping.first_wins:
        first_wins = _is_among(label, mapping.first_wins)
        second_wins = _is_among(label, mapping.second_wins)
    else:
        first_wins = _names_column(label, roles["first"], roles)
        second_wins = _names_column(label, roles["second"], roles)
        unmapped_labels.add(label)

    if first_wins:
        return ["first", "second"]
    if second_wins:
        return ["second", "first"]
    if label in TIES:
        raise LeftOut("tie")
    raise UnclearLabel(
        f"which of `{roles['first']}` and `{roles['second']}` the label {excerpt(written_label)} prefers would be a "
        f"guess. List the values of first_wins, second_wins and tie {HOW_TO_MAP} first_wins=VALUE",
        row.field("label"),
    )


def _is_among(label: str, values: Iterable[str]) -> bool:
    return any(label == normalise_label(value) for value in values)


def _names_column(label: str, column: Column, roles: Roles) -> bool:
    """Whether a label names this column, in full or by its suffix."""
    if label.replace("-", "_") == normalise_name(str(column)):
        return True
    # Beside `response_0` and `response_1`, a plain `label` of 1 could as well mean "the first won".
    counts_from_zero = _candidate_suffix(roles["first"]) == "0"
    if counts_from_zero and normalise_name(roles["label"].key) in ("label", "preference"):
        return False
    named = NAMED_WINNER.fullmatch(label)
    return named is not None and named[1] == _candidate_suffix(column)


def _candidate_suffix(column: Column) -> str | None:
    """Return the `a` of `response_a`, or None for a column that is not named so."""
    match = CANDIDATE_COLUMN.fullmatch(normalise_name(column.key))
    if match and not column.inner:
        return match[2]
    return None
