"""Groups as tensors: packed with each prompt once, or padded for the architectures that cannot be packed."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .attention import PackedAttention
from .groups import Group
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
    group_of: Tensor  # [distinct tokens]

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


def _sequences(groups: Sequence[Group]) -> list[list[int]]:
    return [group.prompt + answer for group in groups for answer in group.answers or [[]]]


def _batch(groups: Sequence[Group], places: list[list[Place]], inputs: dict[str, Any], device: torch.device) -> Batch:
    predictors, targets, answer_of, last, distinct, group_of = ([] for _ in range(6))  # type: ignore[var-annotated]
    for number, (group, own) in enumerate(zip(groups, places, strict=True)):
        distinct += own[0].prompt
        for index, (answer, place) in enumerate(zip(group.answers or [[]], own, strict=True)):
            before = [place.prompt[-1], *place.answer]
            kept = [t for t in range(len(answer)) if group.trained is None or group.trained[index][t]]
            predictors += [before[t] for t in kept]
            targets += [answer[t] for t in kept]
            answer_of += [len(last)] * len(kept)
            last.append(before[-1])
            distinct += place.answer
        group_of += [number] * group.tokens
    columns = (predictors, targets, answer_of, last, distinct, group_of)
    return Batch(inputs, *(torch.tensor(column, dtype=torch.long, device=device) for column in columns))


def pack(groups: Sequence[Group], device: torch.device) -> Batch:
    """Pack the groups into one row with no padding. Each answer's positions continue from the end of its prompt."""
    places, spans = lay_out(groups)
    ids: list[int] = []
    positions: list[int] = []
    for sequence, span in zip(_sequences(groups), spans, strict=True):
        ids += sequence[len(span.context) :]
        positions += range(len(span.context), len(sequence))
    position_ids = torch.tensor([positions], device=device)
    inputs = {
        "input_ids": torch.tensor([ids], device=device),
        "position_ids": position_ids,
        "rlhf_attention": PackedAttention(spans, position_ids[0]),
    }
    return _batch(groups, places, inputs, device)


def pad(groups: Sequence[Group], device: torch.device) -> Batch:
    """Batch the groups with one row per answer, padded on the right, where no real token of a causal model sees it."""
    rows = _sequences(groups)
    width = max(map(len, rows))
    starts = iter(range(0, width * len(rows), width))

    def place(prompt: int, answer: int) -> Place:
        end = next(starts) + prompt
        return Place(list(range(end - prompt, end)), range(end, end + answer))

    places = [[place(len(group.prompt), len(answer)) for answer in group.answers or [[]]] for group in groups]
    inputs = {
        "input_ids": torch.tensor([row + [0] * (width - len(row)) for row in rows], device=device),
        "attention_mask": torch.tensor([[1] * len(row) + [0] * (width - len(row)) for row in rows], device=device),
    }
    return _batch(groups, places, inputs, device)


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
