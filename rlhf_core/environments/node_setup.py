"""Prepares the parent process of episodes on a sampler's node: the user's files, and the signals that it ignores."""

import atexit
import shutil
import signal
import tempfile
from collections.abc import Mapping
from pathlib import Path

from ..runtime import signals

#: Whether a scheduler's notice to stop has reached this process.
has_had_notice = False


def outlive_notices() -> None:
    """Ignore a scheduler's notice to stop. It goes to every process, and the episodes in flight have to be saved."""
    signals.handle(signals.NOTICES, _note_notice)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.NOTICES)


def restore_default_signals() -> None:
    """Let a process that an episode forks be ended by a signal, as `multiprocessing` expects."""
    for number in signals.NOTICES:
        if signal.getsignal(number) is _note_notice:
            signal.signal(number, signal.SIG_DFL)


def _note_notice(*_: object) -> None:
    """Only note the signal. Unlike `SIG_IGN`, a handler is not passed on to the programs that an episode runs."""
    global has_had_notice
    has_had_notice = True


def copy_if_missing(root: Path, files: Mapping[Path, bytes]) -> Path | None:
    """Make sure that this node has the user's files. Return None if it has exactly these.

    Otherwise they are written under their full paths into a folder that is removed at exit, and that is returned.
    """
    if root.is_dir() and all(path.is_file() and path.read_bytes() == code for path, code in files.items()):
        return None

    copy = Path(tempfile.mkdtemp(prefix="rlhf-environment-"))
    atexit.register(shutil.rmtree, copy, ignore_errors=True)
    inside(copy, root).mkdir(parents=True, exist_ok=True)
    for path, code in files.items():
        target = inside(copy, path)
        target.parent.mkdir(parents=True, exist_ok=True)
        target.write_bytes(code)
        target.chmod(0o700)  # an agent's command may be a script
    return copy


def inside(copy: Path, path: Path) -> Path:
    """Return where a full path lies in the folder that `copy_if_missing` has made."""
    return copy / path.relative_to(path.anchor)
