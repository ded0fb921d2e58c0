"""What the commands that read a user's file have in common."""

import sys
from typing import Annotated, Any

import typer

from rlhf_core.config.data import Columns
from rlhf_core.errors import InputError

MappedColumns = Annotated[
    list[str] | None, typer.Option(metavar="ROLE=NAME", help="Map a column, such as chosen=good. Repeatable.")
]
Header = Annotated[str | None, typer.Option(metavar="A,B,C", help="Names for a table with no header.")]
Encoding = Annotated[str | None, typer.Option(help="Such as cp1251; detected by default.")]
Delimiter = Annotated[str | None, typer.Option(help="Of a CSV file; detected by default.")]
Sheet = Annotated[str | None, typer.Option(help="The sheet of a workbook.")]

_SEVERAL_VALUES = ("prompt", "first_wins", "second_wins", "tie")


class StandardError:
    def note(self, text: str) -> None:
        print(text, file=sys.stderr)

    def warn(self, text: str) -> None:
        print(f"warning: {text}", file=sys.stderr)


def _mapping(assignments: list[str]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for assignment in assignments:
        role, equals, name = assignment.partition("=")
        if not equals or role not in Columns.model_fields:
            roles = ", ".join(Columns.model_fields)
            raise InputError(f"--column takes ROLE=NAME, not {assignment!r}. The roles are: {roles}.")
        mapping[role] = [*mapping.get(role, ()), name] if role in _SEVERAL_VALUES else name
    return mapping


def reading_options(
    column: list[str] | None, header: str | None, encoding: str | None, delimiter: str | None, sheet: str | None
) -> dict[str, Any]:
    """Turn the options into the keys of a source."""
    return {
        "columns": _mapping(column or []),
        "header": header and [name.strip() for name in header.split(",")],
        "encoding": encoding,
        "delimiter": "\t" if delimiter in ("tab", "\\t") else delimiter,
        "sheet": sheet,
    }
