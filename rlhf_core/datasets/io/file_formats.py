"""Detects a local file's compression and format, and hands it to the reader for that format."""

import bz2
import gzip
import lzma
import tempfile
import zlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path, PurePath
from typing import Any, TextIO

from ...config.data import Source
from ...errors import InputError, first_line
from ..column_names import count_known_names, mapped_names
from ..rows import Notices, RawRow
from .csv_files import csv_rows
from .json_files import json_rows
from .limits import check_expansion
from .text_files import bounded_lines, open_text
from .xlsx_files import xlsx_rows

Opener = Callable[[Path], Any]

# The bytes with which each binary format starts.
_GZIP = b"\x1f\x8b"
_XZ = b"\xfd7zXZ"
_BZIP2 = tuple(b"BZh%d" % level for level in range(1, 10))
_ZSTANDARD = b"\x28\xb5\x2f\xfd"
_ZIP = b"PK\x03\x04"
_OLD_OFFICE = b"\xd0\xcf\x11\xe0"
_PARQUET_OR_ARROW = (b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")

_JSON_STARTS = ('{"', "[{", "[\n", "{\n")
_FORMATS = "JSON Lines, JSON, CSV, TSV, xlsx, Parquet, Arrow and plain text (.txt), each also as .gz"


def read_raw_rows(path: Path, name: str, source: Source, notices: Notices) -> Generator[RawRow, None, None]:
    """Yield a file's rows, decompressing it if need be. `name` is used in messages and supplies the suffix."""
    try:
        opener = _decompressing_opener(_first_bytes(path))
        if opener is None:
            yield from _uncompressed_rows(path, name, source, notices)
            return
        with tempfile.TemporaryDirectory(prefix="rlhf-") as folder:
            unpacked = Path(folder) / "unpacked"
            _unpack(opener, path, unpacked, name)
            yield from _uncompressed_rows(unpacked, name, source, notices)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror or first_line(error)}.") from None


def _first_bytes(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8)


def _decompressing_opener(first_bytes: bytes) -> Opener | None:
    if first_bytes.startswith(_GZIP):
        return gzip.open
    if first_bytes.startswith(_XZ):
        return lzma.open
    if first_bytes.startswith(_BZIP2):
        return bz2.open
    return None


def _unpack(opener: Opener, packed: Path, unpacked: Path, name: str) -> None:
    packed_size = packed.stat().st_size
    try:
        with opener(packed) as reader, unpacked.open("wb") as writer:
            while chunk := reader.read(2**22):
                writer.write(chunk)
                check_expansion(name, packed_size, writer.tell())
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise InputError(f"{name} is damaged or cut short ({first_line(error)}).") from None


def _uncompressed_rows(path: Path, name: str, source: Source, notices: Notices) -> Iterator[RawRow]:
    """Yield the rows of a binary format, which its first bytes show, or else of a text format."""
    first_bytes = _first_bytes(path)
    if not first_bytes:
        return
    if first_bytes.startswith(_ZIP):
        yield from xlsx_rows(path, name, source, notices)
    elif first_bytes.startswith(_PARQUET_OR_ARROW):
        from .arrow_files import arrow_rows

        yield from arrow_rows(path, name, first_bytes)
    elif first_bytes.startswith(_OLD_OFFICE):
        raise InputError(f"{name} is an old (.xls) or password-protected workbook. Save it as xlsx or CSV.")
    elif first_bytes.startswith(_ZSTANDARD):
        raise InputError(f"{name} is packed with Zstandard. Unpack it with `unzstd`.")
    else:
        with open_text(path, name, source.encoding, notices) as file:
            yield from _text_rows(file, name, source, notices)


def _text_rows(file: TextIO, name: str, source: Source, notices: Notices) -> Iterator[RawRow]:
    """Yield the rows of a text format, which the suffix, the settings or the start of the text shows."""
    suffix = _format_suffix(name)
    start = file.read(4096).lstrip()
    file.seek(0)
    if start.startswith("version https://git-lfs"):
        raise InputError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
    if suffix in (".parquet", ".arrow", ".xlsx"):
        raise InputError(f"{name} is not in the {suffix[1:]} format. If it is text, give it the right suffix.")

    if suffix in (".csv", ".tsv", ".tab") or source.delimiter or source.header:
        yield from csv_rows(file, name, source, notices, tabs_expected=suffix != ".csv")
    elif suffix in (".jsonl", ".ndjson", ".json") or start.startswith(_JSON_STARTS):
        yield from json_rows(file, name, notices, lines_expected=suffix != ".json")
    elif suffix == ".txt" and _starts_with_tabbed_header(start, source):
        yield from csv_rows(file, name, source, notices, tabs_expected=True)
    elif suffix == ".txt":
        for number, line in enumerate(bounded_lines(file, name), 1):
            if line.strip():
                yield RawRow(f"line {number}", {"text": line.rstrip("\n")})
    elif start:
        raise InputError(f"{name} is in no known format. The formats are {_FORMATS}.")


def _format_suffix(name: str) -> str:
    """Return the suffix that names a file's format: `.csv` for `a.CSV.gz`."""
    for suffix in reversed(PurePath(name.lower()).suffixes):
        if suffix not in (".gz", ".bz2", ".xz"):
            return suffix
    return ""


def _starts_with_tabbed_header(text: str, source: Source) -> bool:
    """Whether a .txt file is really a table, as when Excel saves one as "Unicode text"."""
    mapped = mapped_names(source.columns)
    first_lines = text.split("\n")[:5]
    return any("\t" in line and count_known_names(line.split("\t"), mapped) for line in first_lines)
