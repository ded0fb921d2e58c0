"""Detects a local file's compression and format, and reads its rows."""

import bz2
import gzip
import lzma
import tempfile
import zlib
from collections.abc import Callable, Generator, Iterator
from pathlib import Path, PurePath
from typing import Any

from ...config.data import Source
from ...errors import InputError, first_line
from ..parse.columns import count_known, mapped_names
from ..rows import Notices, Row
from .json_files import json_rows
from .limits import check_expansion
from .table_files import csv_rows, xlsx_rows
from .text_files import bounded_lines, open_text

_PACKED: dict[bytes, Callable[[Path], Any]] = {b"\x1f\x8b": gzip.open, b"\xfd7zXZ": lzma.open}
_PACKED |= {b"BZh%d" % level: bz2.open for level in range(1, 10)}
_FORMATS = "JSON Lines, JSON, CSV, TSV, xlsx, Parquet, Arrow and plain text (.txt), each also as .gz"


def file_rows(path: Path, name: str, source: Source, notices: Notices) -> Generator[Row, None, None]:
    """Yield a file's rows, decompressing it if need be. `name` is used in messages and supplies the suffix."""
    try:
        unpack = next((opener for magic, opener in _PACKED.items() if _start(path).startswith(magic)), None)
        if unpack is None:
            yield from _plain_rows(path, name, source, notices)
            return
        with tempfile.TemporaryDirectory(prefix="rlhf-") as folder:
            plain = Path(folder) / "unpacked"
            _unpack(unpack, path, plain, name)
            yield from _plain_rows(plain, name, source, notices)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror or first_line(error)}.") from None


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(8)


def _unpack(opener: Callable[[Path], Any], packed: Path, plain: Path, name: str) -> None:
    size = packed.stat().st_size
    try:
        with opener(packed) as source, plain.open("wb") as target:
            while chunk := source.read(2**22):
                target.write(chunk)
                check_expansion(name, size, target.tell())
    except (EOFError, zlib.error, lzma.LZMAError, gzip.BadGzipFile) as error:
        raise InputError(f"{name} is damaged or cut short ({first_line(error)}).") from None


def _plain_rows(path: Path, name: str, source: Source, notices: Notices) -> Iterator[Row]:
    start = _start(path)
    suffixes = [suffix for suffix in PurePath(name.lower()).suffixes if suffix not in (".gz", ".bz2", ".xz")]
    suffix = suffixes[-1] if suffixes else ""
    if not start:
        return
    if start.startswith(b"PK\x03\x04"):
        yield from xlsx_rows(path, name, source, notices)
    elif start.startswith((b"PAR1", b"ARROW1", b"\xff\xff\xff\xff")):
        from .arrow_files import arrow_rows

        yield from arrow_rows(path, name, start)
    elif start.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(f"{name} is an old (.xls) or password-protected workbook. Save it as xlsx or CSV.")
    elif start.startswith(b"\x28\xb5\x2f\xfd"):
        raise InputError(f"{name} is packed with Zstandard. Unpack it with `unzstd`.")
    else:
        with open_text(path, name, source.encoding, notices) as file:
            opening = file.read(4096).lstrip()
            file.seek(0)
            if opening.startswith("version https://git-lfs"):
                raise InputError(f"{name} is a Git LFS pointer, not the data. Run `git lfs pull`.")
            if suffix in (".parquet", ".arrow", ".xlsx"):
                raise InputError(f"{name} is not in the {suffix[1:]} format. If it is text, give it the right suffix.")
            if suffix in (".csv", ".tsv", ".tab") or source.delimiter or source.header:
                yield from csv_rows(file, name, suffix != ".csv", source, notices)
            elif suffix in (".jsonl", ".ndjson", ".json") or opening.startswith(('{"', "[{", "[\n", "{\n")):
                yield from json_rows(file, name, suffix != ".json", notices)
            elif suffix == ".txt" and _is_table(opening, source):
                yield from csv_rows(file, name, True, source, notices)
            elif suffix == ".txt":
                lines = enumerate(bounded_lines(file, name), 1)
                yield from (Row(f"line {n}", {"text": line.rstrip("\n")}) for n, line in lines if line.strip())
            elif opening:
                raise InputError(f"{name} is in no known format. The formats are {_FORMATS}.")


def _is_table(opening: str, source: Source) -> bool:
    """Whether a .txt file starts with a tab-separated header, as when Excel saves a table as "Unicode text"."""
    mapped = mapped_names(source.columns)
    return any("\t" in line and count_known(line.split("\t"), mapped) for line in opening.split("\n")[:5])
