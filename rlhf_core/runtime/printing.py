"""Caps what the user's code prints, so that it cannot fill the log.

An isolated process and its forks print into pipes. Their guard copies the first part to the log, and discards the
rest. This also covers native code and child processes, and none of them has to wait for the caller.
"""

import math
import os
import resource
import selectors
import socket
import threading
import time
from contextlib import suppress
from dataclasses import dataclass

KIB = 1024
#: What one episode may print.
EPISODE_BYTES = 32 * KIB
#: What a process may print together with all its forks: this much at first, and a little in each later hour.
FIRST_BYTES = 2048 * KIB
HOURLY_BYTES = 64 * KIB
HOUR = 3600.0
STDOUT = 1
STDERR = 2


class _Redirection:
    """Holds the socket on which this process sends its pipes to the guard."""

    to_relay: socket.socket


def redirect(to_relay: socket.socket) -> None:
    """Send all that this process prints from now on to the guard's `Relay`."""
    _Redirection.to_relay = to_relay
    _send_pipes(b"process")


def redirect_episode() -> None:
    """Give this fork of a redirected process the allowance of one episode."""
    with _Redirection.to_relay:
        _send_pipes(b"episode")


def _send_pipes(kind: bytes) -> None:
    """Replace stdout and stderr with new pipes, and send their reading ends to the guard."""
    for stream in (STDOUT, STDERR):
        read_end, write_end = os.pipe()
        message = b"%s %d %d" % (kind, os.getpid(), stream)
        socket.send_fds(_Redirection.to_relay, [message], [read_end])
        os.dup2(write_end, stream)
        os.close(read_end)
        os.close(write_end)


def _write_all(stream: int, data: bytes) -> None:
    with suppress(OSError):  # nobody reads the log any more
        while data:
            written = os.write(stream, data)
            data = data[written:]


@dataclass
class _Allowance:
    """How much may still be printed, and the line that says when that is used up."""

    left: float
    notice: str

    def take(self, data: bytes) -> bytes:
        """Return the part of `data` that may be printed. The part that uses the allowance up ends with the notice."""
        if self.left < 0:
            return b""

        allowed = data[: int(min(self.left, len(data)))]
        self.left -= len(data)
        if self.left < 0:
            return allowed + f"\n[rlhf: {self.notice}]\n".encode()
        return allowed


class Relay:
    """Runs in the guard, and copies the pipes that it is sent to the guard's own output."""

    def __init__(self, inbox: socket.socket) -> None:
        with suppress(ValueError, OSError):  # each episode in flight has two pipes
            _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))

        self._inbox = inbox
        self._selector = selectors.DefaultSelector()
        self._selector.register(inbox, selectors.EVENT_READ)

        #: The allowance of each process whose second pipe has not arrived yet. Both pipes share it.
        self._awaiting_second_pipe: dict[bytes, _Allowance] = {}
        notice = (
            f"your code has printed too much, so the rest is left out but for {HOURLY_BYTES // KIB} KiB an hour. "
            "Write to a file to keep it all"
        )
        self._total = _Allowance(FIRST_BYTES, notice)
        self._renewed_at = time.monotonic()

        self._is_ending = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _accept(self) -> None:
        """Receive one pipe from the inbox, and start to watch it."""
        message, pipes, _, _ = socket.recv_fds(self._inbox, 64, 1)
        if not pipes:
            return

        kind, pid, stream = message.split()
        allowance = self._awaiting_second_pipe.pop(pid, None)
        if allowance is None:
            limit = EPISODE_BYTES if kind == b"episode" else math.inf
            notice = f"an episode has printed {EPISODE_BYTES // KIB} KiB, so the rest of its output is left out"
            allowance = _Allowance(limit, notice)
            self._awaiting_second_pipe[pid] = allowance
        self._selector.register(pipes[0], selectors.EVENT_READ, (int(stream), allowance))

    def _copy(self, pipe: int, stream: int, allowance: _Allowance) -> None:
        """Read from a pipe, and print what both its own allowance and the total one permit."""
        data = os.read(pipe, 64 * KIB)
        if not data:
            self._selector.unregister(pipe)
            os.close(pipe)
            return

        if time.monotonic() - self._renewed_at > HOUR:
            self._renewed_at = time.monotonic()
            self._total.left = max(self._total.left, HOURLY_BYTES)

        data = allowance.take(data)
        data = self._total.take(data)
        _write_all(stream, data)

    def _run(self) -> None:
        while True:
            is_ending = self._is_ending  # read once, since another thread sets it
            timeout = 0 if is_ending else None
            ready = self._selector.select(timeout)
            if is_ending and not ready:
                return

            for key, _ in ready:
                if key.fileobj is self._inbox:
                    self._accept()
                else:
                    stream, allowance = key.data
                    self._copy(key.fd, stream, allowance)

    def finish(self, to_relay: socket.socket, seconds: float) -> None:
        """Pass on what is still in the pipes, once their processes have ended."""
        self._is_ending = True
        with suppress(OSError):
            to_relay.send(b"wake", socket.MSG_DONTWAIT)
        self._thread.join(seconds)
