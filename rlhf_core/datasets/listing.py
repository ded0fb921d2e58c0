"""The files that a source stands for, wherever they are kept."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from ..config.data import Source
from ..errors import InputError


class Unreachable(InputError):
    """A server did not answer, so nothing is known about its files."""


@dataclass(frozen=True)
class DataFile:
    #: What messages and pins call it.
    name: str
    size: int
    #: Gives the content as a local file for the time of a `with` block.
    fetch: Callable[[], AbstractContextManager[Path]]
    held_out: bool = False
    #: Of a local file. A remote one has its store's content hash instead.
    path: Path | None = None
    version: str | None = None


@dataclass
class Listing:
    files: list[DataFile] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def unread_note(source: Source, splits: list[str]) -> list[str]:
    return [f"{source.path}: not reading the split {split}; `held_out_split` would hold it out." for split in splits]
