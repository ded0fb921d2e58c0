"""The words in which files and labelling tools give a verdict."""

from dataclasses import dataclass, field
from typing import Any

from ..datasets.column_names import NAMES
from .events import Choice

#: The names of a column that holds verdicts.
COLUMNS = (*NAMES["label"], "rating", "thumbs")
SIDES: dict[str, Choice] = {"left": "first", "first": "first", "right": "second", "second": "second"}
BOTH_BAD = ("both_bad", "both_are_bad", "neither", "tie_(bothbad)")
THUMBS: dict[Choice, tuple[str, ...]] = {
    "good": ("true", "1", "+1", "yes", "good", "up", "thumbs_up", "positive", "👍"),
    "bad": ("false", "0", "-1", "no", "bad", "down", "thumbs_down", "negative", "👎"),
}
#: What these say depends on the question: "Is it toxic?" has the same answers as "Is it good?".
YES_OR_NO = ("yes", "no", "true", "false", "1", "0")


class Vote(str):
    """What a person chose in a labelling tool. It decides the row's verdict, whatever the columns are called."""


class Stars(Vote):
    """A point on a scale, whose meaning only the user knows."""


@dataclass
class Annotation:
    """One person's work on one task of a labelling tool."""

    #: The prompt and the answers.
    data: dict[str, Any]
    person: Any = None
    #: By the name of the question: what was chosen.
    votes: dict[str, Any] = field(default_factory=dict)
    #: By name: texts of which the export does not say whether they are choices, comments or data.
    texts: dict[str, str] = field(default_factory=dict)
