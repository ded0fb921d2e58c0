"""Ending the processes that we started, by id."""

import subprocess
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress

import psutil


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
