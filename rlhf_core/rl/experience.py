"""One RL step's scored answers, with all that the losses need to know about each of their tokens."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..algorithms.advantages import token_rewards
from ..rewards.totals import Reward
from ..storage.samples import Answer
from ..trajectories import Group, Trajectory
from ..workers.specs import AnswerOutput, TrainingExample

#: A number for each trained token, as one array for each answer.
PerToken = Sequence[np.ndarray]


def per_token(outputs: Sequence[Sequence[AnswerOutput]]) -> PerToken:
    """List a model's log-probs or values, with one array for each answer."""
    return [output.tokens for group in outputs for output in group]


def sampled_log_probs(samples: Sequence[Sequence[Trajectory]]) -> PerToken:
    """List the log-probs that the sampler drew the tokens with, with one array for each answer."""
    return [sample.log_probs for answers in samples for sample in answers]


def padded(rows: PerToken) -> Tensor:
    """Stack rows into a tensor [answers, longest answer], with zeros after each end."""
    longest = max(len(row) for row in rows)
    stacked = np.zeros((len(rows), longest), dtype=np.float32)
    for target, row in zip(stacked, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(stacked)


@dataclass(frozen=True)
class Experience:
    """What the policy learns from in one RL step. All groups have the same number of answers.

    The arrays are those that the workers returned. A padded tensor is a copy of a whole step, so one is made only for
    an algorithm that reads it.
    """

    groups: list[Group]
    #: A row for each answer, as `rlhf samples` shows it.
    answers: list[Answer]
    #: Each answer's reward as the scorers gave it.
    raw_rewards: list[Reward]
    #: Each answer's reward after shaping. These are learnt from.
    rewards: Tensor
    kl_coef: float
    sampled_log_probs: PerToken
    #: The policy's log-probs before the update. They are the sampler's if the policy has made no pass.
    old_log_probs: PerToken
    has_policy_pass: bool
    #: Each of these is None where there is no such model. The critic's values may also wait for its update.
    reference_log_probs: PerToken | None = None
    teacher_log_probs: PerToken | None = None
    values: PerToken | None = None

    @property
    def is_scored(self) -> bool:
        """Whether any answer has a reward."""
        return any(reward.total is not None for reward in self.raw_rewards)

    @functools.cached_property
    def lengths(self) -> list[int]:
        """The number of trained tokens in each answer."""
        return [len(row) for row in self.sampled_log_probs]

    @functools.cached_property
    def mask(self) -> Tensor:
        """A tensor [answers, longest answer] that is True for real tokens."""
        lengths = torch.tensor(self.lengths)
        return torch.arange(max(self.lengths)) < lengths[:, None]

    @functools.cached_property
    def token_rewards(self) -> Tensor:
        """A tensor [answers, longest answer] with the KL penalty on every token, and the reward on the last one."""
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
        """Count the trained tokens of these groups."""
        return sum(self.groups[index].trained_tokens for index in indices)

    def examples(self, indices: Sequence[int], **inputs: PerToken) -> list[TrainingExample]:
        """Make training examples of these groups. Each gets its own answers' rows of the `inputs` of the loss."""
        size = len(self.groups[0].answers)
        examples = []
        for index in indices:
            answers = slice(index * size, (index + 1) * size)
            joined = {name: np.concatenate(rows[answers]) for name, rows in inputs.items()}
            examples.append(TrainingExample(self.groups[index], joined))
        return examples
