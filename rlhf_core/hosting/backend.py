"""Answers the endpoint's requests: it admits each, tokenises it, and hands it to the present engine in its turn."""

import asyncio
import hmac
import uuid
from collections.abc import AsyncGenerator, Callable
from concurrent.futures import ThreadPoolExecutor

from ..endpoint.chat import ApiError, ChatRequest, Event, Reply, Started
from ..endpoint.prompts import prompt_tokens
from .engine import Engine, OpenReply
from .limits import Limits, RateLimit
from .served_models import ServedModel

#: The prompts that are tokenised at once. A long one takes seconds, and much memory.
TOKENISING_THREADS = 4
#: When a client that was refused for lack of room should come back.
RETRY_SECONDS = 5

#: Has a finished exchange stored, given its id and the name of its model. It must not block.
Record = Callable[[str, str, ChatRequest, Reply], object]


def _tokenise(model: ServedModel, request: ChatRequest) -> list[int]:
    """Tokenise a request, and refuse one that leaves no room for a reply."""
    context = model.plan.context_length
    limit = f"This model's maximum context length is {context:,} tokens, for the prompt and the reply together."

    characters = sum(len(message["content"]) for message in request.messages)
    if characters > context * model.longest_token:
        raise ApiError("context_length", f"{limit} The prompt is too long: it has {characters:,} characters.")
    tokens = prompt_tokens(model.dialogue, request)
    if len(tokens) >= context:
        raise ApiError("context_length", f"{limit} The prompt is too long: it has {len(tokens):,} tokens.")
    return tokens


def _as_bytes(key: str) -> bytes:
    return key.encode(errors="backslashreplace")


class HostBackend:
    """The endpoint's `Backend`. Requests wait, in order, while the batch is full or there is no engine."""

    def __init__(self, key: str, limits: Limits, model: ServedModel) -> None:
        self.limits = limits
        #: With None, nothing of a conversation is kept.
        self.record: Record | None = None
        #: The model of the last engine, or of the first while that loads.
        self.model = model
        #: Whether it takes no more requests.
        self.is_closed = False
        self._key = _as_bytes(key)
        self._rate = RateLimit(limits.requests_per_minute)
        self._tokenisers = ThreadPoolExecutor(TOKENISING_THREADS, "tokenising")

        self._engine: Engine | None = None
        self._has_given_up = False
        #: The request that holds this lock is the next to begin.
        self._head_of_line = asyncio.Lock()
        self._may_have_room = asyncio.Event()
        self._waiting = 0
        self._open = 0
        self._is_idle = asyncio.Event()
        self._is_idle.set()

    # What the endpoint calls.

    def admit(self, key: str) -> None:
        """Refuse a wrong key, and a request past the rate limit."""
        if not hmac.compare_digest(_as_bytes(key), self._key):
            raise ApiError("authentication", "The API key is not this host's.")
        self._rate.count()

    def model_name(self) -> str:
        """Return the name of the model that is being served."""
        return self.model.name

    async def answer(self, key: str, request: ChatRequest) -> AsyncGenerator[Event, None]:
        """Yield a reply's events. One model writes all of it, and `Started` names that model."""
        if request.only_counts:
            model = self.model
            yield Started("", model.name, len(await self._tokenise(model, request)))
            return

        self._require_room()
        self._open += 1
        self._is_idle.clear()
        reply = None
        try:
            reply = await self._begin_in_turn(request)
            started = Started(uuid.uuid4().hex, reply.engine.model.name, reply.prompt_tokens)
            yield started
            async for event in reply.events():
                if isinstance(event, Reply) and self.record:  # before the client has it, so that a thumb finds it
                    self.record(started.id, started.model, request, event)
                yield event
        finally:
            if reply:
                reply.engine.cancel(reply)
            self._open -= 1
            if not self._open:
                self._is_idle.set()

    # What the supervisor calls.

    def use(self, engine: Engine) -> None:
        """Send the waiting requests, and all later ones, to this engine."""
        self._engine = engine
        self.model = engine.model
        engine.on_room = self._may_have_room.set
        self._may_have_room.set()

    def hold(self) -> None:
        """Have requests wait for the next engine."""
        self._engine = None

    def give_up(self) -> None:
        """End the waiting requests with an error, because no engine will come."""
        self._has_given_up = True
        self._may_have_room.set()

    async def close(self) -> None:
        """Take no more requests, and wait until the open ones have ended."""
        self.is_closed = True
        await self._is_idle.wait()

    def _require_room(self) -> None:
        if self.is_closed:
            raise ApiError("overloaded", "The host is shutting down.", RETRY_SECONDS)
        free_places = self._engine.free_places if self._engine else 0
        if self._waiting >= free_places + self.limits.max_waiting:
            message = f"The host is busy, and lets only {self.limits.max_waiting:,} requests wait (--max-waiting)."
            raise ApiError("overloaded", message, RETRY_SECONDS)

    async def _begin_in_turn(self, request: ChatRequest) -> OpenReply:
        self._waiting += 1
        try:
            # Before it waits, so that a prompt that is too long is refused at once.
            model = self.model
            tokens = await self._tokenise(model, request)
            async with self._head_of_line:
                engine = await self._engine_with_room()
                while engine.model is not model:
                    model = engine.model
                    tokens = await self._tokenise(model, request)
                    engine = await self._engine_with_room()
                return engine.begin(tokens, request)
        finally:
            self._waiting -= 1

    async def _tokenise(self, model: ServedModel, request: ChatRequest) -> list[int]:
        return await asyncio.get_running_loop().run_in_executor(self._tokenisers, _tokenise, model, request)

    async def _engine_with_room(self) -> Engine:
        while not (self._engine and self._engine.free_places):
            if self._has_given_up:
                raise ApiError("server", "The host has no model, and is shutting down.")
            self._may_have_room.clear()
            await self._may_have_room.wait()
        return self._engine
