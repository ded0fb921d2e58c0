"""The events in the log of judgements: a judgement, a thumb, the undoing of either, and a retraction."""

import hashlib
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, TypeAdapter

FORMAT = 1
#: Stands in the place of a labeller for all users of an application, whose names stay out of the log.
END_USERS = "end users"

Turns = list[dict[str, Any]]
#: Why a pair was asked: at random, because the reward model was unsure, or for the promotion gate.
Purpose = Literal["random", "unsure", "gate"]
Choice = Literal["first", "second", "tie", "both_bad", "skip", "good", "bad"]


def digest(*values: Any) -> str:
    """Return a short hash of the values."""
    text = json.dumps(values, sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:20]


def now() -> str:
    """Return the current time in UTC, as text that sorts in the order of time."""
    return datetime.now(UTC).isoformat(timespec="microseconds")


def key_of(turns: Turns) -> str:
    """Return a hash of messages that ignores their spacing, which a trip through a spreadsheet may change."""
    contents = []
    for turn in turns:
        text = " ".join(turn["content"].split())
        contents.append((turn["role"], text, turn.get("tool_calls")))
    return digest(contents)


def subject_of(prompt: Turns, answers: Sequence[Turns]) -> str:
    """Return the *subject* of a judgement: a hash of the prompt and the answers, whatever their order."""
    answer_keys = sorted(key_of(answer) for answer in answers)
    return digest(key_of(prompt), answer_keys)


class Event(BaseModel, frozen=True):
    """The fields that every line of the log has."""

    format: int = FORMAT
    labeller: str
    time: str = Field(default_factory=now)


class Judgement(Event, frozen=True):
    """One labeller's choice between two answers, or their rating of a single answer."""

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
    #: For a pair that this workspace asked about: why it asked, which model answered, and the rewards at the time.
    purpose: Purpose | None = None
    model: str | None = None
    rewards: list[float] | None = None
    #: The task of the prompt, for a pair that a workspace with `tasks` asked about.
    task: str | None = None
    #: What the labeller wrote beside the choice. Nothing learns from it.
    comment: str | None = None

    @property
    def winner(self) -> int | None:
        """The index of the preferred answer, or None if the choice prefers neither."""
        return {"first": 0, "second": 1}.get(self.choice)

    @property
    def verdict(self) -> str:
        """The hash of the preferred answer, or else the choice. It does not depend on the order of the answers."""
        if self.winner is None:
            return self.choice
        return key_of(self.answers[self.winner])

    @property
    def subject(self) -> str:
        """The hash of the prompt and the answers."""
        return subject_of(self.prompt, self.answers)


class Thumb(Event, frozen=True):
    """An end user's rating of a recorded reply. The latest thumb on a reply is the one that counts."""

    kind: Literal["thumb"] = "thumb"
    labeller: str = END_USERS
    #: The reply's id. Its text is in the store of conversations.
    reply: str
    choice: Literal["good", "bad"]


class Undo(Event, frozen=True):
    """Takes back the judgement with this id, or all thumbs on the reply with this id."""

    kind: Literal["undo"] = "undo"
    id: str


class Retraction(Event, frozen=True):
    """Takes all of a labeller's judgements out of use, past and future, or restores them."""

    kind: Literal["retract", "restore"]


AnyEvent = Judgement | Thumb | Undo | Retraction
_EVENTS: TypeAdapter[AnyEvent] = TypeAdapter(Annotated[AnyEvent, Field(discriminator="kind")])


def parse_event(line: bytes) -> AnyEvent:
    """Parse one line of the log. Raises `ValueError` if it is not an event."""
    return _EVENTS.validate_json(line)
