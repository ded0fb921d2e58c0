"""The unit that every trainer, scorer and sampler works on."""

from dataclasses import dataclass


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
    """A prompt to answer once for each seed."""

    prompt: list[int]
    seeds: list[int]


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int
    #: 0 is greedy, and then log-probs are reported at temperature 1.
    temperature: float
    stop_ids: list[int]


@dataclass(frozen=True)
class Sample:
    """An answer's tokens, with the stop token if it finished, and the log-probs that the sampler drew them with."""

    tokens: list[int]
    log_probs: list[float]
