"""The append-only log of judgements. Each writer makes files of its own, and a line is never changed.

The log lies inside `.git`, the one place in a workspace that no checkout, clean-up or stash reaches. The folder
`data/raw/feedback` is a copy, which DVC versions. Anything new in the copy is merged into the log, and anything that
the copy loses is put back.

There are four locks:

- `writing` is held to change a file of the log.
- `adding` is held to write a whole new file. That can take long, so it must not hold `writing`.
- `copying` is held to change the copy, and while DVC reads it.
- `deciding` is held by a command that reads the judgements and then writes something that depends on them.
"""

import fcntl
import hashlib
import io
import os
import shutil
import subprocess
import uuid
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path

from ..datasets.io.split_names import is_data_file
from ..storage import journal
from .events import AnyEvent, now
from .lines import read_events

#: The copy of the log.
FOLDER = "data/raw/feedback"
#: An appender starts a new file beyond this size, since its file is copied whole after each line.
FULL_BYTES = 2**20


def log_folder(root: Path) -> Path:
    """Return the folder of the log. All worktrees of a repository share one."""
    if (root / ".git").is_dir():
        return root / ".git/rlhf/feedback"

    command = ["git", "rev-parse", "--git-common-dir", "--show-prefix"]
    result = subprocess.run(command, cwd=root, capture_output=True, text=True)
    if result.returncode:  # the workspace is in no repository
        return root / journal.FOLDER / "feedback/log"

    git_folder, prefix = result.stdout.splitlines()
    return (root / git_folder).resolve() / "rlhf" / prefix / "feedback"


def files_in(folder: Path) -> list[Path]:
    """List the files of judgements in the log's folder or in its copy."""
    return sorted(path for path in folder.glob("*") if is_data_file(path.name) and path.is_file())


@contextmanager
def _lock(root: Path, name: str, wait: bool = True) -> Iterator[None]:
    """Hold a lock. Without `wait`, a lock that is taken raises `BlockingIOError`.

    The lock's file lies with the log, where `git clean` cannot delete it while it is held.
    """
    folder = log_folder(root)
    folder.mkdir(parents=True, exist_ok=True)
    operation = fcntl.LOCK_EX
    if not wait:
        operation |= fcntl.LOCK_NB

    with (folder / f".{name}.lock").open("w") as file:
        fcntl.flock(file, operation)
        yield


def exclusive_update(root: Path) -> AbstractContextManager[None]:
    """Make other commands wait while this one reads the judgements and writes something that depends on them."""
    return _lock(root, "deciding")


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _append_durably(path: Path, chunks: Iterable[bytes]) -> None:
    """Append to a file, and return once it is all on the disk."""
    is_new = not path.exists()
    with path.open("ab") as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())

    if is_new:
        for folder in path.parents[:3]:
            _sync_folder(folder)


def _create_atomically(path: Path, chunks: Iterable[bytes], lock: str = "writing") -> None:
    """Write a file of the log so that it appears whole or not at all. The caller holds `lock`."""
    partial = path.with_name(f".{lock}.partial")
    partial.unlink(missing_ok=True)
    try:
        _append_durably(partial, chunks)
        partial.rename(path)
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _encode(event: AnyEvent) -> bytes:
    return event.model_dump_json(exclude_none=True).encode() + b"\n"


def _today() -> str:
    return now()[:10]


def _new_file_path(root: Path) -> Path:
    return log_folder(root) / f"{_today()}-{uuid.uuid4().hex[:12]}.jsonl"


def _read_or_empty(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def _is_exact_copy(copy: Path, original: Path) -> bool:
    """Return whether both files exist, with the same size and the same time of modification."""
    try:
        copy_status = copy.stat()
        original_status = original.stat()
    except FileNotFoundError:
        return False
    return copy_status.st_size == original_status.st_size and copy_status.st_mtime_ns == original_status.st_mtime_ns


def _merge(folder: Path, name: str, content: bytes) -> None:
    """Merge another version of a file into the log in `folder`. The caller holds the lock `writing`."""
    path = folder / name
    logged = _read_or_empty(path)
    if logged.startswith(content):
        return

    # Every line is read, so that a file which `rlhf` did not write is refused.
    event_count = sum(1 for _ in read_events(io.BytesIO(content), f"{FOLDER}/{name}"))
    if not event_count:
        return

    if not logged:
        _create_atomically(path, [content])
    elif content.startswith(logged):
        _append_durably(path, [content[len(logged) :]])
    else:
        # Neither version continues the other, so both are kept. An event that is in both counts once.
        content_hash = hashlib.sha256(content).hexdigest()[:12]
        variant = path.with_stem(f"{path.stem}-{content_hash}")
        if not variant.exists():
            _create_atomically(variant, [content])


def merge_file(root: Path, name: str, content: bytes) -> None:
    """Merge a file of judgements into the log. Raises `InputError` for any other kind of file."""
    with _lock(root, "writing"):
        _merge(log_folder(root), name, content.rstrip(b"\0"))


def _files_ahead_of_log(root: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each file in the copy that holds something that the log's file does not."""
    folder = log_folder(root)
    for copy in files_in(root / FOLDER):
        original = folder / copy.name
        if _is_exact_copy(copy, original):
            continue
        content = _read_or_empty(copy).rstrip(b"\0")
        if not _read_or_empty(original).startswith(content):
            yield copy.name, content


def merge_copy(root: Path) -> None:
    """Merge into the log whatever was pulled or copied into `data/raw/feedback`."""
    for name, content in _files_ahead_of_log(root):
        merge_file(root, name, content)


def _update_copy(root: Path) -> None:
    """Give the copy and the log the same content. The caller holds the lock `writing`."""
    raw_data = (root / FOLDER).parent
    if not raw_data.exists():  # a clone that has not pulled its data must not look as if it had
        return

    folder = log_folder(root)
    for name, content in _files_ahead_of_log(root):
        _merge(folder, name, content)

    for original in files_in(folder):
        copy = root / FOLDER / original.name
        if _is_exact_copy(copy, original):
            continue
        copy.parent.mkdir(exist_ok=True)
        # The old file may be a link into DVC's cache, so it is replaced, and not written to.
        partial = copy.with_name(".partial")
        partial.unlink(missing_ok=True)
        shutil.copy2(original, partial)
        partial.replace(copy)


@contextmanager
def frozen_copy(root: Path) -> Iterator[None]:
    """Bring `data/raw/feedback` up to date, and freeze it during the block.

    A file that changed while DVC read it would corrupt DVC's cache.
    """
    with _lock(root, "copying"):
        with _lock(root, "writing"):
            _update_copy(root)
        yield


def _try_to_update_copy(root: Path) -> None:
    """Update the copy, unless DVC is reading it or it cannot be written. The next write or run then does it."""
    with suppress(OSError), _lock(root, "copying", wait=False), _lock(root, "writing"):
        _update_copy(root)


def write_all(root: Path, events: Iterable[AnyEvent]) -> None:
    """Store all of the events in a new file, or none of them. Labellers can go on meanwhile, however long it takes."""
    with _lock(root, "adding"):
        lines = (_encode(event) for event in events)
        _create_atomically(_new_file_path(root), lines, lock="adding")
    _try_to_update_copy(root)


class Appender:
    """Stores events one by one. It starts a new file each day, so that a round versions only what is new."""

    def __init__(self, root: Path) -> None:
        self.root = root
        #: The file that was last written to, and its size after that write.
        self._last_path: Path | None = None
        self._last_size = 0

    def _current_file(self) -> Path:
        """Return the last file, or a new one if that is not today's, is full, or was left by a failed write."""
        path = self._last_path
        if path is not None:
            is_untouched = path.exists() and path.stat().st_size == self._last_size
            if is_untouched and self._last_size < FULL_BYTES and path.name.startswith(_today()):
                return path
        return _new_file_path(self.root)

    def append(self, event: AnyEvent) -> None:
        """Store one event, and return once it is on the disk."""
        with _lock(self.root, "writing"):
            path = self._current_file()
            _append_durably(path, [_encode(event)])
            self._last_size = path.stat().st_size
            self._last_path = path
        _try_to_update_copy(self.root)
