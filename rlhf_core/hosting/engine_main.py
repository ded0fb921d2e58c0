"""The engine's process. It loads one model, and writes replies until the host closes its socket."""

import faulthandler
import pickle
import socket
import sys
import time
from contextlib import suppress
from multiprocessing.connection import wait
from typing import Any

import torch

from ..endpoint.chat import ApiError, Delta
from ..endpoint.reply_writer import ReplyWriter, Written
from ..environments.dialogue import Dialogue
from ..errors import RlhfError, first_line
from ..runtime import heartbeat
from ..trajectories import SamplingOptions
from ..workers import device
from ..workers.sampler import BuiltinSampler, Sampler
from ..workers.vllm_sampler import VllmSampler
from .engine_messages import LENGTH_BYTES, Add, Cancel, Load, Outcomes, frame

#: How often the engine shows that it is alive, while it has nothing else to send.
BEAT_SECONDS = 1.0


class HostConnection:
    """The engine's end of the socket. Reading raises `EOFError` once the host has closed it."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self._sent_at = 0.0

    def has_message(self, seconds: float) -> bool:
        """Wait up to `seconds` for a message, and return whether one has come."""
        # Not `select`: a busy host gives the socket a number above its limit of 1,023.
        return bool(wait([self.connection], seconds))

    def receive(self) -> Any:
        """Wait for the next message."""
        length = int.from_bytes(self._read(LENGTH_BYTES))
        return pickle.loads(self._read(length))

    def send(self, message: object) -> None:
        """Send a message."""
        self.connection.sendall(frame(message))
        self._sent_at = time.monotonic()

    def beat(self, activity: str | None = None) -> None:
        """Show that the engine is alive, unless a message has just done so."""
        if time.monotonic() - self._sent_at >= BEAT_SECONDS:
            self.send([])

    def _read(self, count: int) -> bytearray:
        data = bytearray()
        while len(data) < count:
            piece = self.connection.recv(count - len(data))
            if not piece:
                raise EOFError
            data += piece
        return data


class ReplyBatch:
    """The replies that are being written. One joins or leaves between any two steps."""

    def __init__(self, reply_writer: ReplyWriter) -> None:
        self.reply_writer = reply_writer
        self.numbers: set[int] = set()

    def handle(self, message: Add | Cancel) -> Outcomes:
        """Begin or cancel a reply."""
        if isinstance(message, Add):
            return self._add(message)
        if message.number not in self.numbers:  # it has just ended
            return []
        return self._outcomes([(message.number, self.reply_writer.stop(message.number))])

    def step(self) -> Outcomes:
        """Write a token of each reply."""
        return self._outcomes(self.reply_writer.step())

    def _add(self, message: Add) -> Outcomes:
        number = message.turn.episode
        try:
            self.reply_writer.add(message.turn, message.request)
        except Exception as error:  # such as a prompt that there is no memory for. The other replies go on
            self.reply_writer.turns.forget(number)
            return [(number, ApiError("server", f"The model could not read this request ({first_line(error)})."))]
        self.numbers.add(number)
        return []

    def _outcomes(self, events: list[tuple[int, Delta | Written]]) -> Outcomes:
        outcomes: Outcomes = []
        for number, event in events:
            if isinstance(event, Written):
                self.numbers.remove(number)
                self.reply_writer.turns.forget(number)
                outcomes.append((number, event.reply))
            else:
                outcomes.append((number, event))
        return outcomes


def _load_sampler(load: Load) -> Sampler:
    fastest_precision = device.set_up(torch.get_num_threads())
    precision = fastest_precision if load.precision == "auto" else load.precision
    if load.spec.role.engine == "vllm":
        return VllmSampler(load.spec, precision)

    sampler = BuiltinSampler(load.spec, precision)
    if not device.is_gpu():
        # Weights that stayed mapped from their file would change if someone wrote over it.
        for weight in sampler.policy.parameters():
            weight.data = weight.data.clone()
        device.keep_freed_memory()
    return sampler


def _write_replies(host: HostConnection, batch: ReplyBatch) -> None:
    while True:
        outcomes: Outcomes = []
        seconds = 0.0 if batch.numbers else BEAT_SECONDS
        while host.has_message(seconds):
            outcomes += batch.handle(host.receive())
            seconds = 0.0
        if batch.numbers:
            outcomes += batch.step()

        if outcomes:
            host.send(outcomes)
        host.beat()


def run(host: HostConnection) -> None:
    """Load the model that the host names, and serve it."""
    load: Load = host.receive()
    try:
        sampler = _load_sampler(load)
    except RlhfError as error:
        host.send(error)
        return

    defaults = SamplingOptions(load.spec.max_length, 1.0, sampler.renderer.stop_ids)
    reply_writer = ReplyWriter(sampler.turns(defaults), Dialogue(sampler.renderer))
    host.send(None)
    heartbeat.listeners.append(host.beat)
    _write_replies(host, ReplyBatch(reply_writer))


if __name__ == "__main__":
    faulthandler.enable()
    with socket.socket(fileno=int(sys.argv[1])) as connection, suppress(EOFError, BrokenPipeError):
        connection.set_inheritable(False)
        run(HostConnection(connection))
