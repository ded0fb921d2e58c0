"""Opening a text file in its encoding, and reading it in lines of bounded length."""

import codecs
from collections.abc import Iterator
from pathlib import Path
from typing import Any, TextIO

import chardet

from ..errors import InputError
from .limits import MAX_ROW_CHARACTERS, ROW_TOO_LONG
from .rows import Notices

#: The encodings that a byte-order mark shows, and the others that editors, Windows and spreadsheets save.
_MARKED = ["utf-8-sig", "utf-16", "utf-32"]
_UNMARKED = ["ascii", "utf-8", "utf-16-le", "utf-16-be"]
_LEGACY = [*(f"cp{n}" for n in (*range(1250, 1258), 874, 932, 949)), "gb18030", "big5hkscs", "euc_jis_2004"]
SAMPLE_BYTES = 2**24


def detect_encoding(sample: bytes) -> tuple[str, bool]:
    """Return the likeliest encoding, and whether it is more than a guess. Windows-1252 wins unless it is far behind."""
    options: dict[str, Any] = {"include_encodings": [*_MARKED, *_UNMARKED, *_LEGACY], "compat_names": False}
    guesses = chardet.detect_all(sample, ignore_threshold=True, max_bytes=len(sample) + 1, **options)
    best, confidence = guesses[0]["encoding"], guesses[0]["confidence"]
    if best not in _LEGACY:
        return best if best and best != "ascii" else "utf-8", True
    if any(guess["encoding"] == "cp1252" and 10 * guess["confidence"] > confidence for guess in guesses):
        return "cp1252", True
    return str(best), confidence > 0.15 and len(sample) > 100


def open_text(path: Path, name: str, encoding: str | None, notices: Notices) -> TextIO:
    """Open a file, with every line ending read as `\\n`. All of it is known to decode before any row is used."""
    with path.open("rb") as file:
        sample = file.read(SAMPLE_BYTES) + file.readline(SAMPLE_BYTES)  # so that no character is cut in two
    codec, is_sure = detect_encoding(sample)
    if encoding and codec not in _MARKED:
        codec = encoding
    elif codec in _LEGACY:
        as_utf8 = sample.decode(errors="replace")
        line = _first_undecodable_line(path, "utf-8")
        if 2 * as_utf8.count("\ufffd") <= len(as_utf8) - len(as_utf8.encode("ascii", "ignore")):
            raise InputError(f"{name}, line {line}: not valid UTF-8, though other lines are. Mend or remove that line.")
        if not is_sure:
            raise InputError(
                f"{name}, line {line}: not UTF-8, and its encoding would be a guess ({codec}?). Save the file as "
                "UTF-8, or name the encoding: `encoding` in data.sources, --encoding on the command line."
            )
        notices.warn(f"{name} is not UTF-8 and is read as {codec}. If its text looks wrong, set `encoding`.")
    if "\0" in (start := sample[:4096].decode(codec, errors="replace")):
        line = start.partition("\0")[0].count("\n") + 1
        raise InputError(f"{name}, line {line}: a NUL byte, so this is not a text file.")
    if line := _first_undecodable_line(path, codec):
        raise InputError(f"{name}, line {line}: not valid {codec.removesuffix('-sig')}. Save the file as UTF-8.")
    return path.open(encoding=codec)


def bounded_lines(file: TextIO, name: str) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARACTERS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARACTERS:
            raise InputError(f"{name}, line {number}: {ROW_TOO_LONG}.")
        yield line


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
