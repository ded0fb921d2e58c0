"""Passes agents' requests from the server's thread to the sampler's, and the replies back."""

import asyncio
import secrets
import socket
from collections import deque
from collections.abc import AsyncGenerator, Iterator
from contextlib import suppress
from dataclasses import replace

from ..endpoint.chat import ApiError, ChatRequest, Event

#: The model that every reply names.
MODEL_NAME = "policy"


class IncomingRequest:
    """One request that waits for its reply. It is made in the server's thread."""

    def __init__(self, key: str, request: ChatRequest) -> None:
        self.key = key
        self.request = request
        #: Whether the client has stopped waiting.
        self.is_abandoned = False
        self._loop = asyncio.get_running_loop()
        self._events: asyncio.Queue[Event | ApiError] = asyncio.Queue()

    def send(self, event: Event | ApiError) -> None:
        """Give the client an event of its reply, or an error. Any thread may call this."""
        self._loop.call_soon_threadsafe(self._events.put_nowait, event)

    async def receive(self) -> Event:
        """Wait for the next event that is sent, or raise the error that is."""
        event = await self._events.get()
        if isinstance(event, ApiError):
            raise event
        return event


def unknown_key() -> ApiError:
    """Build the refusal of a key that no running episode has."""
    return ApiError("authentication", "This key belongs to no running episode.")


class Inbox:
    """The endpoint's `Backend` in training. Each running episode has a key of its own."""

    def __init__(self) -> None:
        self._keys: set[str] = set()
        self._arrived: deque[IncomingRequest] = deque()
        #: The first of these is readable when a request has arrived.
        self.bell, self._ringer = socket.socketpair()
        self.bell.setblocking(False)
        self._ringer.setblocking(False)

    def new_key(self) -> str:
        """Make the key of an episode that starts."""
        key = f"sk-{secrets.token_urlsafe(24)}"
        self._keys.add(key)
        return key

    def revoke(self, key: str) -> None:
        """Refuse the key of an episode that has ended."""
        self._keys.discard(key)

    def take(self) -> Iterator[IncomingRequest]:
        """Yield the requests that have arrived."""
        with suppress(BlockingIOError):
            self.bell.recv(2**16)
        for _ in range(len(self._arrived)):
            yield self._arrived.popleft()

    def close(self) -> None:
        """Close the sockets."""
        self.bell.close()
        self._ringer.close()

    def admit(self, key: str) -> None:
        """Refuse a request unless it has the key of a running episode."""
        if key not in self._keys:
            raise unknown_key()

    def model_name(self) -> str:
        """Return the name that `/v1/models` lists."""
        return MODEL_NAME

    async def answer(self, key: str, request: ChatRequest) -> AsyncGenerator[Event, None]:
        """Yield `Started`, and then the whole reply. A stream gets it at once, which costs the sampler no time."""
        incoming = IncomingRequest(key, replace(request, stream=False))
        self._arrived.append(incoming)
        with suppress(BlockingIOError):  # it is ringing already
            self._ringer.send(b"!")
        try:
            yield await incoming.receive()
            yield await incoming.receive()
        finally:
            incoming.is_abandoned = True
