"""The data types that samplers, scorers and trainers exchange.

A sampler answers a `SamplingRequest` with one `Trajectory` for each seed. Trainers and scorers read a prompt and its
answers as a `Group`. An episode with an environment also has a `Transcript`, and a `TurnWriter` writes its turns.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeVar

import numpy as np

from .trees import Tree

#: An answer's token ids. Prepared rows use lists. Sampled answers can be very long, so they use arrays.
Tokens = TypeVar("Tokens", list[int], np.ndarray)


class Branch(NamedTuple):
    """A place where an answer's tokens do not follow the token before them. It makes the answer a tree.

    An agent's episode has one wherever it retries, summarises or starts a sub-agent. The branch's tokens run up to the
    next branch. They attend to each other, to `parent`, and to all that `parent` attends to. Both indices count the
    prompt's tokens and then the answer's.
    """

    #: The branch's first token.
    start: int
    #: The earlier token that it follows, or -1 if it begins a context from nothing.
    parent: int

    def shifted(self, count: int) -> "Branch":
        """Return this branch as it is when `count` more tokens come before the prompt."""
        if self.parent < 0:
            return Branch(self.start + count, -1)
        return Branch(self.start + count, self.parent + count)


@dataclass(frozen=True)
class Group(Generic[Tokens]):
    """A prompt and its answers, as token ids.

    An SFT row has one answer, a preference pair has the chosen and then the rejected one, and a rollout has one for
    each sample. The prompt and each answer hold at least one token. A finished answer ends with its stop token.
    """

    prompt: list[int]
    answers: list[Tokens]
    #: For each answer, which tokens carry a loss. None means all of them. A chat's later user turns are False.
    trained: list[Any] | None = None
    #: For each answer, its branches in order. None means that no answer has any.
    branches: list[Sequence[Branch]] | None = None

    def only(self, *answers: int) -> "Group":
        """Return a group with the same prompt, and only the answers at these indices."""
        kept_answers = [self.answers[index] for index in answers]
        trained = self.trained
        if trained:
            trained = [trained[index] for index in answers]
        branches = self.branches
        if branches:
            branches = [branches[index] for index in answers]
        return Group(self.prompt, kept_answers, trained, branches)

    @property
    def has_branches(self) -> bool:
        """Whether any answer is a tree."""
        return any(self.branches or ())

    def branches_of(self, answer: int) -> Sequence[Branch]:
        """Return the branches of the answer at this index."""
        if self.branches is None:
            return ()
        return self.branches[answer]

    def tree(self, answer: int) -> Tree:
        """Return the tree of the prompt and the answer at this index."""
        return Tree(len(self.prompt) + len(self.answers[answer]), self.branches_of(answer))

    def sequence_lengths(self, answer: int) -> list[int]:
        """Return the length of each sequence in the prompt and this answer. One that branches has one for each leaf."""
        if not self.branches_of(answer):
            return [len(self.prompt) + len(self.answers[answer])]
        tree = self.tree(answer)
        return [tree.depth(leaf) for leaf in tree.leaves()]

    @property
    def longest_sequence(self) -> int:
        """The most tokens that any token attends to, with itself."""
        lengths = [max(self.sequence_lengths(answer)) for answer in range(len(self.answers))]
        return max(lengths, default=len(self.prompt))

    @property
    def tokens(self) -> int:
        """The number of tokens that a forward pass computes, with the prompt counted once."""
        return len(self.prompt) + sum(len(answer) for answer in self.answers)

    @property
    def unshared_tokens(self) -> int:
        """The number of tokens with each sequence counted whole, as other tools count them."""
        return sum(sum(self.sequence_lengths(answer)) for answer in range(len(self.answers)))

    @property
    def trained_lengths(self) -> list[int]:
        """The number of tokens that carry a loss, for each answer."""
        if self.trained is None:
            return [len(answer) for answer in self.answers]
        return [int(np.count_nonzero(mask)) for mask in self.trained]

    @property
    def trained_tokens(self) -> int:
        """The number of tokens that carry a loss, in all answers together."""
        return sum(self.trained_lengths)


@dataclass(frozen=True)
class SamplingRequest:
    """A prompt to answer, or to play an episode from, once for each seed."""

    prompt: list[int]
    seeds: list[int]
    #: The prompt row's messages, tools and other fields. Only an environment reads them.
    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    fields: dict[str, Any] = field(default_factory=dict)
    #: The name of the prompt's task, which decides its environment.
    task: str = ""
    #: The task's limit. With None, that of the `SamplingOptions` holds.
    max_new_tokens: int | None = None


@dataclass(frozen=True)
class SamplingOptions:
    """The settings with which a sampler generates answers."""

    max_new_tokens: int
    #: 0 is greedy, and then log-probs are reported at temperature 1.
    temperature: float
    stop_ids: list[int]
    #: Whether the engines also decode each answer, which spares the driver that work.
    with_text: bool = False
    #: These two cut off the unlikely tokens. The sampler's log-probs are then not to be used.
    top_p: float = 1.0
    top_k: int | None = None

    @property
    def is_truncated(self) -> bool:
        """Whether unlikely tokens are cut off."""
        return self.top_p < 1 or self.top_k is not None

    def limit_for(self, request: SamplingRequest) -> int:
        """Return the most tokens that an answer to this request may have."""
        return request.max_new_tokens or self.max_new_tokens


#: Why an episode ended.
Ending = Literal["done", "max_turns", "max_new_tokens", "turn_limit", "crashed", "timeout"]


@dataclass
class Transcript:
    """The messages of an episode, with its reward, its counts and the reason that it ended."""

    messages: list[dict[str, Any]] = field(default_factory=list)
    tools: list[dict[str, Any]] | None = None
    #: How many of the messages come before the policy's first turn.
    opening: int = 0
    turns: int = 0
    #: The number of tool calls that could not be read or run.
    bad_calls: int = 0
    #: The sum of the environment's rewards. None if it has no `step` to give any.
    reward: float | None = None
    ending: Ending = "max_turns"
    #: What went wrong, if the environment crashed or hung.
    problem: str | None = None
    #: The first exception that a tool raised.
    tool_error: str | None = None
    #: The start of the observation that did not fit the token limit, if that ended the episode.
    left_out: str | None = None
    #: The name of the task that was played.
    task: str = ""
    #: An agent's conversations other than its last, which is `messages`. Each ends with a turn of the policy.
    other_conversations: list[list[dict[str, Any]]] = field(default_factory=list)
    #: Whether an agent ran the episode, and not an environment.
    is_agent: bool = False
    #: How much of `max_new_tokens` an agent has used.
    new_tokens: int = 0


def opens_differently(transcripts: Sequence[Transcript]) -> bool:
    """Return whether an agent's episodes ended in conversations with different openings, such as its own summaries.

    They then have only the row's prompt in common.
    """
    openings = [transcript.messages[: transcript.opening] for transcript in transcripts]
    has_changed_context = any(transcript.other_conversations for transcript in transcripts)
    return has_changed_context and any(opening != openings[0] for opening in openings)


@dataclass(frozen=True, eq=False)
class Trajectory:
    """The tokens that follow a prompt: the policy's turns, and the observations between them.

    A plain answer is a trajectory of one turn. The last token is always the policy's, and is
    a stop token if the last turn finished.
    """

    tokens: np.ndarray
    #: The sampler's log-prob for each of the policy's tokens. Observations have none.
    log_probs: np.ndarray
    #: Which tokens are the policy's. None means all.
    trained: np.ndarray | None = None
    #: An episode's own first prompt, and its messages.
    prompt: list[int] | None = None
    transcript: Transcript | None = None
    #: Where an agent's episode leaves one context for another. Its last conversation ends at the last token.
    branches: Sequence[Branch] = ()
    #: The number of RL steps that the sampler's weights had been trained for.
    version: int = 0
    #: The policy's last turn, decoded. It is empty unless `SamplingOptions.with_text` asked for it.
    text: str = ""

    @classmethod
    def of(
        cls, tokens: Sequence[int], log_probs: Sequence[float], trained: Sequence[bool] | None = None, **details: Any
    ) -> "Trajectory":
        """Build a trajectory from lists. A token and its log-prob take 8 bytes in arrays, and about 70 in lists."""
        mask = None if trained is None else np.array(trained, dtype=bool)
        return cls(np.array(tokens, dtype=np.int32), np.array(log_probs, dtype=np.float32), mask, **details)

    @property
    def mask(self) -> np.ndarray:
        """True for each token that the policy wrote, and False for each token of an observation."""
        if self.trained is None:
            return np.ones(len(self.tokens), dtype=bool)
        return self.trained

    @property
    def own_tokens(self) -> np.ndarray:
        """The tokens that the policy wrote, without the observations."""
        if self.trained is None:
            return self.tokens
        return self.tokens[self.trained]

    @property
    def new_tokens(self) -> int:
        """The number of tokens that count towards `max_new_tokens`. An agent's `prompt` may be any of its requests."""
        if self.transcript and self.transcript.is_agent:
            return self.transcript.new_tokens
        return len(self.tokens)

    @property
    def last_turn_start(self) -> int:
        """The index of the first token of the policy's last turn."""
        start = 0
        observation_indices = np.flatnonzero(~self.mask)
        if len(observation_indices) > 0:
            start = int(observation_indices[-1]) + 1
        if self.branches:  # a retry begins with the policy's own tokens
            assert self.prompt
            start = max(start, self.branches[-1].start - len(self.prompt))
        return start

    def last_conversation(self) -> "Trajectory":
        """Return the path to the last token as a trajectory with no branches, whose prompt ends at its first turn."""
        if not self.branches:
            return self
        assert self.prompt
        tokens = np.concatenate([np.array(self.prompt, dtype=np.int32), self.tokens])
        is_own = np.concatenate([np.zeros(len(self.prompt), dtype=bool), self.mask])
        log_probs = np.zeros(len(tokens), dtype=np.float32)
        log_probs[is_own] = self.log_probs

        path = Tree(len(tokens), self.branches).path(len(tokens) - 1)
        opening, rest = np.split(path, [np.argmax(is_own[path])])
        return replace(
            self,
            prompt=tokens[opening].tolist(),
            tokens=tokens[rest],
            trained=is_own[rest],
            log_probs=log_probs[rest[is_own[rest]]],
            branches=(),
        )

    @property
    def has_failed(self) -> bool:
        """Whether this is an episode whose environment crashed or hung."""
        return bool(self.transcript and self.transcript.problem)


@dataclass(frozen=True)
class TurnRequest:
    """A request for the policy's next turn in an episode."""

    #: The episode's number.
    episode: int
    #: The whole episode so far. It starts with the tokens of the last request, so the prefix cache can be reused.
    tokens: list[int]
    #: The largest number of tokens that the turn may have.
    limit: int
    seed: int
    #: The turn's own temperature and cut-offs. With None, those of the writer hold.
    sampling: SamplingOptions | None = None
    #: Another episode, and the number of first tokens that its cache has in common with these.
    shares: tuple[int, int] | None = None
    #: Whether `written` and `stop` have to give its tokens before it has ended.
    is_watched: bool = False


class TurnWriter(Protocol):
    """A sampler that writes the turns of many episodes in one batch. A turn may be added at any time."""

    #: The most tokens that a prompt and its turn may have together. None means any number.
    positions: int | None

    @property
    def is_busy(self) -> bool:
        """Whether any turn is unfinished."""

    def add(self, turn: TurnRequest) -> None:
        """Add a turn to those that are being written."""

    def step(self) -> dict[int, Trajectory]:
        """Write one token of each turn, and return the turns that have ended, by episode."""

    def written(self, episode: int) -> Sequence[int]:
        """Return the tokens that an unfinished turn has so far."""

    def stop(self, episode: int) -> Trajectory:
        """End an unfinished turn now, and return it. It may have no tokens."""

    def forget(self, episode: int) -> None:
        """Free the cache that was kept for an episode's next turn."""
