"""The interface that each protocol implements, and the JSON and server-sent events in which all of them write."""

import json
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass
from typing import Any

from ..chat import ApiError, Backend, ChatRequest, Delta, Event, Reply, Started
from .fields import Fields
from .response_store import ResponseStore

#: A line of a stream that clients skip.
SSE_COMMENT = ": keep-alive\n\n"

#: It escapes all but ASCII, because some clients take characters such as U+2028 for the end of an event's line.
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False).encode


def named_event(payload: dict[str, Any]) -> str:
    """Return a server-sent event that is named after its `type`."""
    return f"event: {payload['type']}\ndata: {to_json(payload)}\n\n"


def arguments_json(call: dict[str, Any]) -> str:
    """Return the arguments of a tool call as JSON."""
    return json.dumps(call["function"]["arguments"], ensure_ascii=False, allow_nan=False)


@dataclass(frozen=True)
class Caller:
    """Who sent a request, and what the endpoint has to answer it with."""

    key: str
    backend: Backend
    store: ResponseStore


class Exchange(ABC):
    """One request and its reply, in one protocol.

    The constructor reads the body into `request`. Without streaming, `whole` then gives the reply. A stream is
    `open_stream`, each choice's `stream_delta` and `finish_choice`, and `close_stream` or `fail_stream`. The deltas
    add up to the reply's whole texts, and none is empty.
    """

    request: ChatRequest

    def __init__(self, body: Fields, caller: Caller) -> None:
        self.caller = caller
        self.request = self.read(body)

    @abstractmethod
    def read(self, body: Fields) -> ChatRequest:
        """Return the request that the body holds, or raise an `ApiError`."""

    def answers(self) -> list[AsyncGenerator[Event, None]]:
        """Ask the backend, once for each choice."""
        return [self.caller.backend.answer(self.caller.key, self.request)]

    @abstractmethod
    def whole(self, started: Started, replies: list[Reply]) -> dict[str, Any]:
        """Return the body of a reply that is not streamed."""

    @abstractmethod
    def open_stream(self, started: Started) -> Iterator[str]:
        """Yield the stream's first events."""

    @abstractmethod
    def stream_delta(self, choice: int, delta: Delta) -> Iterator[str]:
        """Yield the events of a piece of text."""

    @abstractmethod
    def finish_choice(self, choice: int, reply: Reply) -> Iterator[str]:
        """Yield the events that follow a choice's texts, such as its tool calls."""

    @abstractmethod
    def close_stream(self, replies: list[Reply]) -> Iterator[str]:
        """Yield the stream's last events."""

    @abstractmethod
    def fail_stream(self, error: ApiError) -> Iterator[str]:
        """Yield the events that end the stream with an error. It may come before `open_stream`."""

    def ping(self) -> str:
        """Return what keeps an open stream alive."""
        return SSE_COMMENT
