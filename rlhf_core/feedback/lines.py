"""Reads the events in one file of the log, even if a kill or a power cut has damaged it."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import BinaryIO

from ..errors import InputError, require_format
from .events import FORMAT, AnyEvent, parse_event

#: A power cut leaves NULs where data was to be. They end a line as a line break does.
LINE = re.compile(rb"[^\0\r\n]+")
_EVENT_START = b'{"format":'


def _parse_line(text: bytes, file_name: str) -> AnyEvent | None:
    """Parse a line, or return None if it is not an event. Raises `InputError` for an event of a newer format."""
    with suppress(ValueError):
        event = parse_event(text)
        if event.format == FORMAT:
            return event

    with suppress(ValueError, TypeError, KeyError):
        require_format(file_name, json.loads(text)["format"], FORMAT)
    return None


def _is_damaged_event(line: bytes) -> bool:
    """Return whether a line began as an event, and a write ended within it or the disk has lost a part of it."""
    before_damage = line.partition(b"\0")[0]
    begins_as_event = _EVENT_START.startswith(before_damage[: len(_EVENT_START)])
    is_incomplete = b"\0" in line or not line.endswith(b"\n")
    return begins_as_event and is_incomplete


def read_events(file: BinaryIO, name: str) -> Iterator[tuple[AnyEvent, int, int]]:
    """Yield each whole event from the file's position on, with the offsets of its start and its end."""
    offset = file.tell()
    for line in file:
        for part in LINE.finditer(line):
            event = _parse_line(part[0], name)
            if event:
                yield event, offset + part.start(), offset + part.end()
            elif not _is_damaged_event(line):
                raise InputError(
                    f"{name} holds a line that `rlhf` did not write. If the file is your own, move it out of that "
                    "folder and give it to `rlhf feedback add`."
                )
        offset += len(line)
