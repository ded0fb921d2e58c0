"""What the host and its engine's process send each other: pickles, each after its length, over a private socket."""

import pickle
from dataclasses import dataclass

from ..endpoint.chat import ApiError, ChatRequest, Delta, Reply
from ..trajectories import TurnRequest
from ..workers.specs import SamplerSpec

LENGTH_BYTES = 8

#: A piece of a reply, the whole of it, or why there is none.
Outcome = Delta | Reply | ApiError
#: What the engine sends after each step, by the replies' numbers. An empty list only shows that it is at work.
Outcomes = list[tuple[int, Outcome]]


@dataclass(frozen=True)
class Load:
    """The host's first message. The engine answers with None once it is ready, or with an `RlhfError`."""

    spec: SamplerSpec
    #: It may be `auto`.
    precision: str


@dataclass(frozen=True)
class Add:
    """Has the engine begin a reply."""

    turn: TurnRequest
    request: ChatRequest


@dataclass(frozen=True)
class Cancel:
    """Has the engine end a reply that nobody waits for."""

    number: int


def frame(message: object) -> bytes:
    """Return the bytes that carry a message."""
    body = pickle.dumps(message)
    return len(body).to_bytes(LENGTH_BYTES) + body
