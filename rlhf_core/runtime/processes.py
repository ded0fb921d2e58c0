"""Ending the processes that we started, by id."""

import ctypes
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil

PR_SET_CHILD_SUBREAPER = 36
_LIBC = ctypes.CDLL(None)


def adopt_orphans() -> None:
    """Become the parent of each descendant whose own parent ends, even of one in another session. Needs Linux."""
    if sys.platform == "linux":
        _LIBC.prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def has_children() -> bool:
    """Whether this process has any child, alive or not. On Linux that takes one system call."""
    if sys.platform != "linux":
        return bool(descendants())
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def descendants(pid: int | None = None) -> list[psutil.Process]:
    try:
        return psutil.Process(pid).children(recursive=True)
    except psutil.NoSuchProcess:
        return []


def is_running(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def end_processes(processes: Sequence[psutil.Process], grace: float) -> None:
    """Give processes `grace` seconds to end by themselves, then kill them."""
    psutil.wait_procs([process for process in processes if is_running(process)], timeout=grace)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs([process for process in processes if is_running(process)], timeout=2)


@contextmanager
def ending_with_us(targets: Iterable[int], signal_name: str = "TERM", folder: str = "") -> Iterator[None]:
    """If this process is killed inside the block, the targets get the signal, and the folder is removed.

    A negative target is a process group. A shell waits on a pipe from us, which closes however we end.
    """
    script = "trap '' TERM HUP; read done && exit; signal=$1 folder=$2; shift 2"
    script += '; kill -s "$signal" -- "$@"; sleep 1; rm -rf -- "$folder"'
    with subprocess.Popen(
        ["sh", "-c", script, "sh", signal_name, folder, *map(str, targets)],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    ) as shell:
        try:
            yield
        finally:
            shell.communicate(b"\n")
