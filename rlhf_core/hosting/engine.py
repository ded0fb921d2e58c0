"""The host's side of an engine: the replies that it is writing, and the messages that it is sent."""

import asyncio
import itertools
import secrets
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass

from ..endpoint.chat import ApiError, ChatRequest, Delta, Reply
from ..trajectories import SamplingOptions, TurnRequest
from .devices import Gpus
from .engine_messages import Add, Cancel, Outcome
from .served_models import ServedModel

#: A lower temperature is greedy. Dividing by it could overflow.
LOWEST_TEMPERATURE = 0.001
_SEEDS = 2**63


def turn_for(number: int, tokens: list[int], request: ChatRequest, model: ServedModel) -> TurnRequest:
    """Build the sampler's turn for a request. Where the request is silent, it samples from the whole vocabulary."""
    limit = model.plan.context_length - len(tokens)
    if request.max_tokens is not None:
        limit = min(limit, request.max_tokens)

    temperature = 1.0 if request.temperature is None else request.temperature
    if temperature < LOWEST_TEMPERATURE:
        temperature = 0.0
    top_k = None
    if request.top_k:
        top_k = min(request.top_k, len(model.dialogue.renderer.tokenizer))
    stop_ids = model.dialogue.renderer.stop_ids
    sampling = SamplingOptions(limit, temperature, stop_ids, top_p=request.top_p or 1.0, top_k=top_k)

    seed = secrets.randbelow(_SEEDS) if request.seed is None else request.seed % _SEEDS
    return TurnRequest(number, tokens, limit, seed, sampling)


@dataclass(frozen=True, eq=False)
class OpenReply:
    """A reply that an engine has begun."""

    engine: "Engine"
    number: int
    prompt_tokens: int
    outcomes: asyncio.Queue[Outcome]

    async def events(self) -> AsyncGenerator[Delta | Reply, None]:
        """Yield the deltas and then the whole reply, or raise an `ApiError`."""
        while True:
            outcome = await self.outcomes.get()
            if isinstance(outcome, ApiError):
                raise outcome
            yield outcome
            if isinstance(outcome, Reply):
                return


class Engine(ABC):
    """Writes the replies of one model, in one batch. It never waits for a client to read."""

    def __init__(self, model: ServedModel, gpus: Gpus) -> None:
        self.model = model
        self.gpus = gpus
        #: Why it has ended, if it has.
        self.failure: str | None = None
        #: Called whenever a place in the batch is freed.
        self.on_room: Callable[[], None] = lambda: None
        self._open: dict[int, OpenReply] = {}
        self._is_idle = asyncio.Event()
        self._is_idle.set()

    @abstractmethod
    async def load(self) -> None:
        """Start, and load the model. Raises an `RlhfError` that says why if that fails."""

    @abstractmethod
    def send(self, message: Add | Cancel) -> None:
        """Send a message, without waiting."""

    @abstractmethod
    async def stop(self) -> None:
        """End, and free all memory. It may be called again."""

    @property
    def free_places(self) -> int:
        """The number of further replies that it can write now."""
        if self.failure:
            return 0
        return self.model.plan.role.layout().batch_size - len(self._open)

    def begin(self, tokens: list[int], request: ChatRequest) -> OpenReply:
        """Begin a reply. It gets the lowest free number, which keeps the built-in sampler's passes full."""
        number = next(number for number in itertools.count() if number not in self._open)
        self.send(Add(turn_for(number, tokens, request, self.model), request))
        self._open[number] = OpenReply(self, number, len(tokens), asyncio.Queue())
        self._is_idle.clear()
        return self._open[number]

    def cancel(self, reply: OpenReply) -> None:
        """Stop writing a reply, unless it has ended. Its number is free once the engine has answered."""
        if self._open.get(reply.number) is reply:
            self.send(Cancel(reply.number))

    def receive(self, number: int, outcome: Outcome) -> None:
        """Pass on what the engine has written."""
        self._open[number].outcomes.put_nowait(outcome)
        if isinstance(outcome, Delta):
            return
        del self._open[number]
        if not self._open:
            self._is_idle.set()
        self.on_room()

    def fail(self, reason: str) -> None:
        """Record that the engine has ended, and end its open replies with an error."""
        self.failure = reason
        for number in list(self._open):
            self.receive(number, ApiError("server", "The model's engine ended during this reply. Send it again."))

    async def drain(self) -> None:
        """Wait until all its replies are written."""
        await self._is_idle.wait()
