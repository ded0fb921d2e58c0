"""Finds and ends the processes that we started."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil

PR_SET_CHILD_SUBREAPER = 36
_LIBC = ctypes.CDLL(None)

#: Waits for a line on stdin. If stdin closes without one, it signals the targets and removes the folder.
_WATCHER_SCRIPT = (
    "trap '' TERM HUP; read done && exit; signal=$1 folder=$2; shift 2; "
    'kill -s "$signal" -- "$@"; sleep 1; rm -rf -- "$folder"'
)


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent ends, even of one in another session. Needs Linux."""
    if sys.platform == "linux":
        _LIBC.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def has_children() -> bool:
    """Return whether this process has any child, alive or not. On Linux that takes one system call."""
    if sys.platform != "linux":
        return bool(descendants())
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def descendants(pid: int | None = None) -> list[psutil.Process]:
    """Return all processes below `pid`, or below this process. A process that is gone has none."""
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def is_running(process: psutil.Process) -> bool:
    """Return whether a process exists and is not a zombie."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def _wait_for_exit(processes: Sequence[psutil.Process], seconds: float) -> None:
    running = [process for process in processes if is_running(process)]
    psutil.wait_procs(running, timeout=seconds)


def end_processes(processes: Sequence[psutil.Process], grace: float) -> None:
    """Give processes `grace` seconds to end by themselves, then kill them."""
    _wait_for_exit(processes, grace)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    _wait_for_exit(processes, seconds=2)


@contextmanager
def signal_if_killed(targets: Iterable[int], signal_name: str = "TERM", folder: str = "") -> Iterator[None]:
    """Signal the target pids and remove the folder if this process is killed inside the block.

    A negative target is a process group. A shell does the work. It waits on our pipe, which closes however we end.
    """
    pids = [str(target) for target in targets]
    with subprocess.Popen(
        ["sh", "-c", _WATCHER_SCRIPT, "sh", signal_name, folder, *pids],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as shell:
        try:
            yield
        finally:
            shell.communicate(b"\n")
