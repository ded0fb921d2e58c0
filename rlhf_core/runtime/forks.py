"""Short-lived forks of an isolated process. Each starts in milliseconds, with all that its parent has imported.

Three processes take part. The caller holds a `Fork` object. The parent is the caller's `IsolatedProcess`. The fork is
the parent's child, and answers the caller directly.

Nothing that a fork starts may outlive it. A fork adopts the orphans among its descendants, and when it ends, its parent
adopts them all. So any child that the parent did not start itself is left over from an ended fork, and is killed.
"""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

from . import printing
from .isolation import IsolatedProcess, ProcessCrashed, describe_exit, serve
from .processes import adopt_orphans, has_children, is_running

#: The parent runs none of the user's code to make or end a fork, so it takes this long only if it is broken.
PARENT_SECONDS = 120.0


class _Parent:
    """The parent's record of its own children."""

    #: The processes from before the first fork, which the user's code started while it was imported.
    lasting: set[psutil.Process] | None = None
    #: The pids of the forks that have not been ended.
    forks: set[int] = set()  # noqa: RUF012


def _start_fork(connection: Connection) -> int:
    """In the parent: start a fork that answers calls on `connection`, and return its pid."""
    if _Parent.lasting is None:
        _Parent.lasting = set(psutil.Process().children(recursive=True))
        adopt_orphans()

    with connection:
        pid = os.fork()
        if pid:
            _Parent.forks.add(pid)
            return pid

        try:
            adopt_orphans()
            printing.redirect_episode()
            serve(connection)
        finally:
            os._exit(0)


def _run_call(function: Callable[..., Any], *arguments: Any) -> tuple[Any, bool]:
    """In the fork: return a call's result, and whether the fork has child processes afterwards."""
    result = function(*arguments)
    return result, has_children()


def _end_orphans() -> None:
    """In the parent: kill what ended forks left behind. Each kill can orphan more processes, so this repeats."""
    spared = set(_Parent.lasting or ())
    while True:
        children = psutil.Process().children()
        orphans = [child for child in children if child.pid not in _Parent.forks and child not in spared]
        if not orphans:
            return

        for orphan in orphans:
            try:
                if os.getpgid(orphan.pid) == orphan.pid:
                    os.killpg(orphan.pid, signal.SIGKILL)
                os.kill(orphan.pid, signal.SIGKILL)
                os.waitpid(orphan.pid, 0)
            except OSError:  # it runs as another user
                spared.add(orphan)


def _end_fork(pid: int, may_have_children: bool) -> int:
    """In the parent: kill a fork and all that it started, and return its exit status."""
    with suppress(OSError):
        os.kill(pid, signal.SIGKILL)
    with suppress(OSError):
        os.killpg(pid, signal.SIGKILL)

    _, wait_status = os.waitpid(pid, 0)
    _Parent.forks.discard(pid)
    if may_have_children:  # looking for them reads the machine's whole table of processes
        _end_orphans()
    return os.waitstatus_to_exitcode(wait_status)


class Fork:
    """The caller's handle on one fork, which runs one call at a time.

    `start` does not wait for the call. Once `connection` is readable the call has ended, and `result` has its value.
    """

    def __init__(self, parent: IsolatedProcess) -> None:
        self._parent = parent
        self.connection, fork_end = Pipe()
        with fork_end:
            self._pid = parent.call(PARENT_SECONDS, _start_fork, passing=fork_end)
        self._status: int | None = None
        self._may_have_children = False

    def start(self, function: Callable[..., Any], *arguments: Any) -> None:
        """Start `function(*arguments)` in the fork."""
        self._may_have_children = True
        passes_connection = False
        with suppress(OSError):  # `result` says how the process died
            self.connection.send((_run_call, (function, *arguments), passes_connection))

    def has_died(self) -> bool:
        """Return whether the fork is gone. `connection` hides that while a child of native code holds its other end."""
        try:
            return not is_running(psutil.Process(self._pid))
        except psutil.NoSuchProcess:
            return True

    def result(self) -> Any:
        """Return the result of a call that has ended, or raise its error or `ProcessCrashed`."""
        try:
            if not self.connection.poll():
                raise EOFError
            reply, error = self.connection.recv()
        except (EOFError, OSError):
            status = self.end()
            raise ProcessCrashed(describe_exit(status)) from None

        if error:
            raise error
        result, self._may_have_children = reply
        return result

    def end(self) -> int:
        """Kill the fork and all that it has started, and return its exit status."""
        if self._status is None:
            self._status = self._parent.call(PARENT_SECONDS, _end_fork, self._pid, self._may_have_children)
            self.connection.close()
        return self._status
