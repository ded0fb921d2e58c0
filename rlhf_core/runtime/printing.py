"""Caps what the user's code prints, so that it cannot fill the log.

An isolated process and its forks print into pipes. Their guard passes on the first part and reads the rest away. That
holds for native code and for child processes too, and none of them waits for the caller.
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
STDOUT, STDERR = 1, 2


class _State:
    #: Where this process sends pipes that the guard is to read.
    to_relay: socket.socket


def redirect(to_relay: socket.socket) -> None:
    """Send all that this process prints from now on to the guard's `Relay`."""
    _State.to_relay = to_relay
    _send_pipes(b"process")


def redirect_episode() -> None:
    """Give this fork of a redirected process the allowance of one episode."""
    with _State.to_relay:
        _send_pipes(b"episode")


def _send_pipes(kind: bytes) -> None:
    for stream in (STDOUT, STDERR):
        reading, writing = os.pipe()
        socket.send_fds(_State.to_relay, [b"%s %d %d" % (kind, os.getpid(), stream)], [reading])
        os.dup2(writing, stream)
        os.close(reading)
        os.close(writing)


def _write(stream: int, data: bytes) -> None:
    with suppress(OSError):  # nobody reads the log any more
        while data:
            data = data[os.write(stream, data) :]


@dataclass
class _Allowance:
    """How much may still be printed, and the line that says when that is used up."""

    left: float
    notice: str

    def take(self, data: bytes) -> bytes:
        """Return the part of `data` that may be printed, with the notice where it is the last."""
        if self.left < 0:
            return b""
        allowed = data[: int(min(self.left, len(data)))]
        self.left -= len(data)
        return allowed if self.left >= 0 else allowed + f"\n[rlhf: {self.notice}]\n".encode()


class Relay:
    """Runs in the guard, and copies the pipes that it is sent to the guard's own output."""

    def __init__(self, inbox: socket.socket) -> None:
        with suppress(ValueError, OSError):  # each episode in flight has two pipes
            most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._inbox = inbox
        self._selector = selectors.DefaultSelector()
        self._selector.register(inbox, selectors.EVENT_READ)
        #: The allowance of each process whose second pipe has yet to come.
        self._half_known: dict[bytes, _Allowance] = {}
        notice = (
            f"your code has printed too much, so the rest is left out but for {HOURLY_BYTES // KIB} KiB an hour. "
            "Write to a file to keep it all"
        )
        self._total = _Allowance(FIRST_BYTES, notice)
        self._renewed = time.monotonic()
        self._is_ending = False
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def _accept(self) -> None:
        message, pipes, _, _ = socket.recv_fds(self._inbox, 64, 1)
        if not pipes:
            return
        kind, pid, stream = message.split()
        allowance = self._half_known.pop(pid, None)
        if allowance is None:
            notice = f"an episode has printed {EPISODE_BYTES // KIB} KiB, so the rest of its output is left out"
            allowance = _Allowance(EPISODE_BYTES if kind == b"episode" else math.inf, notice)
            self._half_known[pid] = allowance
        self._selector.register(pipes[0], selectors.EVENT_READ, (int(stream), allowance))

    def _copy(self, pipe: int, stream: int, allowance: _Allowance) -> None:
        data = os.read(pipe, 64 * KIB)
        if not data:
            self._selector.unregister(pipe)
            os.close(pipe)
            return
        if time.monotonic() - self._renewed > HOUR:
            self._renewed = time.monotonic()
            self._total.left = max(self._total.left, HOURLY_BYTES)
        _write(stream, self._total.take(allowance.take(data)))

    def _run(self) -> None:
        while True:
            is_ending = self._is_ending
            ready = self._selector.select(0 if is_ending else None)
            if is_ending and not ready:
                return
            for key, _ in ready:
                if key.fileobj is self._inbox:
                    self._accept()
                else:
                    self._copy(key.fd, *key.data)

    def finish(self, to_relay: socket.socket, seconds: float) -> None:
        """Pass on what is still in the pipes, once their processes have ended."""
        self._is_ending = True
        with suppress(OSError):
            to_relay.send(b"wake", socket.MSG_DONTWAIT)
        self._thread.join(seconds)
