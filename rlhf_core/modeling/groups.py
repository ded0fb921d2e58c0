"""The unit that every trainer, scorer and sampler works on."""

import itertools
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol


@dataclass(frozen=True)
class Group:
    """A prompt and its answers as token ids: one answer for SFT, chosen then rejected for a pair, n for samples.

    The prompt and each answer hold at least one token. A finished answer ends with its terminator.
    """

    prompt: list[int]
    answers: list[list[int]]
    #: For each answer, which tokens carry a loss. None means all; later user turns of a chat are False.
    trained: list[list[bool]] | None = None

    def only(self, answer: int) -> "Group":
        return Group(self.prompt, [self.answers[answer]], self.trained and [self.trained[answer]])

    @property
    def tokens(self) -> int:
        """Tokens that a forward pass computes, with the prompt counted once."""
        return len(self.prompt) + sum(map(len, self.answers))

    @property
    def trained_tokens(self) -> int:
        if self.trained is None:
            return sum(map(len, self.answers))
        return sum(map(sum, self.trained))


@dataclass(frozen=True)
class Request:
    """A prompt to answer, or to play an episode from, once for each seed."""

    prompt: list[int]
    seeds: list[int]
    #: What an environment is given of the prompt's row.
    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    fields: dict[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    #: 0 is greedy, and then log-probs are reported at temperature 1.
    temperature: float
    stop_ids: list[int]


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


@dataclass(frozen=True)
class Trajectory:
    """All that follows a prompt: the policy's turns and the observations between them. An answer is one turn.

    It ends with a token of the policy, which is a stop token if the last turn finished.
    """

    tokens: list[int]
    #: Those that the sampler drew the policy's tokens with.
    log_probs: list[float]
    #: Which tokens are the policy's. None means all.
    trained: list[bool] | None = None
    #: An episode's own first prompt, and its messages.
    prompt: list[int] | None = None
    transcript: Transcript | None = None
    #: The steps of RL that the sampler's weights had taken.
    version: int = 0

    @property
    def mask(self) -> list[bool]:
        return self.trained or [True] * len(self.tokens)

    @property
    def own_tokens(self) -> list[int]:
        return list(itertools.compress(self.tokens, self.mask))

    @property
    def has_failed(self) -> bool:
        return bool(self.transcript and self.transcript.problem)


@dataclass(frozen=True)
class Turn:
    """A request for the policy's next turn. `tokens` go on from those of the episode's last turn."""

    episode: int
    tokens: list[int]
    limit: int
    seed: int


class TurnWriter(Protocol):
    """Writes the turns of many episodes side by side. They may join at any time."""

    @property
    def is_busy(self) -> bool: ...

    def add(self, turn: Turn) -> None: ...

    def step(self) -> dict[int, Trajectory]:
        """Write a token of each turn. Returns those that have ended, by episode."""

    def forget(self, episode: int) -> None:
        """Free what was kept for the episode's next turn."""
