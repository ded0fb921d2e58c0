"""Reads the events in a file of judgements, also one that a kill or a power cut has damaged."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

from ..errors import InputError, require_format
from .events import FORMAT, AnyEvent, parse_event

#: A power cut leaves NULs where data was to be. They end a line as a line break does.
LINE = re.compile(rb"[^\0\r\n]+")
_START = b'{"format":'


def _event_in(text: bytes, name: str) -> AnyEvent | None:
    """Parse a line, or return None if it is no event. A later format is refused by name."""
    with suppress(ValueError):
        event = parse_event(text)
        if event.format == FORMAT:
            return event
    with suppress(ValueError, TypeError, KeyError):
        require_format(name, json.loads(text)["format"], FORMAT)
    return None


def _was_cut(line: bytes) -> bool:
    """Whether a write ended in the middle of this line, or the disk has lost a part of it."""
    start = line.partition(b"\0")[0][: len(_START)]
    return _START.startswith(start) and (b"\0" in line or not line.endswith(b"\n"))


def read_events(file: BinaryIO, name: str) -> Iterator[tuple[AnyEvent, int, int]]:
    """Yield each whole event from the file's position on, with the offsets of its start and its end."""
    offset = file.tell()
    for line in file:
        for part in LINE.finditer(line):
            if event := _event_in(part[0], name):
                yield event, offset + part.start(), offset + part.end()
            elif not _was_cut(line):
                raise InputError(
                    f"{name} holds a line that `rlhf` did not write. If the file is your own, move it out of that "
                    "folder and give it to `rlhf feedback add`."
                )
        offset += len(line)
