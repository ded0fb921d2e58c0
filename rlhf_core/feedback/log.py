"""The log of judgements, which only grows. Each writer makes files of its own, and a line is never changed.

The log lies inside `.git`, the one place in a workspace that no checkout, clean-up or stash reaches. The folder
`data/raw/feedback` is a copy, which DVC versions. What turns up in the copy joins the log, and what the copy loses is
put back.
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

from ..datasets.io.split_names import is_data
from ..storage import journal
from .events import AnyEvent, now
from .lines import read_events

FOLDER = "data/raw/feedback"
#: An appender starts a new file beyond this size, since its file is copied whole after each line.
FULL_BYTES = 2**20


def log_folder(root: Path) -> Path:
    """Return the folder of the log. All worktrees of a repository share one."""
    if (root / ".git").is_dir():
        return root / ".git/rlhf/feedback"
    command = ["git", "rev-parse", "--git-common-dir", "--show-prefix"]
    asked = subprocess.run(command, cwd=root, capture_output=True, text=True)
    if asked.returncode:  # a workspace that is in no repository
        return root / journal.FOLDER / "feedback/log"
    git_folder, prefix = asked.stdout.splitlines()
    return (root / git_folder).resolve() / "rlhf" / prefix / "feedback"


def files_in(folder: Path) -> list[Path]:
    """List the files of judgements in the log's folder or in its copy."""
    return sorted(path for path in folder.glob("*") if is_data(path.name) and path.is_file())


@contextmanager
def _lock(root: Path, name: str, wait: bool = True) -> Iterator[None]:
    """Hold a lock. Without `wait`, one that is taken raises `BlockingIOError`.

    Its file lies with the log, where `git clean` cannot take it from its holder.
    """
    folder = log_folder(root)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / f".{name}.lock").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
        yield


def one_at_a_time(root: Path) -> AbstractContextManager[None]:
    """Hold other commands up while this one reads what stands, decides by that, and writes."""
    return _lock(root, "deciding")


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _append(path: Path, chunks: Iterable[bytes]) -> None:
    """Append to a file, and return once the disk has it all."""
    is_new = not path.exists()
    with path.open("ab") as file:
        file.writelines(chunks)
        file.flush()
        os.fsync(file.fileno())
    if is_new:
        for folder in path.parents[:3]:
            _sync_folder(folder)


def _create(path: Path, chunks: Iterable[bytes], lock: str = "writing") -> None:
    """Write a file of the log that appears whole or not at all. The caller holds `lock`."""
    partial = path.with_name(f".{lock}.partial")
    partial.unlink(missing_ok=True)
    try:
        _append(partial, chunks)
        partial.rename(path)
    finally:
        partial.unlink(missing_ok=True)
    _sync_folder(path.parent)


def _line(event: AnyEvent) -> bytes:
    return event.model_dump_json(exclude_none=True).encode() + b"\n"


def _new_file(root: Path) -> Path:
    return log_folder(root) / f"{now()[:10]}-{uuid.uuid4().hex[:12]}.jsonl"


def _content(path: Path) -> bytes:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return b""


def _is_copy(copy: Path, original: Path) -> bool:
    """Whether a file is still as it was copied, by its size and its time."""
    try:
        one, other = copy.stat(), original.stat()
    except FileNotFoundError:
        return False
    return (one.st_size, one.st_mtime_ns) == (other.st_size, other.st_mtime_ns)


def _merge(folder: Path, name: str, content: bytes) -> None:
    """Add a version of a file to the log in `folder`. The caller holds the writers' lock."""
    path = folder / name
    kept = _content(path)
    if kept.startswith(content):
        return
    events = sum(1 for _ in read_events(io.BytesIO(content), f"{FOLDER}/{name}"))
    if not events:
        return
    if not kept:
        _create(path, [content])
    elif content.startswith(kept):
        _append(path, [content[len(kept) :]])
    else:  # Neither continues the other, so both are kept. An event that is in both counts once.
        variant = path.with_stem(f"{path.stem}-{hashlib.sha256(content).hexdigest()[:12]}")
        if not variant.exists():
            _create(variant, [content])


def merge_file(root: Path, name: str, content: bytes) -> None:
    """Add to the log what it lacks of a file of judgements. Raises `InputError` for any other file."""
    with _lock(root, "writing"):
        _merge(log_folder(root), name, content.rstrip(b"\0"))


def _news_in_copy(root: Path) -> Iterator[tuple[str, bytes]]:
    """Yield the name and the content of each file in `data/raw/feedback` that has more than the log."""
    folder = log_folder(root)
    for copy in files_in(root / FOLDER):
        if not _is_copy(copy, folder / copy.name):
            content = _content(copy).rstrip(b"\0")
            if not _content(folder / copy.name).startswith(content):
                yield copy.name, content


def merge_copy(root: Path) -> None:
    """Add to the log what was pulled or copied into `data/raw/feedback`."""
    for name, content in _news_in_copy(root):
        merge_file(root, name, content)


def _complete_copy(root: Path) -> None:
    """Make `data/raw/feedback` and the log hold the same. The caller holds the writers' lock."""
    if not (root / FOLDER).parent.exists():  # a clone that has not pulled its data must not seem to have
        return
    folder = log_folder(root)
    for name, content in _news_in_copy(root):
        _merge(folder, name, content)
    for original in files_in(folder):
        copy = root / FOLDER / original.name
        if not _is_copy(copy, original):
            copy.parent.mkdir(exist_ok=True)
            # The old file may be a link into DVC's cache, so it is replaced, and not written to.
            partial = copy.with_name(".partial")
            partial.unlink(missing_ok=True)
            shutil.copy2(original, partial)
            partial.replace(copy)


@contextmanager
def whole_copy(root: Path) -> Iterator[None]:
    """Complete `data/raw/feedback`, and keep it as it is. DVC's cache is spoilt by a file that changes meanwhile."""
    with _lock(root, "copying"):
        with _lock(root, "writing"):
            _complete_copy(root)
        yield


def _try_to_copy(root: Path) -> None:
    """Complete the copy, unless DVC is reading it or it cannot be written. The next write or run then does."""
    with suppress(OSError), _lock(root, "copying", wait=False), _lock(root, "writing"):
        _complete_copy(root)


def write_all(root: Path, events: Iterable[AnyEvent]) -> None:
    """Store all of the events in a new file, or none of them. That holds no labeller up, however long it takes."""
    with _lock(root, "adding"):
        _create(_new_file(root), map(_line, events), "adding")
    _try_to_copy(root)


class Appender:
    """Stores events one by one. It starts a new file each day, so that a round versions only what is new."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._left: tuple[Path, int] | None = None

    def _own_file(self) -> Path:
        """Return today's file, unless it is full, or a write to it has failed half way."""
        if self._left:
            path, size = self._left
            is_untouched = path.exists() and path.stat().st_size == size
            if is_untouched and size < FULL_BYTES and path.name.startswith(now()[:10]):
                return path
        return _new_file(self.root)

    def append(self, event: AnyEvent) -> None:
        with _lock(self.root, "writing"):
            path = self._own_file()
            _append(path, [_line(event)])
            self._left = (path, path.stat().st_size)
        _try_to_copy(self.root)
