"""Has a sampler write the replies to many requests in one batch. It runs in the thread that owns the sampler."""

from dataclasses import replace
from typing import NamedTuple

from ..environments.dialogue import Dialogue
from ..trajectories import Trajectory, TurnRequest, TurnWriter
from .chat import ChatRequest, Delta, Reply
from .turn_reader import TurnReader


class Written(NamedTuple):
    """A turn that has ended."""

    reply: Reply
    #: Its tokens and their log-probs. They include those of a stop string.
    turn: Trajectory
    has_malformed_call: bool


class ReplyWriter:
    """Adds stop strings, streaming and the parsing of turns to a `TurnWriter`. A turn's number is its `episode`."""

    def __init__(self, turns: TurnWriter, dialogue: Dialogue) -> None:
        self.turns = turns
        self.dialogue = dialogue
        self._readers: dict[int, TurnReader] = {}

    @property
    def is_busy(self) -> bool:
        """Whether any turn is unfinished."""
        return bool(self._readers)

    def add(self, turn: TurnRequest, request: ChatRequest) -> None:
        """Start to write the turn that answers a request."""
        reader = TurnReader(self.dialogue, turn, request)
        self.turns.add(replace(turn, is_watched=True))
        self._readers[turn.episode] = reader

    def step(self) -> list[tuple[int, Delta | Written]]:
        """Write one token of each turn. Return the text to stream and the turns that have ended, with their numbers."""
        events: list[tuple[int, Delta | Written]] = []
        for number, turn in self.turns.step().items():
            events.append((number, self._finish(number, turn)))

        for number, reader in list(self._readers.items()):
            if not reader.needs_watching:
                continue
            for delta in reader.follow(self.turns.written(number)):
                events.append((number, delta))
            if reader.has_met_stop_string:
                events.append((number, self.stop(number)))
        return events

    def stop(self, number: int) -> Written:
        """End an unfinished turn now."""
        return self._finish(number, self.turns.stop(number))

    def _finish(self, number: int, turn: Trajectory) -> Written:
        reader = self._readers.pop(number)
        reply = reader.reply(turn.tokens.tolist())
        return Written(reply, turn, reader.has_malformed_call)
