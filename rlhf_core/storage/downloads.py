"""Keeps a node's downloads of models from filling its disk. Each experiment and each cell of a sweep adds some."""

import fcntl
import os
import shutil
from contextlib import suppress
from pathlib import Path

#: Each process that has fetched a folder holds a shared lock on this file in it, until the process ends.
_IN_USE = ".in-use"
#: The share of the disk that a download should leave free.
FREE_SHARE = 0.1

#: The open files on which this process holds those locks, by folder.
_held: dict[Path, int] = {}


def hold(folder: Path) -> None:
    """Create a download's folder if necessary, and keep `make_room` from emptying it while this process lives."""
    folder.mkdir(parents=True, exist_ok=True)
    descriptor = os.open(folder / _IN_USE, os.O_RDWR | os.O_CREAT, 0o644)
    fcntl.flock(descriptor, fcntl.LOCK_SH)
    os.utime(descriptor)
    if folder in _held:
        os.close(_held[folder])
    _held[folder] = descriptor


def _has_room(models: Path, needed_bytes: int) -> bool:
    disk = shutil.disk_usage(models)
    return disk.free - needed_bytes >= FREE_SHARE * disk.total


def make_room(models: Path, needed_bytes: int) -> None:
    """Empty the downloads in `models` that no process holds, the least recently used first, until there is room."""
    last_used = {}
    for marker in models.glob(f"*/{_IN_USE}"):
        with suppress(FileNotFoundError):
            last_used[marker] = marker.stat().st_mtime

    for marker in sorted(last_used, key=lambda marker: last_used[marker]):
        if _has_room(models, needed_bytes):
            return
        with suppress(OSError), marker.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            for path in marker.parent.iterdir():
                if path != marker:
                    path.unlink()
