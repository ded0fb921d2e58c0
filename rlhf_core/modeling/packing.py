"""Groups as tensors: packed with each prompt once, or padded for the architectures that cannot be packed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..trajectories import Group
from .attention import PackedAttention
from .spans import Place, lay_out


@dataclass(frozen=True)
class Batch:
    """A forward pass's inputs, and where to read its outputs. Indices count tokens of the flattened input."""

    inputs: dict[str, Any]
    predictors: Tensor  # [trained tokens] the position before each trained token, whose output predicts it
    targets: Tensor  # [trained tokens]
    answer_of: Tensor  # [trained tokens] the answer that each belongs to
    last: Tensor  # [answers] each answer's last token; a group with no answers gives its prompt's
    distinct: Tensor  # [distinct tokens] each group's tokens in turn, with its prompt once
    part_of: Tensor  # [distinct tokens] the prompt or the answer that each belongs to, numbered in turn
    parts: Tensor  # [answers, 2] the numbers of each answer's prompt and of the answer itself

    def lengths(self) -> list[int]:
        """Count each answer's trained tokens."""
        return torch.bincount(self.answer_of, minlength=len(self.last)).tolist()

    def mask(self) -> Tensor:
        """[answers, longest answer], True where an answer has a trained token."""
        lengths = torch.bincount(self.answer_of, minlength=len(self.last))
        return torch.arange(int(lengths.max()), device=lengths.device) < lengths[:, None]

    def padded(self, values: Tensor) -> Tensor:
        """Lay a value per trained token out as [answers, longest answer], with zeros after each end."""
        mask = self.mask()
        return values.new_zeros(mask.shape).masked_scatter(mask, values)

    def per_answer(self, values: Tensor) -> Tensor:
        """Sum a value per trained token into one per answer."""
        return values.new_zeros(len(self.last)).index_add(0, self.answer_of, values)


def _sequences(groups: Sequence[Group]) -> list[np.ndarray]:
    """Join each answer to its prompt."""
    sequences = []
    for group in groups:
        prompt = np.asarray(group.prompt, dtype=np.int64)
        for answer in group.answers or [[]]:
            sequences.append(np.concatenate([prompt, np.asarray(answer, dtype=np.int64)]))
    return sequences


def _joined(pieces: Sequence[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate(pieces, dtype=np.int64)).to(device)


def _numbered(sizes: Sequence[int], device: torch.device) -> Tensor:
    """Give each element of runs of these sizes the number of its run."""
    return torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes)).to(device)


def _batch(groups: Sequence[Group], places: list[list[Place]], inputs: dict[str, Any], device: torch.device) -> Batch:
    predictors, targets, last, parts = [], [], [], []
    distinct: list[Any] = []
    for group, own_places in zip(groups, places, strict=True):
        prompt_part = len(distinct)
        distinct.append(own_places[0].prompt)
        for index, (answer, place) in enumerate(zip(group.answers or [[]], own_places, strict=True)):
            positions = np.arange(place.answer.start, place.answer.stop)
            before = np.concatenate([place.prompt[-1:], positions])
            kept = slice(None) if group.trained is None else np.asarray(group.trained[index], dtype=bool)
            predictors.append(before[:-1][kept])
            targets.append(np.asarray(answer, dtype=np.int64)[kept])
            last.append(before[-1:])
            parts.append([prompt_part, len(distinct)])
            distinct.append(positions)
    return Batch(
        inputs=inputs,
        predictors=_joined(predictors, device),
        targets=_joined(targets, device),
        answer_of=_numbered([len(each) for each in targets], device),
        last=_joined(last, device),
        distinct=_joined(distinct, device),
        part_of=_numbered([len(each) for each in distinct], device),
        parts=_joined(parts, device).view(-1, 2),
    )


def pack(groups: Sequence[Group], device: torch.device) -> Batch:
    """Pack the groups into one row with no padding. Each answer's positions continue from the end of its prompt."""
    places, spans = lay_out(groups)
    ids, positions = [], []
    for sequence, span in zip(_sequences(groups), spans, strict=True):
        ids.append(sequence[len(span.context) :])
        positions.append(np.arange(len(span.context), len(sequence)))
    position_ids = _joined(positions, device)
    inputs = {
        "input_ids": _joined(ids, device).unsqueeze(0),
        "position_ids": position_ids.unsqueeze(0),
        "rlhf_attention": PackedAttention(spans, position_ids),
    }
    return _batch(groups, places, inputs, device)


def pad(groups: Sequence[Group], device: torch.device) -> Batch:
    """Batch the groups with one row per answer, padded on the right, where no real token of a causal model sees it.

    So no attention mask is needed. With one, `transformers` would build [rows, 1, length, length] and leave flash
    attention aside.
    """
    rows = _sequences(groups)
    width = max(map(len, rows))
    starts = iter(range(0, width * len(rows), width))

    def place(prompt: int, answer: int) -> Place:
        end = next(starts) + prompt
        return Place(list(range(end - prompt, end)), range(end, end + answer))

    places = [[place(len(group.prompt), len(answer)) for answer in group.answers or [[]]] for group in groups]
    ids = _joined([np.pad(row, (0, width - len(row))) for row in rows], device)
    return _batch(groups, places, {"input_ids": ids.view(len(rows), width)}, device)


def split_by_budget(groups: Sequence[Group], budget: int, packed: bool = True) -> list[range]:
    """Split the groups into consecutive runs of at most `budget` tokens each. A longer group runs alone."""
    runs = []
    start = tokens = rows = width = 0
    for index, group in enumerate(groups):
        count = len(group.answers) or 1
        longest = len(group.prompt) + max(map(len, group.answers), default=0)
        tokens, rows, width = tokens + group.tokens, rows + count, max(width, longest)
        if index > start and (tokens if packed else rows * width) > budget:
            runs.append(range(start, index))
            start, tokens, rows, width = index, group.tokens, count, longest
    return [*runs, range(start, len(groups))] if groups else []
