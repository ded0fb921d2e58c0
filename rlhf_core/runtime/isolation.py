"""Runs the user's code in a separate process, which can be killed at any time with all that it has started.

There are three processes: the caller starts a guard, and the guard forks the server.

- The server runs the calls on its main thread. Calls and results travel on a socket between it and the caller.
- The guard waits on a pipe from the caller, which closes however the caller ends, and then kills the server. It runs
  none of the called code, so it is never stuck. It also copies what the code prints to the caller's output, up to
  the caps in `printing`.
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


class CallTimedOut(Exception):
    """A call took too long, and its process was killed."""


class ProcessCrashed(Exception):
    """The process ended during a call. The message says how."""


def _kill(guard: subprocess.Popen[bytes]) -> int:
    """Tell the guard to kill the server now, and return the guard's exit status."""
    assert guard.stdin
    with suppress(OSError, ValueError), guard.stdin:  # the guard may be gone, or the pipe closed
        guard.stdin.write(b"\n")
    return guard.wait()


def _end(guard: subprocess.Popen[bytes], connection: Connection) -> int:
    """Give the server a moment to end by itself, then kill it. Return the guard's exit status."""
    connection.close()
    with suppress(subprocess.TimeoutExpired):
        guard.wait(EXIT_SECONDS)
    return _kill(guard)


def describe_exit(status: int) -> str:
    """Put an exit status into words, such as "crashed with SIGSEGV (Segmentation fault)"."""
    # Python reports a signal as a negative status, and the guard reports it as a shell does.
    number = -status if status < 0 else status - SIGNALLED
    if number == signal.SIGKILL:
        return "was killed by SIGKILL, which often means that the machine ran out of memory"
    if number in set(signal.Signals):
        return f"crashed with {signal.Signals(number).name} ({signal.strsignal(number)})"
    return f"ended its process with exit status {status}"


class IsolatedProcess:
    """The caller's handle on a server process, which runs one call at a time.

    The process ends on `close`, when this object is garbage collected, or when the caller ends.
    """

    def __init__(self) -> None:
        self._connection, server_end = Pipe()
        with server_end:
            self._guard = subprocess.Popen(
                [sys.executable, "-P", "-u", "-m", __name__, str(server_end.fileno())],
                stdin=subprocess.PIPE,
                pass_fds=[server_end.fileno()],
                start_new_session=True,
            )
        self._is_busy = False
        self._finalizer = weakref.finalize(self, _end, self._guard, self._connection)

    @property
    def has_ended(self) -> bool:
        """Return whether the process was closed, timed out or was found to have crashed."""
        return self._guard.returncode is not None

    def call(self, seconds: float, function: Callable[..., T], *arguments: Any, passing: Connection | None = None) -> T:
        """Run `function(*arguments)` in the process, and return its result. All three have to be picklable.

        The connection `passing`, if given, becomes the function's last argument. Raises `CallTimedOut` after `seconds`,
        and `ProcessCrashed` if the process ends during the call.
        """
        self._is_busy = True
        try:
            self._connection.send((function, arguments, bool(passing)))
            if passing:
                send_handle(self._connection, passing.fileno(), self._guard.pid)
            if not self._connection.poll(seconds):
                self.close()
                raise CallTimedOut
            result, error = self._connection.recv()
        except (EOFError, OSError):
            status = _end(self._guard, self._connection)
            raise ProcessCrashed(describe_exit(status)) from None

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


def _call_and_catch(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[Any, RlhfError | None]:
    """Return the reply to a call: its result and its error, of which one is None."""
    try:
        return function(*arguments), None
    except RlhfError as error:
        return None, error
    except Exception as error:  # the caller may be unable to unpickle its class
        return None, RunError(first_line(error))


def serve(connection: Connection) -> None:
    """Answer calls, in a process group of our own, until the caller closes the connection."""
    os.setpgid(0, 0)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    faulthandler.enable()
    # A child that kept the connection open would hide this process's death from the caller.
    os.set_inheritable(connection.fileno(), False)
    os.register_at_fork(after_in_child=connection.close)

    server_pid = os.getpid()
    with suppress(EOFError, ConnectionError):
        while True:
            function, arguments, passes_connection = connection.recv()
            if passes_connection:
                arguments += (Connection(recv_handle(connection)),)

            reply = _call_and_catch(function, arguments)
            if os.getpid() != server_pid:  # the code forked, and its child has returned too
                os._exit(0)
            connection.send(reply)


def _wait_for(server_pid: int) -> int:
    """Wait for the server to end, and return its exit status. Adopted orphans that end meanwhile are reaped."""
    while True:
        pid, wait_status = os.wait()
        if pid == server_pid:
            return os.waitstatus_to_exitcode(wait_status)


def _end_leftovers(server_pid: int) -> None:
    """Kill the ended server's process group, and then every other process below the guard."""
    with suppress(OSError):
        os.killpg(server_pid, signal.SIGKILL)

    while leftovers := descendants():
        end_processes(leftovers, grace=0)
        with suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)


def _run_guard(server_pid: int, inbox: socket.socket, to_relay: socket.socket) -> NoReturn:
    """Pass on what the server prints until it ends, then end all that it has started."""

    def kill_server_when_asked() -> None:
        os.read(0, 1)  # this also returns when the caller ends, since the pipe then closes
        os.kill(server_pid, signal.SIGKILL)

    relay = printing.Relay(inbox)
    threading.Thread(target=kill_server_when_asked, daemon=True).start()

    status = _wait_for(server_pid)
    _end_leftovers(server_pid)
    relay.finish(to_relay, EXIT_SECONDS)

    if status < 0:  # a signal ended the server
        os._exit(SIGNALLED - status)
    os._exit(status)


def _main() -> None:
    """Split into the guard and the server. The only argument is the descriptor of the server's connection."""
    adopt_orphans()
    inbox, to_relay = socket.socketpair(type=socket.SOCK_DGRAM)
    server_pid = os.fork()
    if server_pid:
        _run_guard(server_pid, inbox, to_relay)

    inbox.close()
    printing.redirect(to_relay)
    serve(Connection(int(sys.argv.pop())))


if __name__ == "__main__":
    _main()
