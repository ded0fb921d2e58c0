"""Reads the rows of xlsx workbooks. Every cell is read as the text that the spreadsheet shows."""

import datetime
import re
import warnings
import zipfile
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from ...config.data import Source
from ...errors import InputError, first_line
from ..rows import Notices, RawRow, UnreadableCell, excerpt
from .limits import check_expansion
from .tables import TableLine, find_header, table_rows, top_lines

#: The number formats that are followed, such as `000`, `0.00`, `#,##0` and `0%`.
_NUMBER_FORMAT = re.compile(r"(#,##)?(0+)(?:\.(0+))?(%?)")
#: A carriage return, which a workbook may spell as `_x000D_`.
_LINE_BREAK = re.compile(r"(?:_x000D_|\r)+\n?")


def xlsx_rows(path: Path, name: str, source: Source, notices: Notices) -> Iterator[RawRow]:
    """Yield the rows of the sheet that the source names, or else of the one that holds data."""
    try:
        _check_archive(path, name)
        with path.open("rb") as values_file, path.open("rb") as formulas_file:
            workbook = _Workbook(values_file, formulas_file)
            sheet = workbook.sheet(_choose_sheet(workbook, name, source, notices))
            with suppress(GeneratorExit):  # a reader that stops early is warned too
                yield from table_rows(sheet.lines(), "row", name, source, notices)
            if sheet.first_date_cell:
                notices.warn(
                    f"{name}: cells such as {sheet.first_date_cell} hold dates or times, which are read as 2024-01-31."
                )
    except InputError:
        raise
    except Exception as error:  # a damaged workbook fails anywhere in zipfile, the XML parser or openpyxl
        raise InputError(f"{name} is not a readable xlsx workbook ({first_line(error)}).") from None


def _check_archive(path: Path, name: str) -> None:
    """Raise `InputError` if a zip file is not a workbook, or unpacks to more than the limit."""
    with zipfile.ZipFile(path) as archive:
        if "xl/workbook.xml" not in archive.namelist():
            raise InputError(f"{name} is an archive but not an xlsx workbook. Unpack it, or save it as xlsx.")
        unpacked_size = sum(entry.file_size for entry in archive.infolist())
    check_expansion(name, path.stat().st_size, unpacked_size)


class _Sheet:
    """One sheet, with both the saved values of its cells and their formulas."""

    def __init__(self, values: Any, formulas: Any) -> None:
        self.values = values
        self.formulas = formulas
        self.is_visible = values.sheet_state == "visible"
        #: The address of the first cell read so far that holds a date or a time.
        self.first_date_cell: str | None = None

    def lines(self) -> Iterator[TableLine]:
        """Yield the sheet's rows as text."""
        self.values.reset_dimensions()  # some writers state a wrong size, and rows beyond it would be lost
        self.formulas.reset_dimensions()
        rows = zip(self.values.iter_rows(), self.formulas.iter_rows(), strict=True)
        for number, (cells, formula_cells) in enumerate(rows, 1):
            yield number, [self._text(cell, formula) for cell, formula in zip(cells, formula_cells, strict=True)]

    def _text(self, cell: Any, formula: Any) -> str:
        """Return a cell's text as the spreadsheet shows it. `formula` is the same cell as it was typed."""
        value = cell.value
        is_formula = formula.data_type == "f"
        if value is None:
            if is_formula and cell.data_type not in ("s", "str"):
                return UnreadableCell(
                    f"the formula {excerpt(formula.value)} has no saved result; save it from a spreadsheet"
                )
            return ""
        if is_formula and cell.data_type == "e":
            return UnreadableCell(f"the formula {excerpt(formula.value)} gives {value}; format the cell as text")
        if isinstance(value, str):
            return _LINE_BREAK.sub("\n", value)
        if isinstance(value, bool):
            return str(value).upper()
        if isinstance(value, int | float):
            return _format_number(value, cell.number_format)

        if self.first_date_cell is None:
            self.first_date_cell = cell.coordinate
        if isinstance(value, datetime.datetime) and value.time() == datetime.time():
            return str(value.date())
        return str(value)


class _Workbook:
    """A workbook that is open twice, as openpyxl gives either the saved values or the formulas."""

    def __init__(self, values_file: IO[bytes], formulas_file: IO[bytes]) -> None:
        import openpyxl

        with warnings.catch_warnings(action="ignore"):  # about styles and extensions that play no part here
            self.values = openpyxl.load_workbook(values_file, read_only=True, data_only=True)
            self.formulas = openpyxl.load_workbook(formulas_file, read_only=True)
        self.titles: list[str] = [sheet.title for sheet in self.values.worksheets]

    def sheet(self, title: str) -> _Sheet:
        """Open a sheet by its title."""
        return _Sheet(self.values[title], self.formulas[title])


def _choose_sheet(workbook: _Workbook, name: str, source: Source, notices: Notices) -> str:
    """Return the title of the sheet to read. Raises `InputError` if several could be meant."""
    if source.sheet:
        if source.sheet not in workbook.titles:
            raise InputError(f"{name} has no sheet {source.sheet!r}. Its sheets are: {', '.join(workbook.titles)}.")
        return source.sheet

    scores = {}
    for title in workbook.titles:
        sheet = workbook.sheet(title)
        if not sheet.is_visible:
            continue
        top = top_lines(sheet.lines())
        if top:
            # Two known column names show that a sheet holds data, and more do not make it the better one.
            scores[title] = min(find_header(top, source).known_names, 2)
    if not scores:
        return workbook.titles[0]

    best_score = max(scores.values())
    best = [title for title, score in scores.items() if score == best_score]
    if len(best) > 1 and (best_score or source.header):
        raise InputError(
            f"{name}: the sheets {', '.join(map(repr, best))} all hold data. Name one: `sheet` in data.sources, "
            "--sheet on the command line."
        )
    if len(scores) > 1:
        notices.note(f"{name}: reading the sheet {best[0]!r} of {', '.join(map(repr, scores))}.")
    return best[0]


def _format_number(value: float, number_format: str) -> str:
    """Write a number as its cell's format shows it: 7 under `000` is `007`, and 0.5 under `0%` is `50%`."""
    parts = _NUMBER_FORMAT.fullmatch(number_format or "")
    if not parts:
        return str(value) if isinstance(value, int) else f"{value:.15g}"

    grouped, digits, decimals, percent = parts.groups(default="")
    width = len(digits)
    if decimals:
        width += 1 + len(decimals)
    if percent:
        value *= 100
    separator = "," if grouped else ""
    return f"{value:0{width}{separator}.{len(decimals)}f}{percent}"
