"""Passes a backend's events on to one client, whole or as a stream, and keeps the connection alive meanwhile."""

import asyncio
import logging
import traceback
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field
from typing import Literal

from fastapi import Response
from starlette.types import Receive, Scope, Send

from .chat import ApiError, Delta, Event, Reply, Started
from .protocols.errors import ErrorFormat
from .protocols.exchange import SSE_COMMENT, Exchange, to_json

log = logging.getLogger(__name__)

_JSON_HEADERS = [(b"content-type", b"application/json")]
#: The last one tells nginx to pass each event on at once.
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

#: What a relay waits for: an event of one choice, a backend's failure, the time for a sign of life, or a disconnect.
_News = tuple[int, Event] | Exception | Literal["keep_alive", "client_left"]


def as_api_error(error: BaseException) -> ApiError:
    """Return the error that the client is told. A bug is logged without its message, which may quote a conversation."""
    if isinstance(error, ApiError):
        return error
    if isinstance(error, asyncio.CancelledError):
        return ApiError("overloaded", "The endpoint is stopping.")
    name = type(error).__name__
    log.error("A request failed with %s:\n%s", name, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError("server", f"The endpoint failed with {name}. Its log has the traceback.")


@dataclass
class _Choice:
    """How far one of a request's answers has come."""

    started: Started | None = None
    reply: Reply | None = None
    streamed: dict[str, list[str]] = field(default_factory=lambda: {"reasoning": [], "content": []})

    def missing_deltas(self, reply: Reply) -> list[Delta]:
        """Return the parts of the reply's texts that no delta has brought."""
        texts = [Delta("reasoning", reply.reasoning), Delta("content", reply.content)]
        if self.streamed["content"]:
            # The content is finished first, so that it stays in one block.
            texts.reverse()

        missing = []
        for whole in texts:
            streamed = "".join(self.streamed[whole.kind])
            if not whole.text.startswith(streamed):
                raise ApiError("server", f"The reply's {whole.kind} does not begin with what was streamed.")
            missing.append(Delta(whole.kind, whole.text[len(streamed) :]))
        return missing


class Relay(Response):
    """The response to one request.

    The status waits until there is something to send, so that an early error gets its own. Each answer is read in a
    task of its own, so that a slow client never holds up the backend.
    """

    def __init__(self, exchange: Exchange, error_format: ErrorFormat, keep_alive_seconds: float) -> None:
        super().__init__()
        self._exchange = exchange
        self._error_format = error_format
        self._keep_alive_seconds = keep_alive_seconds
        self._is_stream = exchange.request.stream
        self._answers = exchange.answers()
        self._choices = [_Choice() for _ in self._answers]
        self._news: asyncio.Queue[_News] = asyncio.Queue()
        #: The events that came before every choice was accepted.
        self._held: list[tuple[int, Delta | Reply]] = []
        self._is_stream_open = False
        self._has_sent_status = False
        self._unsent: list[str] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        tasks = [asyncio.create_task(self._read_answer(*numbered)) for numbered in enumerate(self._answers)]
        tasks.append(asyncio.create_task(self._watch_client(receive)))
        try:
            await self._relay(send)
        except (Exception, asyncio.CancelledError) as error:
            if not self._has_sent_status:
                raise
            await self._fail_late(as_api_error(error), send)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)

    async def _read_answer(self, choice: int, answer: AsyncGenerator[Event, None]) -> None:
        """Queue one answer's events. The reply waits for the generator's end, where a backend may still record it."""
        last: _News = ApiError("server", "The model's answer ended without a reply.")
        try:
            async with aclosing(answer):
                async for event in answer:
                    if isinstance(event, Reply):
                        last = (choice, event)
                    else:
                        self._news.put_nowait((choice, event))
        except Exception as error:
            last = error
        finally:
            self._news.put_nowait(last)

    async def _watch_client(self, receive: Receive) -> None:
        """Say when the client leaves, and until then, each time that it is due a sign of life."""
        while True:
            try:
                async with asyncio.timeout(self._keep_alive_seconds):
                    message = await receive()
            except TimeoutError:
                self._news.put_nowait("keep_alive")
                continue
            if message["type"] == "http.disconnect":
                self._news.put_nowait("client_left")
                return

    async def _relay(self, send: Send) -> None:
        while any(choice.reply is None for choice in self._choices):
            # Events that have piled up go out in one write.
            if self._unsent and self._news.empty():
                await self._flush(send, is_last=False)

            news = await self._news.get()
            if isinstance(news, Exception):
                raise news
            if news == "client_left":
                return
            if news == "keep_alive":
                self._unsent.append(self._sign_of_life())
            else:
                self._take(*news)

        self._unsent += self._ending()
        await self._flush(send, is_last=True)

    def _sign_of_life(self) -> str:
        if not self._is_stream:
            return "\n"  # JSON may begin with whitespace
        if not self._is_stream_open:
            return SSE_COMMENT
        return self._exchange.ping()

    def _take(self, choice: int, event: Event) -> None:
        """Note an event, and stream it once the backend has accepted every choice."""
        if isinstance(event, Started):
            self._choices[choice].started = event
        elif self._is_stream:
            self._held.append((choice, event))
        if isinstance(event, Reply):
            self._choices[choice].reply = event

        if self._is_stream and not self._is_stream_open and all(choice.started for choice in self._choices):
            self._unsent += self._exchange.open_stream(self._first_start())
            self._is_stream_open = True
        if self._is_stream_open:
            for numbered in self._held:
                self._unsent += self._stream(*numbered)
            self._held.clear()

    def _stream(self, choice: int, event: Delta | Reply) -> Iterator[str]:
        if isinstance(event, Reply):
            for delta in self._choices[choice].missing_deltas(event):
                yield from self._stream(choice, delta)
            yield from self._exchange.finish_choice(choice, event)
        elif event.text:
            self._choices[choice].streamed[event.kind].append(event.text)
            yield from self._exchange.stream_delta(choice, event)

    def _first_start(self) -> Started:
        """Return the first choice's `Started`, which gives the reply its id and its model."""
        started = self._choices[0].started
        assert started is not None
        return started

    def _ending(self) -> Iterator[str]:
        replies = [choice.reply for choice in self._choices if choice.reply]
        if self._is_stream:
            yield from self._exchange.close_stream(replies)
        else:
            yield to_json(self._exchange.whole(self._first_start(), replies))

    async def _fail_late(self, error: ApiError, send: Send) -> None:
        """Report an error that comes after the status 200 has gone out."""
        if self._is_stream:
            self._unsent += self._exchange.fail_stream(error)
            await self._flush(send, is_last=True)
            return
        # Clients would take a finished body for a reply. An unfinished one makes them raise, or try again.
        _, body = self._error_format(error)
        self._unsent.append(to_json(body))
        await self._flush(send, is_last=False)

    async def _flush(self, send: Send, is_last: bool) -> None:
        body = "".join(self._unsent).encode()
        self._unsent.clear()
        if not self._has_sent_status:
            self._has_sent_status = True
            headers = list(_STREAM_HEADERS if self._is_stream else _JSON_HEADERS)
            if is_last:
                headers.append((b"content-length", b"%d" % len(body)))
            await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body, "more_body": not is_last})
