"""The options and helpers of the commands that read a user's data file."""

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

#: The roles for which `--column` may be given several times.
_ROLES_WITH_LISTS = ("prompt", "first_wins", "second_wins", "tie")


class StderrNotices:
    """Prints notes and warnings about a file to standard error, where they do not mix with the command's output."""

    def note(self, text: str) -> None:
        """Print a note."""
        print(text, file=sys.stderr)

    def warn(self, text: str) -> None:
        """Print a warning."""
        print(f"warning: {text}", file=sys.stderr)


def _parse_columns(assignments: list[str]) -> dict[str, Any]:
    """Turn the values of `--column ROLE=NAME` into a source's `columns`."""
    mapping: dict[str, Any] = {}
    for assignment in assignments:
        role, equals, name = assignment.partition("=")
        if not equals or role not in Columns.model_fields:
            roles = ", ".join(Columns.model_fields)
            raise InputError(f"--column takes ROLE=NAME, not {assignment!r}. The roles are: {roles}.")

        if role in _ROLES_WITH_LISTS:
            mapping.setdefault(role, []).append(name)
        else:
            mapping[role] = name
    return mapping


def reading_options(
    column: list[str] | None, header: str | None, encoding: str | None, delimiter: str | None, sheet: str | None
) -> dict[str, Any]:
    """Turn the options that were given into the fields of a `Source`."""
    options: dict[str, Any] = {}
    if column:
        options["columns"] = _parse_columns(column)
    if header:
        options["header"] = [name.strip() for name in header.split(",")]
    if encoding:
        options["encoding"] = encoding
    if delimiter:
        options["delimiter"] = "\t" if delimiter in ("tab", "\\t") else delimiter
    if sheet:
        options["sheet"] = sheet
    return options
