"""Reads the rows of CSV, TSV and xlsx files. Every cell is read as text."""

import csv
import datetime
import itertools
import re
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, TextIO

from ...config.data import Source
from ...errors import InputError, first_line
from ..parse.columns import count_known, mapped_names
from ..rows import BadRow, Notices, Row, Unreadable, excerpt
from .limits import MAX_ROW_CHARACTERS, ROW_TOO_LONG, check_expansion
from .text_files import bounded_lines

Line = tuple[int, list[str]]

#: Filled rows in which the header is looked for.
HEADER_SEARCH = 20
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\x1f"
_END: Line = (0, [])
_FIGURE = re.compile(r"[\W\d]+")
_TOTAL = re.compile(r"\s*(grand |sub)?(totals?|sum):?\s*", re.IGNORECASE)


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip(" \t\n\x1a\xa0\ufeff")) for cell in cells)


def _find_header(top: list[Line], source: Source) -> tuple[int, int]:
    """The header's position in `top`, and how many of its names are known. Only a title may stand above it."""
    mapped = mapped_names(source.columns)
    best, above = (0, 0), 0
    for index, (_, cells) in enumerate(top):
        known = count_known(cells, mapped)
        if known > best[1] and above < max(_filled(cells), 3):
            best = index, known
        above = max(above, _filled(cells))
    return best if best[1] else (next((i for i, (_, cells) in enumerate(top) if _filled(cells) > 1), 0), 0)


def _rows(lines: Iterable[Line], unit: str, name: str, source: Source, notices: Notices) -> Iterator[Row]:
    filled = (line for line in lines if _filled(line[1]))
    top = list(itertools.islice(filled, HEADER_SEARCH))
    if not top:
        return
    header = list(source.header)
    if not header:
        index, known = _find_header(top, source)
        number, header = top[index]
        if not known and any(len(cell) > 60 or "\n" in cell for cell in header):
            raise InputError(
                f"{name}, {unit} {number}: this looks like data, not like column names: "
                f"{', '.join(excerpt(cell, 30) for cell in header[:8])}. Name the {len(header)} columns of a file "
                "without a header row: `header` in data.sources, --header on the command line."
            )
        if index:
            notices.note(f"{name}: the header is on {unit} {number}; what is above it is not read.")
        top = top[index + 1 :]
    header = [cell.replace("\ufeff", "").strip() for cell in header]
    for repeated, count in Counter(filter(None, header)).items():
        if count > 1 and count_known([repeated], mapped_names(source.columns)):
            raise InputError(f"{name}: {count} columns are named {repeated!r}. Rename or remove all but one.")
    keys = [cell if cell and header.index(cell) == i else f"column {i + 1}" for i, cell in enumerate(header)]
    for (number, cells), following in itertools.pairwise(itertools.chain(top, filled, [_END])):
        place = f"{unit} {number}"
        if len(keys) > 1 and [cell.replace("\ufeff", "").strip() for cell in cells] == header:
            notices.note(f"{name}, {place}: the header again, which is not read as a row.")
        elif unit == "line" and cells == ["```"]:
            notices.note(f"{name}, {place}: the end of a Markdown fence, which is not read as a row.")
        elif following is _END and len(keys) > 1 and _is_totals(cells):
            notices.note(f"{name}, {place}: a row of totals, which is not read as a row.")
        elif unit == "line" and _filled(cells[len(keys) :]):
            problem = f"{len(cells)} cells under {len(keys)} column names. Text with the delimiter in it needs quotes"
            yield Row(place, BadRow(problem))
        else:
            values = dict(itertools.zip_longest(keys, cells[: len(keys)], fillvalue=None if unit == "line" else ""))
            yield Row(place, values, cells=True)


def _is_totals(cells: list[str]) -> bool:
    """Whether a row holds a word such as `Total`, and after it only figures."""
    first, *rest = [cell for cell in cells if cell.strip()]
    return bool(_TOTAL.fullmatch(first)) and all(
        isinstance(cell, Unreadable) or _FIGURE.fullmatch(cell) for cell in rest
    )


def csv_rows(file: TextIO, name: str, tabs_expected: bool, source: Source, notices: Notices) -> Iterator[Row]:
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    declared = re.fullmatch(r'"?sep=(.)"?\s*', file.readline(16))  # Excel's way to name the delimiter

    def lines(**dialect: Any) -> Iterator[Line]:
        file.seek(0)
        reader, start = csv.reader(bounded_lines(file, name), **dialect), 1
        try:
            for cells in reader:
                if not (declared and start == 1):
                    yield start, cells
                start = reader.line_num + 1
        except csv.Error as error:
            cause = f"a quote is never closed, or text follows a closing quote ({error}). Quotes in a cell are doubled"
            raise InputError(f"{name}, line {start}: {ROW_TOO_LONG if 'limit' in str(error) else cause}.") from None

    def top(delimiter: str) -> list[Line]:
        return list(itertools.islice((line for line in lines(delimiter=delimiter) if _filled(line[1])), HEADER_SEARCH))

    def fitness(delimiter: str) -> tuple[int, float]:
        widths = Counter(len(cells) for _, cells in top(delimiter) if len(cells) > 1)
        if source.header:
            return widths[len(source.header)], 0
        return _find_header(top(delimiter), source)[1], max(widths.values(), default=0)

    delimiter = source.delimiter or (declared and declared[1])
    delimiter = delimiter or max("\t" + _DELIMITERS if tabs_expected else _DELIMITERS, key=fitness)
    sample = top(delimiter)
    sample = sample[0 if source.header else _find_header(sample, source)[0] :]
    if sample and len(source.header or sample[0][1]) == 1 and not source.delimiter:
        delimiter = _NO_DELIMITER  # in one column, a spreadsheet quotes only its own delimiter
    dialect: dict[str, Any] = {"delimiter": delimiter, "strict": True}
    header = sample[0][1] if sample else []
    spaced = len(header) > 1 and not header[0].startswith(" ") and all(cell.startswith(" ") for cell in header[1:])
    if spaced and not source.header and all(_spaced(cells, delimiter) for _, cells in sample[1:]):
        notices.note(f"{name}: spaces after the delimiter are not read as text.")
        dialect["skipinitialspace"] = True
    if delimiter in ("\t", _NO_DELIMITER) and not _parses(lines(**dialect)):
        notices.warn(f"{name}: its quotes do not enclose cells, so they are read as text and each line is a row.")
        dialect["quoting"] = csv.QUOTE_NONE
    yield from _rows(lines(**dialect), "line", name, source, notices)


def _spaced(cells: list[str], delimiter: str) -> bool:
    """Whether a row could have been typed with a space after each delimiter that no quote follows."""
    quoted = (delimiter, '"', "\n")
    return all(cell[:1] in ("", " ") or any(mark in cell for mark in quoted) for cell in cells[1:])


def _parses(lines: Iterator[Line]) -> bool:
    try:
        for _ in lines:
            pass
    except InputError:
        return False
    return True


def xlsx_rows(path: Path, name: str, source: Source, notices: Notices) -> Iterator[Row]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if "xl/workbook.xml" not in archive.namelist():
                raise InputError(f"{name} is an archive but not an xlsx workbook. Unpack it, or save it as xlsx.")
            check_expansion(name, path.stat().st_size, sum(entry.file_size for entry in archive.infolist()))
        with path.open("rb") as first, path.open("rb") as second:
            with warnings.catch_warnings(action="ignore"):  # about styles and extensions that play no part here
                values = openpyxl.load_workbook(first, read_only=True, data_only=True)
                formulas = openpyxl.load_workbook(second, read_only=True)
            title = _choose_sheet(values, formulas, name, source, notices)
            retyped: list[str] = []
            with suppress(GeneratorExit):  # a reader that stops early is warned too
                yield from _rows(_sheet_lines(values[title], formulas[title], retyped), "row", name, source, notices)
            if retyped:
                notices.warn(f"{name}: cells such as {retyped[0]} hold dates or times, which are read as 2024-01-31.")
    except InputError:
        raise
    except Exception as error:  # a damaged workbook fails anywhere in zipfile, the XML parser or openpyxl
        raise InputError(f"{name} is not a readable xlsx workbook ({first_line(error)}).") from None


def _choose_sheet(values: Any, formulas: Any, name: str, source: Source, notices: Notices) -> str:
    titles = [sheet.title for sheet in values.worksheets]
    if source.sheet:
        if source.sheet not in titles:
            raise InputError(f"{name} has no sheet {source.sheet!r}. Its sheets are: {', '.join(titles)}.")
        return source.sheet
    known = {}
    for title in titles:
        lines = (line for line in _sheet_lines(values[title], formulas[title], []) if _filled(line[1]))
        if values[title].sheet_state == "visible" and (top := list(itertools.islice(lines, HEADER_SEARCH))):
            known[title] = _find_header(top, source)[1]
    best = [title for title in known if min(known[title], 2) == min(max(known.values()), 2)] or titles[:1]
    if len(best) > 1 and (known[best[0]] or source.header):
        raise InputError(
            f"{name}: the sheets {', '.join(map(repr, best))} all hold data. Name one: `sheet` in data.sources, "
            "--sheet on the command line."
        )
    if len(known) > 1:
        notices.note(f"{name}: reading the sheet {best[0]!r} of {', '.join(map(repr, known))}.")
    return best[0]


def _sheet_lines(values: Any, formulas: Any, retyped: list[str]) -> Iterator[Line]:
    values.reset_dimensions()  # some writers state a wrong size, and rows beyond it would be lost
    formulas.reset_dimensions()
    for number, (cells, written) in enumerate(zip(values.iter_rows(), formulas.iter_rows(), strict=True), 1):
        yield number, [_cell_text(*both, retyped) for both in zip(cells, written, strict=True)]


def _cell_text(cell: Any, written: Any, retyped: list[str]) -> str:
    """A cell's text as the spreadsheet shows it. The first date or time cell's address is put in `retyped`."""
    value = cell.value
    if value is None:
        if written.data_type == "f" and cell.data_type not in ("s", "str"):
            return Unreadable(f"the formula {excerpt(written.value)} has no saved result; save it from a spreadsheet")
        return ""
    if cell.data_type == "e" and written.data_type == "f":
        return Unreadable(f"the formula {excerpt(written.value)} gives {value}; format the cell as text")
    if isinstance(value, str):
        return re.sub(r"(?:_x000D_|\r)+\n?", "\n", value)
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, int | float):
        return _number_text(value, cell.number_format)
    if not retyped:
        retyped.append(cell.coordinate)
    midnight = isinstance(value, datetime.datetime) and value.time() == datetime.time()
    return str(value.date() if midnight else value)


def _number_text(value: float, number_format: str) -> str:
    shown = re.fullmatch(r"(#,##)?(0+)(?:\.(0+))?(%?)", number_format or "")
    if not shown:
        return str(value) if isinstance(value, int) else f"{value:.15g}"
    grouped, digits, decimals, percent = (part or "" for part in shown.groups())
    width = len(digits) + (len(decimals) + 1 if decimals else 0)
    return f"{value * (100 if percent else 1):0{width}{',' if grouped else ''}.{len(decimals)}f}{percent}"
