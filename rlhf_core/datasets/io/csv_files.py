"""Reads the rows of CSV and TSV files. Every cell is read as text."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from typing import Any, TextIO

from ...config.data import Source
from ...errors import InputError
from ..rows import Notices, RawRow
from .limits import MAX_ROW_CHARACTERS, ROW_TOO_LONG
from .tables import TableLine, find_header, table_rows, top_lines
from .text_files import bounded_lines

_DELIMITERS = ",;\t|"
#: Stands in for the delimiter of a table with one column. Text does not hold this character.
_NO_DELIMITER = "\x1f"
#: Excel's way to name the delimiter, on a first line of its own.
_DECLARED_DELIMITER = re.compile(r'"?sep=(.)"?\s*')


def csv_rows(file: TextIO, name: str, source: Source, notices: Notices, *, tabs_expected: bool) -> Iterator[RawRow]:
    """Yield the rows of a CSV or TSV file. The content decides its delimiter and quoting, unless the source does."""
    csv.field_size_limit(MAX_ROW_CHARACTERS)
    table = _CsvFile(file, name)
    delimiter = source.delimiter or table.declared_delimiter or _guess_delimiter(table, source, tabs_expected)
    dialect = _choose_dialect(table, delimiter, source, notices)
    yield from table_rows(table.lines(**dialect), "line", name, source, notices)


class _CsvFile:
    """A text file that can be parsed from its start again and again, in different dialects."""

    def __init__(self, file: TextIO, name: str) -> None:
        self.file = file
        self.name = name
        declaration = _DECLARED_DELIMITER.fullmatch(file.readline(16))
        self.declared_delimiter = declaration[1] if declaration else None

    def lines(self, **dialect: Any) -> Iterator[TableLine]:
        """Yield the file's lines. One with a line break inside quotes has the number on which it starts."""
        self.file.seek(0)
        reader = csv.reader(bounded_lines(self.file, self.name), **dialect)
        number = 1
        try:
            for cells in reader:
                is_declaration = number == 1 and self.declared_delimiter
                if not is_declaration:
                    yield number, cells
                number = reader.line_num + 1
        except csv.Error as error:
            cause = f"a quote is never closed, or text follows a closing quote ({error}). Quotes in a cell are doubled"
            if "limit" in str(error):  # the csv module has one type for all its errors
                cause = ROW_TOO_LONG
            raise InputError(f"{self.name}, line {number}: {cause}.") from None

    def parses(self, **dialect: Any) -> bool:
        """Check that the whole file can be read in a dialect."""
        try:
            for _ in self.lines(**dialect):
                pass
        except InputError:
            return False
        return True


def _guess_delimiter(table: _CsvFile, source: Source, tabs_expected: bool) -> str:
    """Return the delimiter that gives the most known column names, and then the most lines of one width."""

    def score(delimiter: str) -> tuple[int, int]:
        top = top_lines(table.lines(delimiter=delimiter))
        lines_by_width = Counter(len(cells) for _, cells in top if len(cells) > 1)
        if source.header:
            return lines_by_width[len(source.header)], 0
        return find_header(top, source).known_names, max(lines_by_width.values(), default=0)

    candidates = _DELIMITERS
    if tabs_expected:
        candidates = "\t" + candidates  # of equal scores, the first wins
    return max(candidates, key=score)


def _choose_dialect(table: _CsvFile, delimiter: str, source: Source, notices: Notices) -> dict[str, Any]:
    """Return the arguments for `csv.reader`, and tell the user of those that are unusual."""
    sample = top_lines(table.lines(delimiter=delimiter))
    if not source.header:
        sample = sample[find_header(sample, source).position :]
    sample_cells = [cells for _, cells in sample]

    has_one_column = bool(sample_cells) and len(source.header or sample_cells[0]) == 1
    if has_one_column and not source.delimiter:
        delimiter = _NO_DELIMITER  # in one column, a spreadsheet quotes only its own delimiter
    dialect: dict[str, Any] = {"delimiter": delimiter, "strict": True}

    if sample_cells and not source.header and _has_spaces_after_delimiters(sample_cells, delimiter):
        notices.note(f"{table.name}: spaces after the delimiter are not read as text.")
        dialect["skipinitialspace"] = True
    if delimiter in ("\t", _NO_DELIMITER) and not table.parses(**dialect):
        notices.warn(f"{table.name}: its quotes do not enclose cells, so they are read as text and each line is a row.")
        dialect["quoting"] = csv.QUOTE_NONE
    return dialect


def _has_spaces_after_delimiters(lines: list[list[str]], delimiter: str) -> bool:
    """Whether a header and the lines below it could have been typed with a space after each delimiter."""
    header, *body = lines
    if len(header) < 2 or header[0].startswith(" "):
        return False
    if not all(cell.startswith(" ") for cell in header[1:]):
        return False

    for cells in body:
        for cell in cells[1:]:
            was_quoted = delimiter in cell or '"' in cell or "\n" in cell  # a quote may follow the delimiter at once
            if cell and not cell.startswith(" ") and not was_quoted:
                return False
    return True
