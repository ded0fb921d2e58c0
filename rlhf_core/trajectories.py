"""The unit that every trainer, scorer and sampler works on."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, Literal, Protocol, TypeVar

import numpy as np

#: An answer's token ids. Prepared rows have lists, and sampled answers, which can be very long, have arrays.
Tokens = TypeVar("Tokens", list[int], np.ndarray)


@dataclass(frozen=True)
class Group(Generic[Tokens]):
    """A prompt and its answers as token ids: one answer for SFT, chosen then rejected for a pair, n for samples.

    The prompt and each answer hold at least one token. A finished answer ends with its terminator.
    """

    prompt: list[int]
    answers: list[Tokens]
    #: For each answer, which tokens carry a loss. None means all; later user turns of a chat are False.
    trained: list[Any] | None = None

    def only(self, *answers: int) -> "Group":
        """The same prompt with only these of its answers."""
        trained = self.trained and [self.trained[number] for number in answers]
        return Group(self.prompt, [self.answers[number] for number in answers], trained)

    @property
    def tokens(self) -> int:
        """Tokens that a forward pass computes, with the prompt counted once."""
        return len(self.prompt) + sum(map(len, self.answers))

    @property
    def unshared_tokens(self) -> int:
        """Tokens with the prompt counted once for each answer, as other tools count them."""
        return sum(len(self.prompt) + len(answer) for answer in self.answers)

    @property
    def trained_lengths(self) -> list[int]:
        """Each answer's tokens that carry a loss."""
        if self.trained is None:
            return [len(answer) for answer in self.answers]
        return [int(np.count_nonzero(mask)) for mask in self.trained]

    @property
    def trained_tokens(self) -> int:
        return sum(self.trained_lengths)


@dataclass(frozen=True)
class SamplingRequest:
    """A prompt to answer, or to play an episode from, once for each seed."""

    prompt: list[int]
    seeds: list[int]
    #: What an environment is given of the prompt's row.
    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class SamplingOptions:
    max_new_tokens: int
    #: 0 is greedy, and then log-probs are reported at temperature 1.
    temperature: float
    stop_ids: list[int]
    #: Whether the engines also decode each answer, which spares the driver that work.
    with_text: bool = False


Ending = Literal["done", "max_turns", "max_new_tokens", "crashed", "timeout"]


@dataclass
class Transcript:
    """An episode as messages, with how it went."""

    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    #: How many of the messages come before the policy's first turn.
    opening: int = 0
    turns: int = 0
    #: Tool calls that could not be read or run.
    bad_calls: int = 0
    #: The sum of the environment's rewards. None if it has no `step` to give any.
    reward: float | None = None
    ending: Ending = "max_turns"
    #: What went wrong, if the environment crashed or hung.
    problem: str | None = None
    #: The first exception that a tool raised.
    tool_error: str | None = None
    #: How the observation begins that ended the episode by not fitting.
    left_out: str | None = None


@dataclass(frozen=True, eq=False)
class Trajectory:
    """All that follows a prompt: the policy's turns and the observations between them. An answer is one turn.

    It ends with a token of the policy, which is a stop token if the last turn finished.
    """

    tokens: np.ndarray
    #: Those that the sampler drew the policy's tokens with.
    log_probs: np.ndarray
    #: Which tokens are the policy's. None means all.
    trained: np.ndarray | None = None
    #: An episode's own first prompt, and its messages.
    prompt: list[int] | None = None
    transcript: Transcript | None = None
    #: The steps of RL that the sampler's weights had taken.
    version: int = 0
    #: The policy's last turn, decoded. It is empty unless `Sampling.with_text` asked for it.
    text: str = ""

    @classmethod
    def of(
        cls, tokens: Sequence[int], log_probs: Sequence[float], trained: Sequence[bool] | None = None, **details: Any
    ) -> "Trajectory":
        """Make one from lists. In arrays a token and its log-prob take 8 bytes, and in lists about 70."""
        mask = None if trained is None else np.array(trained, dtype=bool)
        return cls(np.array(tokens, dtype=np.int32), np.array(log_probs, dtype=np.float32), mask, **details)

    @property
    def mask(self) -> np.ndarray:
        return np.ones(len(self.tokens), dtype=bool) if self.trained is None else self.trained

    @property
    def own_tokens(self) -> np.ndarray:
        return self.tokens if self.trained is None else self.tokens[self.trained]

    @property
    def last_turn_start(self) -> int:
        """Where among the tokens the policy's last turn begins."""
        observed = np.flatnonzero(~self.mask)
        return int(observed[-1]) + 1 if len(observed) else 0

    @property
    def has_failed(self) -> bool:
        return bool(self.transcript and self.transcript.problem)


@dataclass(frozen=True)
class TurnRequest:
    """A request for the policy's next turn. `tokens` go on from those of the episode's last turn."""

    episode: int
    tokens: list[int]
    limit: int
    seed: int


class TurnWriter(Protocol):
    """Writes the turns of many episodes side by side. They may join at any time."""

    @property
    def is_busy(self) -> bool: ...

    def add(self, turn: TurnRequest) -> None: ...

    def step(self) -> dict[int, Trajectory]:
        """Write a token of each turn. Returns those that have ended, by episode."""

    def forget(self, episode: int) -> None:
        """Free what was kept for the episode's next turn."""
