"""The words that files and labelling tools use for a verdict, and the annotations that such tools export."""

from dataclasses import dataclass, field
from typing import Any

from ..datasets.column_names import NAMES_BY_ROLE
from .events import Choice

#: The names of a column that holds verdicts.
COLUMNS = (*NAMES_BY_ROLE["label"], "rating", "thumbs")
SIDES: dict[str, Choice] = {"left": "first", "first": "first", "right": "second", "second": "second"}
BOTH_BAD = ("both_bad", "both_are_bad", "neither", "tie_(bothbad)")
THUMBS: dict[Choice, tuple[str, ...]] = {
    "good": ("true", "1", "+1", "yes", "good", "up", "thumbs_up", "positive", "👍"),
    "bad": ("false", "0", "-1", "no", "bad", "down", "thumbs_down", "negative", "👎"),
}
#: What these mean depends on the question: "Is it toxic?" has the same answers as "Is it good?".
YES_OR_NO = ("yes", "no", "true", "false", "1", "0")


class Vote(str):
    """What an annotator chose in a labelling tool. It decides the row's verdict, whatever the columns are called."""


class Stars(Vote):
    """A rating on a numeric scale. Only the user knows which end of the scale is good."""


@dataclass
class Annotation:
    """One annotator's work on one task of a labelling tool."""

    #: The prompt and the answers.
    data: dict[str, Any]
    annotator: Any = None
    #: What the annotator chose, by the name of the question.
    votes: dict[str, Any] = field(default_factory=dict)
    #: Texts that may be choices, comments or data, by name. The export does not say which they are.
    texts: dict[str, str] = field(default_factory=dict)
