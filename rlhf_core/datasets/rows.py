"""Raw and parsed rows, the errors that a row can raise, and the special values that a raw row can hold."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

#: One turn of a conversation in OpenAI's format, such as `{"role": "user", "content": "Hello"}`.
Message = dict[str, Any]
#: The schemas of the tools that the assistant may call, or None if there are none.
Tools = list[dict[str, Any]] | None


class Notices(Protocol):
    """Receives what the user should be told about their data."""

    def note(self, text: str) -> None:
        """Tell the user how the data was read."""

    def warn(self, text: str) -> None:
        """Tell the user of something that may be a mistake."""


class RawRow(NamedTuple):
    """A row as its file holds it."""

    #: Where the row is in its file, such as "line 7".
    place: str
    #: Usually a dict by column name. A `BadRow` if this row could not be read, but reading can go on.
    values: Any
    #: Whether it comes from a table, where a conversation can only be written as JSON inside a cell.
    cells: bool = False
    #: Whether it comes from Parquet or Arrow, where every row has every column, and every object every key.
    padded: bool = False


@dataclass(slots=True)
class ParsedRow:
    """A row as messages, in the same form for every file format."""

    prompt: list[Message] = field(default_factory=list)
    #: One answer for SFT, the chosen and the rejected answer for a pair, and none for a prompt.
    answers: list[list[Message]] = field(default_factory=list)
    tools: Tools = None
    #: The row's other columns, for reward functions.
    fields: dict[str, Any] = field(default_factory=dict)
    #: A document for pretraining. Such a row has no messages.
    text: str | None = None


class BadRow(Exception):
    """A row is malformed. The caller that knows the file and line adds them with `at`."""

    def __init__(self, problem: str, field: str | None = None) -> None:
        super().__init__(problem, field)
        self.problem = problem
        self.field = field

    def at(self, where: str) -> str:
        """Return the message for the user, starting with the row's file and line."""
        if self.field:
            return f"{where}, field `{self.field}`: {self.problem}"
        return f"{where}: {self.problem}"


class WrongColumns(BadRow):
    """The columns or the labels are not understood."""


class LeftOut(Exception):
    """A row's label says that there is nothing to learn from it. The argument is the reason, such as "tie"."""


class JsonNumber(float):
    """A JSON number that remembers its spelling, so that the answer `1.50` does not become `1.5`."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


class ArrowStruct(dict[str, Any]):
    """An object of a Parquet or Arrow file. It is padded with a null for each key that only other objects have."""


class UnreadableCell(str):
    """A spreadsheet cell that has no usable value. The text says why; it matters only if the column is used."""


def without_padding(value: Any) -> Any:
    """Copy a value, leaving out the nulls of each `ArrowStruct` in it."""
    if isinstance(value, list):
        return [without_padding(item) for item in value]
    if isinstance(value, ArrowStruct):
        return {key: without_padding(item) for key, item in value.items() if item is not None}
    if isinstance(value, dict):
        return {key: without_padding(item) for key, item in value.items()}
    return value


def excerpt(value: Any, length: int = 60) -> str:
    """Return the repr of a value, shortened for an error message."""
    text = repr(value)
    if len(text) <= length:
        return text
    return text[: length - 3] + "..."


def as_list(value: Any) -> list[Any]:
    """Return a list as it is, and put any other value into a list."""
    return value if isinstance(value, list) else [value]
