"""What a line of the log holds: a judgement, or the taking back of some."""

import hashlib
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

FORMAT = 1

Turns = list[dict[str, Any]]
#: Why a pair was asked: by chance, as the reward model was unsure, or for the gate.
Purpose = Literal["random", "unsure", "gate"]
Choice = Literal["first", "second", "tie", "both_bad", "skip", "good", "bad"]


def digest(*values: Any) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:20]


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="microseconds")


def key_of(turns: Turns) -> str:
    """Identify messages by what they say, so that a trip through a spreadsheet changes nothing."""
    return digest([(turn["role"], " ".join(turn["content"].split()), turn.get("tool_calls")) for turn in turns])


def subject_of(prompt: Turns, answers: Sequence[Turns]) -> str:
    """Identify what is judged, whatever the order of the answers."""
    return digest(key_of(prompt), sorted(map(key_of, answers)))


class Event(BaseModel, frozen=True):
    format: int = FORMAT
    labeller: str
    time: str = Field(default_factory=now)


class Judgement(Event, frozen=True):
    kind: Literal["pair", "rating"]
    id: str
    prompt: Turns
    #: The prompt in the data, if `prompt` is the start of an episode. It decides whether the judgement is held out.
    row_prompt: Turns | None = None
    tools: list[dict[str, Any]] | None = None
    answers: list[Turns]
    choice: Choice
    #: Whether `answers` are in the order in which the labeller saw them.
    as_shown: bool = False
    #: Of a pair that this workspace asked for: why, whose answers, and the reward of each at the time.
    purpose: Purpose | None = None
    model: str | None = None
    rewards: list[float] | None = None
    #: What the labeller wrote beside the choice. Nothing learns from it.
    comment: str | None = None

    @property
    def winner(self) -> int | None:
        return {"first": 0, "second": 1}.get(self.choice)

    @property
    def verdict(self) -> str:
        """What the judgement says, whichever answer stood on which side."""
        return self.choice if self.winner is None else key_of(self.answers[self.winner])


class Undo(Event, frozen=True):
    kind: Literal["undo"] = "undo"
    #: The judgement that is taken back.
    id: str


class Retraction(Event, frozen=True):
    """Takes out all judgements under a name, past and future, or lets them in again."""

    kind: Literal["retract", "restore"]


AnyEvent = Judgement | Undo | Retraction
_EVENTS: TypeAdapter[AnyEvent] = TypeAdapter(Annotated[AnyEvent, Field(discriminator="kind")])


def parse_event(line: bytes) -> AnyEvent:
    return _EVENTS.validate_json(line)
