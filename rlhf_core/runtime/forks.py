"""Short-lived copies of an isolated process. Each starts in milliseconds, with all that its parent has imported."""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any

from .isolation import Crashed, IsolatedProcess, how_it_ended, serve

#: The parent runs none of the user's code to make or end a fork, so it takes this long only if it is broken.
PARENT_SECONDS = 120.0


def _fork(connection: Connection) -> int:
    with connection:
        if pid := os.fork():
            return pid
        try:
            os.set_inheritable(connection.fileno(), False)
            serve(connection)
        finally:
            os._exit(0)


def _end(pid: int) -> int:
    for kill in (os.kill, os.killpg):
        with suppress(OSError):
            kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


class Fork:
    """Takes one call at a time, and does not wait for it: `connection` becomes readable when it has ended."""

    def __init__(self, parent: IsolatedProcess) -> None:
        self._parent = parent
        self.connection, theirs = Pipe()
        with theirs:
            self._pid = parent.call(PARENT_SECONDS, _fork, passing=theirs)
        self._status: int | None = None

    def start(self, function: Callable[..., Any], *arguments: Any) -> None:
        with suppress(OSError):  # `result` says how the process died
            self.connection.send((function, arguments, False))

    def result(self) -> Any:
        """Return the call's result, or raise its error or `Crashed`."""
        try:
            result, error = self.connection.recv()
        except (EOFError, OSError):
            raise Crashed(how_it_ended(self.end())) from None
        if error:
            raise error
        return result

    def end(self) -> int:
        """Kill the process and its group. Returns its exit status."""
        if self._status is None:
            self._status = self._parent.call(PARENT_SECONDS, _end, self._pid)
            self.connection.close()
        return self._status
