"""A process that runs calls on its main thread, and can be killed at any time with all that it has started.

A guard stands between the caller and that process. It waits on a pipe from the caller, which closes however the
caller ends, and it runs none of the called code, so it is never stuck. Calls and results travel on a socket of their
own, and what the code prints goes where the caller's output goes, up to the caps in `printing`.
"""

import faulthandler
import os
import signal
import socket
import subprocess
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from multiprocessing.reduction import recv_handle, send_handle
from typing import Any, NoReturn, TypeVar

from ..errors import RlhfError, RunError, first_line
from . import printing
from .processes import adopt_orphans, descendants, end_processes

#: Time for an idle process to flush its files and run its exit handlers.
EXIT_SECONDS = 2.0
#: As in a shell, the guard's exit status is this plus the signal that ended the process.
SIGNALLED = 128

T = TypeVar("T")


class Overdue(Exception):
    """A call took too long, and its process was killed."""


class Crashed(Exception):
    """The process ended during a call. The message says how."""


def _kill(guard: subprocess.Popen[bytes]) -> int:
    assert guard.stdin
    with suppress(OSError, ValueError), guard.stdin:  # the guard may be gone, or the pipe closed
        guard.stdin.write(b"\n")
    return guard.wait()


def _end(guard: subprocess.Popen[bytes], connection: Connection) -> int:
    connection.close()
    with suppress(subprocess.TimeoutExpired):
        guard.wait(EXIT_SECONDS)
    return _kill(guard)


def how_it_ended(status: int) -> str:
    number = -status if status < 0 else status - SIGNALLED
    if number == signal.SIGKILL:
        return "was killed by SIGKILL, which often means that the machine ran out of memory"
    if number in set(signal.Signals):
        return f"crashed with {signal.Signals(number).name} ({signal.strsignal(number)})"
    return f"ended its process with exit status {status}"


class IsolatedProcess:
    """Takes one call at a time. It ends on `close`, when it is garbage, or with the process that made it."""

    def __init__(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._guard = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self._is_busy = False
        self._finalizer = weakref.finalize(self, _end, self._guard, self._connection)

    @property
    def has_ended(self) -> bool:
        return self._guard.returncode is not None

    def call(self, seconds: float, function: Callable[..., T], *arguments: Any, passing: Connection | None = None) -> T:
        """Return `function(*arguments)` as computed in the process. All of those have to be picklable.

        A connection that it is `passing` becomes the function's last argument.
        """
        self._is_busy = True
        try:
            self._connection.send((function, arguments, bool(passing)))
            if passing:
                send_handle(self._connection, passing.fileno(), self._guard.pid)
            if not self._connection.poll(seconds):
                self.close()
                raise Overdue
            result, error = self._connection.recv()
        except (EOFError, OSError):
            raise Crashed(how_it_ended(_end(self._guard, self._connection))) from None
        self._is_busy = False
        if error:
            raise error
        return result

    def close(self) -> None:
        """End the process, at once if it is in a call. Any thread may do so."""
        if self._is_busy:
            _kill(self._guard)
        else:
            self._finalizer()


def serve(connection: Connection) -> None:
    """Answer calls, in a process group of our own, until the caller closes the connection."""
    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    faulthandler.enable()
    # A child that kept the connection open would hide this process's death from the caller.
    os.set_inheritable(connection.fileno(), False)
    os.register_at_fork(after_in_child=connection.close)
    server = os.getpid()
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments, is_passing = connection.recv()
            if is_passing:
                arguments += (Connection(recv_handle(connection)),)
            reply: tuple[Any, RlhfError | None]
            try:
                reply = function(*arguments), None
            except RlhfError as error:
                reply = None, error
            except Exception as error:  # the caller may be unable to unpickle its class
                reply = None, RunError(first_line(error))
            if os.getpid() != server:  # the code forked, and its child has returned too
                os._exit(0)
            connection.send(reply)


def _guard(server: int, inbox: socket.socket, to_relay: socket.socket) -> NoReturn:
    """Pass on what the server prints until it ends, then end all that it has started."""

    def kill_when_told_or_left() -> None:
        os.read(0, 1)
        os.kill(server, signal.SIGKILL)

    relay = printing.Relay(inbox)
    threading.Thread(target=kill_when_told_or_left, daemon=True).start()
    while (ended := os.wait())[0] != server:
        pass
    with suppress(OSError):
        os.killpg(server, signal.SIGKILL)
    while left := descendants():
        end_processes(left, grace=0)
        with suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
    relay.finish(to_relay, EXIT_SECONDS)
    status = os.waitstatus_to_exitcode(ended[1])
    os._exit(status if status >= 0 else SIGNALLED - status)


def _main() -> None:
    adopt_orphans()
    inbox, to_relay = socket.socketpair(type=socket.SOCK_DGRAM)
    if server := os.fork():
        _guard(server, inbox, to_relay)
    inbox.close()
    printing.redirect(to_relay)
    serve(Connection(int(sys.argv.pop())))


if __name__ == "__main__":
    _main()
