"""One PPO step's answers, with all that the losses need to know about each of their tokens."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..modeling.groups import Group
from ..workers.specs import AnswerOutput, Example


def padded(rows: Sequence[Sequence[float] | np.ndarray]) -> Tensor:
    """[answers, longest answer], with zeros after each end."""
    return pad_sequence([torch.tensor(row, dtype=torch.float32) for row in rows], batch_first=True)


def per_token(outputs: Sequence[Sequence[AnswerOutput]]) -> Tensor:
    return padded([output.tokens for group in outputs for output in group])


@dataclass
class Experience:
    """Every group has the same number of answers. The values stay fixed over a step's epochs."""

    groups: list[Group]
    values: dict[str, Tensor] = field(default_factory=dict)
    #: The statistics of the critic's update, where that gave the values.
    critic_update: dict[str, float] | None = None

    def __post_init__(self) -> None:
        self.lengths = torch.tensor([len(answer) for group in self.groups for answer in group.answers])
        self.mask = torch.arange(int(self.lengths.max())) < self.lengths[:, None]

    def examples(self, indices: Sequence[int], *names: str) -> list[Example]:
        size = len(self.groups[0].answers)
        rows = [slice(index * size, (index + 1) * size) for index in indices]
        return [
            Example(self.groups[index], {name: self.values[name][row][self.mask[row]].numpy() for name in names})
            for index, row in zip(indices, rows, strict=True)
        ]
