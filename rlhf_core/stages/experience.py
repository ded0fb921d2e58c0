"""One PPO step's answers, with all that the losses need to know about each of their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..modeling.groups import Group
from ..workers.specs import AnswerOutput, Example


def padded(rows: Sequence[Sequence[float] | np.ndarray]) -> Tensor:
    """Stack rows into a tensor [answers, longest answer], with zeros after each end."""
    return pad_sequence([torch.tensor(row, dtype=torch.float32) for row in rows], batch_first=True)


def per_token(outputs: Sequence[Sequence[AnswerOutput]]) -> Tensor:
    return padded([output.tokens for group in outputs for output in group])


@dataclass(frozen=True)
class Experience:
    """One RL step's scored answers, in groups of equal size. Tensors but `rewards` are [answers, longest answer]."""

    groups: list[Group]
    mask: Tensor
    sampled_log_probs: Tensor
    old_log_probs: Tensor
    reference_log_probs: Tensor
    #: One for each answer, after shaping.
    rewards: Tensor
    #: The KL penalty on every token, and the answer's reward on its last.
    token_rewards: Tensor
    #: The critic's, unless there is none or its update will give them.
    values: Tensor | None
    teacher_log_probs: Tensor | None = None

    def tokens(self, indices: Sequence[int]) -> int:
        return sum(self.groups[index].trained_tokens for index in indices)

    def examples(self, indices: Sequence[int], **given: Tensor) -> list[Example]:
        """Make training examples of these groups, each with its own tokens' part of the `given` tensors."""
        size = len(self.groups[0].answers)
        rows = [slice(index * size, (index + 1) * size) for index in indices]
        return [
            Example(self.groups[index], {name: values[row][self.mask[row]].numpy() for name, values in given.items()})
            for index, row in zip(indices, rows, strict=True)
        ]
