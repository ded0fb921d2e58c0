"""Short-lived copies of an isolated process. Each starts in milliseconds, with all that its parent has imported.

A fork adopts the orphans among the processes that it starts, and when it ends its parent adopts them all. So every
child of the parent that it did not start itself belongs to a fork that has ended, and is killed.
"""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

import psutil

from . import printing
from .isolation import Crashed, IsolatedProcess, how_it_ended, serve
from .processes import adopt_orphans, has_children, is_running

#: The parent runs none of the user's code to make or end a fork, so it takes this long only if it is broken.
PARENT_SECONDS = 120.0


class _Parent:
    """What the parent knows of its own children."""

    #: Those that it had before its first fork, which the user's code started while it was imported.
    lasting: set[psutil.Process] | None = None
    forks: set[int] = set()  # noqa: RUF012


def _fork(connection: Connection) -> int:
    if _Parent.lasting is None:
        _Parent.lasting = set(psutil.Process().children(recursive=True))
        adopt_orphans()
    with connection:
        if pid := os.fork():
            _Parent.forks.add(pid)
            return pid
        try:
            adopt_orphans()
            printing.redirect_episode()
            serve(connection)
        finally:
            os._exit(0)


def _run(function: Callable[..., Any], *arguments: Any) -> tuple[Any, bool]:
    """Return a call's result, and whether the fork has other processes after it."""
    return function(*arguments), has_children()


def _end_orphans() -> None:
    """Kill what ended forks have left. The children of each one that is killed are the next round's orphans."""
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


def _end(pid: int, may_have_children: bool) -> int:
    for kill in (os.kill, os.killpg):
        with suppress(OSError):
            kill(pid, signal.SIGKILL)
    status = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    _Parent.forks.discard(pid)
    if may_have_children:  # looking for them reads the machine's whole table of processes
        _end_orphans()
    return status


class Fork:
    """Takes one call at a time, and does not wait for it: `connection` becomes readable when it has ended."""

    def __init__(self, parent: IsolatedProcess) -> None:
        self._parent = parent
        self.connection, theirs = Pipe()
        with theirs:
            self._pid = parent.call(PARENT_SECONDS, _fork, passing=theirs)
        self._status: int | None = None
        self._may_have_children = False

    def start(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._may_have_children = True
        with suppress(OSError):  # `result` says how the process died
            self.connection.send((_run, (function, *arguments), False))

    def has_died(self) -> bool:
        """Whether the process is gone. `connection` does not show that while a child of native code holds its end."""
        try:
            return not is_running(psutil.Process(self._pid))
        except psutil.NoSuchProcess:
            return True

    def result(self) -> Any:
        """Return the result of a call that has ended, or raise its error or `Crashed`."""
        try:
            if not self.connection.poll():
                raise EOFError
            reply, error = self.connection.recv()
        except (EOFError, OSError):
            raise Crashed(how_it_ended(self.end())) from None
        if error:
            raise error
        result, self._may_have_children = reply
        return result

    def end(self) -> int:
        """Kill the process and all that it has started. Returns its exit status."""
        if self._status is None:
            self._status = self._parent.call(PARENT_SECONDS, _end, self._pid, self._may_have_children)
            self.connection.close()
        return self._status
