"""Opening a text file in its encoding, and reading it in lines of bounded length."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO

import chardet

from ...errors import InputError
from ..rows import Notices
from .limits import MAX_ROW_CHARACTERS, ROW_TOO_LONG

#: The encodings that a byte-order mark shows, and the others that editors, Windows and spreadsheets save.
_MARKED = ["utf-8-sig", "utf-16", "utf-32"]
_UNMARKED = ["ascii", "utf-8", "utf-16-le", "utf-16-be"]
_LEGACY = [*(f"cp{n}" for n in (*range(1250, 1258), 874, 932, 949)), "gb18030", "big5hkscs", "euc_jis_2004"]
SAMPLE_BYTES = 2**24
_NAME_IT = "name the encoding: `encoding` in data.sources, --encoding on the command line"


def detect_encoding(sample: bytes) -> tuple[str, bool]:
    """Return the encoding that chardet finds, and whether chardet trusts it. ASCII counts as UTF-8."""
    candidates = [*_MARKED, *_UNMARKED, *_LEGACY]
    found = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=candidates, compat_names=False)
    codec = found["encoding"] or "ascii"
    return codec.replace("ascii", "utf-8"), found["confidence"] > chardet.MINIMUM_THRESHOLD


def open_text(path: Path, name: str, encoding: str | None, notices: Notices) -> TextIO:
    """Open a file, with every line ending read as `\\n`. All of it is known to decode before any row is used."""
    with path.open("rb") as file:
        sample = file.read(SAMPLE_BYTES) + file.readline(SAMPLE_BYTES)  # so that no character is cut in two
    codec, is_trusted = detect_encoding(sample)
    if encoding and codec not in _MARKED:
        codec = encoding
    elif codec in _LEGACY:
        where = f"{name}, line {_first_undecodable_line(path, 'utf-8')}"
        if any(map(_is_utf8_beyond_ascii, sample.splitlines())):
            raise InputError(f"{where}: not valid UTF-8, though other lines are. Mend that line, or {_NAME_IT}.")
        # English with a few accents gives chardet little to go by. Windows-1252 is its own choice for such text.
        if not is_trusted and codec != "cp1252":
            raise InputError(
                f"{where}: not UTF-8, and its encoding would be a guess ({codec}? cp1252?). Save the file as UTF-8, "
                f"or {_NAME_IT}."
            )
        notices.warn(f"{name} is not UTF-8 and is read as {codec}. If its text looks wrong, {_NAME_IT}.")
    if "\0" in (start := sample[:4096].decode(codec, errors="replace")):
        number = start.partition("\0")[0].count("\n") + 1
        raise InputError(f"{name}, line {number}: a NUL byte, so this is not a text file.")
    if line := _first_undecodable_line(path, codec):
        raise InputError(f"{name}, line {line}: not valid {codec.removesuffix('-sig')}. Save the file as UTF-8.")
    return path.open(encoding=codec)


def bounded_lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{name}, line {number}: {ROW_TOO_LONG}.")
        yield line


def _is_utf8_beyond_ascii(line: bytes) -> bool:
    return not line.isascii() and "\ufffd" not in line.decode(errors="replace")


def _first_undecodable_line(path: Path, codec: str) -> int | None:
    decoder, line = codecs.getincrementaldecoder(codec)(), 1
    with path.open("rb") as file:
        try:
            while chunk := file.read(2**20):
                line += decoder.decode(chunk).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return line + error.object[: error.start].count(b"\n")
        except UnicodeError:
            return line
    return None
