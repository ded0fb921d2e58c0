"""One RL step's answers, with all that the losses need to know about each of their tokens."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..algorithms.advantages import token_rewards
from ..trajectories import Group
from ..workers.specs import AnswerOutput, TrainingExample

#: A number for each trained token, as one array for each answer.
PerToken = Sequence[np.ndarray]


def per_token(outputs: Sequence[Sequence[AnswerOutput]]) -> PerToken:
    return [output.tokens for group in outputs for output in group]


def padded(rows: PerToken) -> Tensor:
    """Stack rows into a tensor [answers, longest answer], with zeros after each end."""
    stacked = np.zeros((len(rows), max(map(len, rows))), dtype=np.float32)
    for target, row in zip(stacked, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(stacked)


@dataclass(frozen=True)
class Experience:
    """One RL step's scored answers, in groups of equal size.

    Its arrays are those that the workers returned. A padded tensor is a copy of a whole step, so one is made only for
    an algorithm that reads it.
    """

    groups: list[Group]
    sampled_log_probs: PerToken
    old_log_probs: PerToken
    #: One for each answer, after shaping.
    rewards: Tensor
    kl_coef: float
    #: Whether any answer has a reward.
    is_scored: bool = True
    #: Each is None where there is no such model. The critic's values may also wait for its update.
    reference_log_probs: PerToken | None = None
    teacher_log_probs: PerToken | None = None
    values: PerToken | None = None

    @functools.cached_property
    def lengths(self) -> list[int]:
        """Each answer's trained tokens."""
        return [len(row) for row in self.sampled_log_probs]

    @functools.cached_property
    def mask(self) -> Tensor:
        """[answers, longest answer], True for real tokens."""
        lengths = torch.tensor(self.lengths)
        return torch.arange(max(self.lengths)) < lengths[:, None]

    @functools.cached_property
    def token_rewards(self) -> Tensor:
        """[answers, longest answer]: the KL penalty on every token, and the answer's reward on its last."""
        if self.reference_log_probs is None:
            kl = torch.zeros(self.mask.shape)
        else:
            kl = padded(self.old_log_probs) - padded(self.reference_log_probs)
        return token_rewards(self.rewards, kl, self.mask, self.kl_coef)

    def unpadded(self, values: Tensor) -> PerToken:
        """Turn a tensor [answers, longest answer], or [answers, 1], into a row for each answer, with no copy."""
        rows = values.expand(-1, max(self.lengths)).numpy()
        return [row[:length] for row, length in zip(rows, self.lengths, strict=True)]

    def tokens(self, indices: Sequence[int]) -> int:
        return sum(self.groups[index].trained_tokens for index in indices)

    def examples(self, indices: Sequence[int], **given: PerToken) -> list[TrainingExample]:
        """Make training examples of these groups, each with its own answers' part of what is `given`."""
        size = len(self.groups[0].answers)
        examples = []
        for index in indices:
            own = slice(index * size, (index + 1) * size)
            joined = {name: np.concatenate(rows[own]) for name, rows in given.items()}
            examples.append(TrainingExample(self.groups[index], joined))
        return examples
