"""Finds the header of a table and turns its lines into rows. The readers of CSV and xlsx files share this."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Literal, NamedTuple

from ...config.data import Source
from ...errors import InputError
from ..column_names import count_known_names, mapped_names
from ..rows import BadRow, Notices, RawRow, UnreadableCell, excerpt

#: A line of a table: its number in the file, and the text of its cells.
TableLine = tuple[int, list[str]]
#: What messages call a line: "line" in a CSV file, "row" in a spreadsheet.
LineWord = Literal["line", "row"]

#: The header is looked for in this many lines that are not empty.
HEADER_SEARCH = 20
_BLANK_CHARACTERS = " \t\n\x1a\xa0\ufeff"
_END_OF_TABLE: TableLine = (0, [])
_FIGURE = re.compile(r"[\W\d]+")
_WORD_FOR_TOTAL = re.compile(r"\s*(grand |sub)?(totals?|sum):?\s*", re.IGNORECASE)


class HeaderGuess(NamedTuple):
    """The line that is most likely a table's header."""

    #: Its index among the top lines.
    position: int
    #: How many of its cells are known or mapped column names.
    known_names: int


def top_lines(lines: Iterable[TableLine]) -> list[TableLine]:
    """Read the lines in which a header is looked for: the first few that are not empty."""
    return list(itertools.islice(_without_empty(lines), HEADER_SEARCH))


def find_header(top: list[TableLine], source: Source) -> HeaderGuess:
    """Pick the line with the most known column names, or else the first that has several cells."""
    mapped = mapped_names(source.columns)
    best = HeaderGuess(0, 0)
    widest_above = 0
    for position, (_, cells) in enumerate(top):
        known_names = count_known_names(cells, mapped)
        width = _count_filled(cells)
        # Only a title may stand above a header. It is narrower than the header, or has two cells at most.
        only_title_above = widest_above < max(width, 3)
        if known_names > best.known_names and only_title_above:
            best = HeaderGuess(position, known_names)
        widest_above = max(widest_above, width)
    if best.known_names:
        return best

    for position, (_, cells) in enumerate(top):
        if _count_filled(cells) > 1:
            return HeaderGuess(position, 0)
    return HeaderGuess(0, 0)


def table_rows(
    lines: Iterator[TableLine], line_word: LineWord, name: str, source: Source, notices: Notices
) -> Iterator[RawRow]:
    """Yield a row for each line of data below the header."""
    top = top_lines(lines)
    if not top:
        return
    header = list(source.header)
    if not header:
        header, top = _take_header(top, line_word, name, source, notices)
    header = _tidy_names(header)
    keys = _column_keys(header, name, source)

    is_csv = line_word == "line"
    missing_cell = None if is_csv else ""  # a spreadsheet does not store the empty cells at the end of a row
    body = itertools.chain(top, _without_empty(lines), [_END_OF_TABLE])
    for (number, cells), next_line in itertools.pairwise(body):
        place = f"{line_word} {number}"
        if len(keys) > 1 and _tidy_names(cells) == header:
            notices.note(f"{name}, {place}: the header again, which is not read as a row.")
        elif is_csv and cells == ["```"]:
            notices.note(f"{name}, {place}: the end of a Markdown fence, which is not read as a row.")
        elif next_line is _END_OF_TABLE and len(keys) > 1 and _is_totals(cells):
            notices.note(f"{name}, {place}: a row of totals, which is not read as a row.")
        elif is_csv and _count_filled(cells[len(keys) :]):
            problem = f"{len(cells)} cells under {len(keys)} column names. Text with the delimiter in it needs quotes"
            yield RawRow(place, BadRow(problem))
        else:
            values = dict(itertools.zip_longest(keys, cells[: len(keys)], fillvalue=missing_cell))
            yield RawRow(place, values, cells=True)


def _take_header(
    top: list[TableLine], line_word: LineWord, name: str, source: Source, notices: Notices
) -> tuple[list[str], list[TableLine]]:
    """Return the header's cells, and the top lines that are below it."""
    guess = find_header(top, source)
    number, header = top[guess.position]
    if not guess.known_names and any(len(cell) > 60 or "\n" in cell for cell in header):
        first_cells = ", ".join(excerpt(cell, 30) for cell in header[:8])
        raise InputError(
            f"{name}, {line_word} {number}: this looks like data, not like column names: {first_cells}. Name the "
            f"{len(header)} columns of a file without a header row: `header` in data.sources, --header on the "
            "command line."
        )
    if guess.position:
        notices.note(f"{name}: the header is on {line_word} {number}; what is above it is not read.")
    return header, top[guess.position + 1 :]


def _column_keys(header: list[str], name: str, source: Source) -> list[str]:
    """Return a distinct key for each column. One without a name, or with an earlier one's, is called `column N`."""
    mapped = mapped_names(source.columns)
    for cell, count in Counter(header).items():
        if cell and count > 1 and count_known_names([cell], mapped):
            raise InputError(f"{name}: {count} columns are named {cell!r}. Rename or remove all but one.")

    keys = []
    for index, cell in enumerate(header):
        if cell and header.index(cell) == index:
            keys.append(cell)
        else:
            keys.append(f"column {index + 1}")
    return keys


def _tidy_names(cells: list[str]) -> list[str]:
    return [cell.replace("\ufeff", "").strip() for cell in cells]


def _count_filled(cells: list[str]) -> int:
    return len([cell for cell in cells if cell.strip(_BLANK_CHARACTERS)])


def _without_empty(lines: Iterable[TableLine]) -> Iterator[TableLine]:
    return ((number, cells) for number, cells in lines if _count_filled(cells))


def _is_totals(cells: list[str]) -> bool:
    """Whether a line holds a word such as `Total`, and after it only figures."""
    first, *rest = [cell for cell in cells if cell.strip()]
    if not _WORD_FOR_TOTAL.fullmatch(first):
        return False
    return all(isinstance(cell, UnreadableCell) or _FIGURE.fullmatch(cell) for cell in rest)
