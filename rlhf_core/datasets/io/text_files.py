"""Opens a text file in its encoding, and reads it in lines of bounded length."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple, TextIO

import chardet

from ...errors import InputError
from ..rows import Notices
from .limits import MAX_ROW_CHARACTERS, ROW_TOO_LONG

#: How much of a file chardet is given.
SAMPLE_BYTES = 2**24

# The encodings that editors, Windows and spreadsheets save.
_WITH_BYTE_ORDER_MARK = ["utf-8-sig", "utf-16", "utf-32"]
_WITHOUT_BYTE_ORDER_MARK = ["ascii", "utf-8", "utf-16-le", "utf-16-be"]
_WINDOWS_CODE_PAGES = [f"cp{number}" for number in (*range(1250, 1258), 874, 932, 949)]
_LEGACY = [*_WINDOWS_CODE_PAGES, "gb18030", "big5hkscs", "euc_jis_2004"]

_NAME_IT = "name the encoding: `encoding` in data.sources, --encoding on the command line"


class DetectedEncoding(NamedTuple):
    """What chardet makes of some bytes."""

    codec: str
    #: Whether chardet's confidence is above chardet's own minimum.
    is_trusted: bool


def detect_encoding(sample: bytes) -> DetectedEncoding:
    """Return the encoding that chardet finds. ASCII counts as UTF-8."""
    candidates = _WITH_BYTE_ORDER_MARK + _WITHOUT_BYTE_ORDER_MARK + _LEGACY
    result = chardet.detect(sample, max_bytes=len(sample) + 1, include_encodings=candidates, compat_names=False)
    codec = result["encoding"]
    if codec is None or codec == "ascii":
        codec = "utf-8"
    return DetectedEncoding(codec, result["confidence"] > chardet.MINIMUM_THRESHOLD)


def open_text(path: Path, name: str, encoding: str | None, notices: Notices) -> TextIO:
    """Open a file, with every line ending read as `\\n`. All of it is known to decode before any row is used.

    A byte-order mark decides the encoding. Without one, `encoding` does, and without that, chardet.
    """
    with path.open("rb") as file:
        sample = file.read(SAMPLE_BYTES) + file.readline(SAMPLE_BYTES)  # so that no character is cut in two

    detected = detect_encoding(sample)
    codec = detected.codec
    if encoding and codec not in _WITH_BYTE_ORDER_MARK:
        codec = encoding
    elif codec in _LEGACY:
        _check_legacy_encoding(path, name, sample, detected)
        notices.warn(f"{name} is not UTF-8 and is read as {codec}. If its text looks wrong, {_NAME_IT}.")

    _check_is_text(path, name, sample, codec)
    return path.open(encoding=codec)


def bounded_lines(file: TextIO, name: str) -> Iterator[str]:
    """Yield a file's lines. Raises `InputError` at one that is longer than a row may be, without reading it all."""
    number = 0
    while line := file.readline(MAX_ROW_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{name}, line {number}: {ROW_TOO_LONG}.")
        yield line


def _check_legacy_encoding(path: Path, name: str, sample: bytes, detected: DetectedEncoding) -> None:
    """Raise `InputError` if reading a file in the legacy encoding that chardet found would likely garble it."""
    where = f"{name}, line {_first_undecodable_line(path, 'utf-8')}"
    if any(_is_utf8_beyond_ascii(line) for line in sample.splitlines()):
        raise InputError(f"{where}: not valid UTF-8, though other lines are. Mend that line, or {_NAME_IT}.")

    # Below its minimum, chardet takes short French or Italian text for Cyrillic. But English with a few accents never
    # reaches the minimum, and Windows-1252 is chardet's own choice for such text.
    if not detected.is_trusted and detected.codec != "cp1252":
        raise InputError(
            f"{where}: not UTF-8, and its encoding would be a guess ({detected.codec}? cp1252?). Save the file as "
            f"UTF-8, or {_NAME_IT}."
        )


def _check_is_text(path: Path, name: str, sample: bytes, codec: str) -> None:
    """Raise `InputError` if a file is binary, or if any of it does not decode."""
    start = sample[:4096].decode(codec, errors="replace")
    if "\0" in start:
        number = start.partition("\0")[0].count("\n") + 1
        raise InputError(f"{name}, line {number}: a NUL byte, so this is not a text file.")

    bad_line = _first_undecodable_line(path, codec)
    if bad_line:
        raise InputError(f"{name}, line {bad_line}: not valid {codec.removesuffix('-sig')}. Save the file as UTF-8.")


def _is_utf8_beyond_ascii(line: bytes) -> bool:
    return not line.isascii() and "\ufffd" not in line.decode(errors="replace")


def _first_undecodable_line(path: Path, codec: str) -> int | None:
    decoder = codecs.getincrementaldecoder(codec)()
    number = 1
    with path.open("rb") as file:
        try:
            while chunk := file.read(2**20):
                number += decoder.decode(chunk).count("\n")
            decoder.decode(b"", final=True)
        except UnicodeDecodeError as error:
            return number + error.object[: error.start].count(b"\n")
        except UnicodeError:
            return number
    return None
