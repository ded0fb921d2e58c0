"""The types that describe a source's files, whether local, in S3 or on the hub."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from ...errors import InputError


class Unreachable(InputError):
    """A server did not answer, so nothing is known about its files."""


@dataclass(frozen=True)
class DataFile:
    #: The file's name in messages and pins.
    name: str
    size: int
    #: Gives the content as a local file for the time of a `with` block.
    fetch: Callable[[], AbstractContextManager[Path]]
    held_out: bool = False
    #: A local file has a `path`. A remote one has a `version`, its store's content hash.
    path: Path | None = None
    version: str | None = None


@dataclass
class Listing:
    files: list[DataFile] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
