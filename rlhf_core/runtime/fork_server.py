"""A process that imports the large libraries once for a whole run, and forks the later stages and the workers.

A client hands its arguments, environment, folder and standard streams to a fork, and then stands in for it: it passes
signals on, it ends as the fork ends, and the fork dies with it. With no server, a client does the work itself.
"""

import atexit
import fcntl
import json
import os
import pkgutil
import signal
import socket
import struct
import subprocess
import sys
import threading
import traceback
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NoReturn

from .process_setup import heap_variables
from .signals import NOTICES

#: Names the server, as `PID-TOKEN`. It lives as long as that process does. `off` turns it off.
SERVER = "RLHF_FORK_SERVER"
#: In a fork, its client's process id.
CLIENT = "RLHF_FORK_CLIENT"
#: Sent in place of a request, it ends the server.
_END = b"!"


def _is_ours(connection: socket.socket) -> bool:
    """Return whether the other end belongs to this user. Anyone can reach a socket in Linux's abstract namespace."""
    _, user, _ = struct.unpack("3i", connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    return user == os.geteuid()


def _address() -> str:
    """Return the socket's name. A process that differs in what a fork cannot take over gets a server of its own."""
    read_on_import = sorted(item for item in os.environ.items() if item[0].startswith(("HF_", "PYTHONPATH")))
    mounts = Path("/proc/self/ns/mnt").readlink()
    inherited = (sys.prefix, os.nice(0), os.sched_getaffinity(0), mounts, read_on_import)
    return f"\0rlhf-{os.environ[SERVER]}-{zlib.crc32(repr(inherited).encode())}"


def is_enabled() -> bool:
    """Return whether this process may use a fork server."""
    return sys.platform == "linux" and os.environ.get(SERVER, "off") != "off"


def _connect() -> socket.socket | None:
    connection = socket.socket(socket.AF_UNIX)
    if is_enabled() and connection.connect_ex(_address()) == 0 and _is_ours(connection):
        return connection
    connection.close()
    return None


def _forward_signals(pid: int) -> None:
    """Pass this process's signals on to its fork. Ctrl-Z suspends both."""

    def forward(number: int, _: object) -> None:
        with suppress(ProcessLookupError):
            os.kill(pid, number)

    def suspend(*_: object) -> None:
        forward(signal.SIGSTOP, None)
        os.kill(os.getpid(), signal.SIGSTOP)

    for number in (signal.SIGINT, *NOTICES, signal.SIGCONT):
        signal.signal(number, forward)
    signal.signal(signal.SIGTSTP, suspend)


def run_in_fork(function: str) -> None:
    """Have a fork call `module:function` in this process's place, and exit as it does. Returns if no server answers."""
    connection = _connect()
    if connection is None:
        return
    request = {
        "function": function,
        "argv": sys.argv,
        "cwd": str(Path.cwd()),
        "env": {**os.environ, CLIENT: str(os.getpid())},
    }
    with connection, connection.makefile() as replies:
        try:
            socket.send_fds(connection, [b"."], [0, 1, 2])
            connection.sendall(json.dumps(request).encode() + b"\n")
            pid = int(replies.readline())
        except (OSError, ValueError):  # the server ended while it imported
            return

        _forward_signals(pid)
        status = replies.read()
    if not status:  # the fork was killed
        os.kill(os.getpid(), signal.SIGKILL)
    os._exit(int(status))


def _take_over(connection: socket.socket) -> str:
    """Give this fork the client's surroundings, and return the function that it asks for."""
    os.setsid()  # Ray ends a worker's whole process group
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for number, descriptor in enumerate(socket.recv_fds(connection, 1, 3)[1]):
        os.dup2(descriptor, number)
        os.close(descriptor)
    with connection.makefile() as lines:
        request = json.loads(lines.readline())
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv = request["argv"]
    # The client sends nothing more, so the socket is next ready when the client is gone. The kernel then kills us.
    fcntl.fcntl(connection, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(connection, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(connection, fcntl.F_SETFL, os.O_ASYNC)
    os.register_at_fork(after_in_child=connection.close)  # a child that held it would keep the client waiting
    connection.sendall(b"%d\n" % os.getpid())
    return request["function"]


def _live_as_fork(connection: socket.socket) -> NoReturn:
    """Do the client's work, send it the exit status, and exit."""
    status = 1
    try:
        pkgutil.resolve_name(_take_over(connection))()
        status = 0
    except SystemExit as ending:
        if ending.code is None:
            status = 0
        elif isinstance(ending.code, int):
            status = ending.code
    except BaseException:
        traceback.print_exc()
    finally:
        with suppress(BaseException):
            threading._shutdown()  # type: ignore[attr-defined]  # as the interpreter does at its end
            atexit._run_exitfuncs()
            sys.stdout.flush()
        with suppress(OSError):
            connection.sendall(b"%d" % status)
        os._exit(status)


def _serve(listener: socket.socket, preload: str) -> None:
    """Import the libraries, and then fork for each client until the owner ends or asks for the end."""
    import psutil

    from .processes import is_running

    owner = psutil.Process(int(os.environ[SERVER].partition("-")[0]))
    pkgutil.resolve_name(preload)()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that ended forks leave no zombies
    listener.settimeout(0.2)
    while is_running(owner):
        with suppress(TimeoutError), listener.accept()[0] as connection:
            if not _is_ours(connection):
                continue
            if connection.recv(1, socket.MSG_PEEK) == _END:
                return
            if os.fork() == 0:
                listener.close()
                _live_as_fork(connection)


def start(preload: str) -> None:
    """Start the server unless it runs already. It calls `module:function` to import what its forks will need."""
    with socket.socket(socket.AF_UNIX) as listener:
        try:
            listener.bind(_address())
        except OSError:
            return
        listener.listen(1024)  # clients can queue while the server imports
        command = [sys.executable, "-P", "-m", __name__, str(listener.fileno()), preload]
        quiet = subprocess.DEVNULL
        subprocess.run(
            command,
            stdin=quiet,
            stdout=quiet,
            stderr=quiet,
            pass_fds=[listener.fileno()],
            start_new_session=True,
            env=os.environ | heap_variables(),
        )


@contextmanager
def shared() -> Iterator[None]:
    """Let the stages that this process starts inside the block share one server, which ends with the block."""
    if SERVER in os.environ:
        yield
        return
    os.environ[SERVER] = f"{os.getpid()}-{uuid.uuid4().hex}"
    try:
        yield
    finally:
        connection = _connect()
        if connection:
            with connection, suppress(OSError):
                connection.sendall(_END)
        del os.environ[SERVER]


# The first fork takes the server out of the stage's family of processes, which is measured and ended as a whole.
if __name__ == "__main__" and os.fork() == 0:
    _serve(socket.socket(fileno=int(sys.argv[1])), sys.argv[2])
    os._exit(0)
