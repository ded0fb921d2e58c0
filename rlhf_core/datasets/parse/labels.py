"""What a row's label says: which of two answers is better, or whether its one answer is good."""

import re

from ...config.data import Columns
from ..rows import BadRow, LeftOut, WrongColumns, excerpt
from .columns import HOW_TO_MAP, Column, Roles, candidate_suffix, normalised
from .messages import is_blank, text_of
from .row_values import RowValues

TIES = ("tie", "tie_(bothbad)", "equal", "draw", "same", "both", "neither")
_THUMBS_DOWN = ("false", "bad", "thumbs_down", "thumbs-down", "dislike", "undesirable", "\N{THUMBS DOWN SIGN}")
NAMED_WINNER = re.compile(r"(?:(?:model|output|response|answer|completion)[_-]?)?\(?([012ab])\)?(?:_is_better|_wins)?")


class UnclearLabel(WrongColumns):
    """A label's meaning would be a guess. Never dropped as a bad row, as it casts doubt on the other labels."""


def check_thumb(row: RowValues, mapping: Columns) -> None:
    """Raise `LeftOut` for a thumbs-down, and `UnclearLabel` for a label that may be one."""
    label = label_text(str(row.raw("label")))
    if label in map(label_text, mapping.second_wins or _THUMBS_DOWN):
        raise LeftOut("thumbs_down")
    if label not in ("0", "-1") or mapping.second_wins:
        return
    column = row.plan.roles["label"]
    if normalised(column.key) == "kto_tag":
        raise LeftOut("thumbs_down")
    role = "answer" if "answer" in row.plan.roles else "messages"
    raise UnclearLabel(
        f"whether the label {label} marks a bad answer would be a guess. If it does, give first_wins=1 and "
        f"second_wins={label} {HOW_TO_MAP}. If it does not, give {role}={row.plan.roles.get(role, 'NAME')} alone",
        str(column),
    )


def better_first(row: RowValues, mapping: Columns, unmapped: set[str]) -> list[str]:
    """The roles `first` and `second`, the better one first. A label that no mapping explains is added to `unmapped`."""
    roles = row.plan.roles
    if is_blank(row.raw("label")):
        raise BadRow("has no value", str(roles["label"]))
    written = text_of(row.raw("label"), str(roles["label"]))
    label = label_text(written)
    if label in map(label_text, mapping.tie):
        raise LeftOut("tie")
    if mapping.first_wins:
        wins = [label in map(label_text, values) for values in (mapping.first_wins, mapping.second_wins)]
    else:
        wins = [_label_names(label, roles[role], roles) for role in ("first", "second")]
        unmapped.add(label)
    if any(wins):
        return ["first", "second"] if wins[0] else ["second", "first"]
    if label in TIES:
        raise LeftOut("tie")
    raise UnclearLabel(
        f"which of `{roles['first']}` and `{roles['second']}` the label {excerpt(written)} prefers would be a "
        f"guess. List the values of first_wins, second_wins and tie {HOW_TO_MAP} first_wins=VALUE",
        str(roles["label"]),
    )


def _label_names(label: str, column: Column, roles: Roles) -> bool:
    """Whether the label names this column. With 0 and 1, a plain `label` could as well mean "the first won"."""
    if label.replace("-", "_") == normalised(str(column)):
        return True
    counts_from_zero = candidate_suffix(roles["first"]) == "0"
    if counts_from_zero and normalised(roles["label"].key) in ("label", "preference"):
        return False
    named = NAMED_WINNER.fullmatch(label)
    return bool(named and named[1] == candidate_suffix(column))


def label_text(text: str) -> str:
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", "_".join(text.casefold().split()))
