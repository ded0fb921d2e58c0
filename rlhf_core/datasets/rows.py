"""The types of a raw row and a parsed example, and the errors that a row can raise."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from .render.renderer import Message, Tools


class Notices(Protocol):
    def note(self, text: str) -> None: ...

    def warn(self, text: str) -> None: ...


class Row(NamedTuple):
    """A raw row of a file. `values` is a `BadRow` if this row could not be parsed but reading can go on."""

    place: str  # such as "line 7"
    values: Any
    #: From a table, where a conversation can only be written as JSON inside a cell.
    cells: bool = False
    #: From Parquet or Arrow, where every row has every column, and every object every key.
    padded: bool = False


@dataclass(slots=True)
class ParsedRow:
    """A parsed row. `answers` holds one conversation for SFT, chosen and rejected for a pair, or none."""

    prompt: list[Message] = field(default_factory=list)
    answers: list[list[Message]] = field(default_factory=list)
    tools: Tools = None
    fields: dict[str, Any] = field(default_factory=dict)
    text: str | None = None


class BadRow(Exception):
    """A row is malformed. The caller that knows the file and line adds them with `at`."""

    def __init__(self, problem: str, field: str | None = None) -> None:
        super().__init__(problem, field)
        self.problem, self.field = problem, field

    def at(self, where: str) -> str:
        return f"{where}, field `{self.field}`: {self.problem}" if self.field else f"{where}: {self.problem}"


class WrongColumns(BadRow):
    """The columns or the labels are not understood."""


class LeftOut(Exception):
    """A row whose own label says that there is nothing to learn from it. The argument is the reason."""


def excerpt(value: Any, length: int = 60) -> str:
    """The repr of a value, shortened for an error message."""
    text = repr(value)
    return text if len(text) <= length else text[: length - 3] + "..."


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


class Number(float):
    """A JSON number that remembers its spelling, so that the answer `1.50` does not become `1.5`."""

    def __init__(self, spelling: str) -> None:
        self.spelling = spelling


class Struct(dict[str, Any]):
    """An object of a Parquet or Arrow file. It has the keys of all objects in its column, the others' as nulls."""


def without_padding(value: Any) -> Any:
    """Copy a value, without the nulls of each `Struct` in it."""
    if isinstance(value, list):
        return [without_padding(item) for item in value]
    if not isinstance(value, dict):
        return value
    keeps_nulls = not isinstance(value, Struct)
    return {key: without_padding(item) for key, item in value.items() if keeps_nulls or item is not None}


class Unreadable(str):
    """A spreadsheet cell that has no usable value. The text says why; it matters only if the column is used."""
