"""Writing to `data/raw/feedback`. Each writer makes files of its own, and a line is never changed once it is there."""

import math
import os
import uuid
from collections.abc import Iterable
from contextlib import AbstractContextManager
from pathlib import Path

from ..storage.journal import workspace_lock
from .events import AnyEvent, now

FOLDER = "data/raw/feedback"


def no_writing(root: Path) -> AbstractContextManager[None]:
    """Hold the writers up. DVC would spoil its cache with a file that grows while it is copied."""
    return workspace_lock(root, "feedback", wait=math.inf)


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _write(path: Path, events: Iterable[AnyEvent]) -> None:
    """Append the events, and return once the disk has them."""
    path.parent.mkdir(parents=True, exist_ok=True)
    is_new = not path.exists()
    with path.open("a", encoding="utf-8") as file:
        file.writelines(event.model_dump_json(exclude_none=True) + "\n" for event in events)
        file.flush()
        os.fsync(file.fileno())
    if is_new:
        _sync_folder(path.parent)
        _sync_folder(path.parent.parent)


def _new_file(root: Path) -> Path:
    return root / FOLDER / f"{now()[:10]}-{uuid.uuid4().hex[:12]}.jsonl"


def write_all(root: Path, events: Iterable[AnyEvent]) -> None:
    """Store all of the events in a new file, or none of them."""
    path = _new_file(root)
    partial = path.with_name(f".{path.name}")
    with no_writing(root):
        try:
            _write(partial, events)
            partial.rename(path)
        finally:
            partial.unlink(missing_ok=True)
        _sync_folder(path.parent)


class Appender:
    """Stores events one by one. It starts a new file each day, so that a round versions only what is new."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._left: tuple[Path, os.stat_result] | None = None

    def _own_file(self) -> Path:
        """Today's file, unless it is not as it was left: a write failed half way, or DVC has put a link there."""
        if self._left:
            path, left = self._left
            found = path.lstat() if path.exists() else None
            is_untouched = found and (found.st_ino, found.st_size, found.st_nlink) == (left.st_ino, left.st_size, 1)
            if is_untouched and path.name.startswith(now()[:10]):
                return path
        return _new_file(self.root)

    def append(self, event: AnyEvent) -> None:
        with no_writing(self.root):
            path = self._own_file()
            _write(path, [event])
            self._left = (path, path.lstat())
