"""Turning groups into batches: packed with each prompt once, or padded for the architectures that cannot be packed."""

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
    predictors: Tensor  # [trained tokens] the token that each follows, whose output predicts it
    targets: Tensor  # [trained tokens] their ids
    answer_of: Tensor  # [trained tokens] the answer that each belongs to
    last: Tensor  # [answers] each answer's last token; a group with no answers gives its prompt's
    distinct: Tensor  # [distinct tokens] each group's tokens in turn, with its prompt once
    part_of: Tensor  # [distinct tokens] the prompt or the answer that each belongs to, numbered in turn
    parts: Tensor  # [answers, 2] the numbers of each answer's prompt and of the answer itself

    def _trained_counts(self) -> Tensor:
        return torch.bincount(self.answer_of, minlength=len(self.last))

    def lengths(self) -> list[int]:
        """Count each answer's trained tokens."""
        return self._trained_counts().tolist()

    def mask(self) -> Tensor:
        """Return [answers, longest answer], which is True where an answer has a trained token."""
        lengths = self._trained_counts()
        columns = torch.arange(int(lengths.max()), device=lengths.device)
        return columns < lengths[:, None]

    def padded(self, values: Tensor) -> Tensor:
        """Lay a value per trained token out as [answers, longest answer], with zeros after each end."""
        mask = self.mask()
        return values.new_zeros(mask.shape).masked_scatter(mask, values)

    def per_answer(self, values: Tensor) -> Tensor:
        """Sum a value per trained token into one per answer."""
        return values.new_zeros(len(self.last)).index_add(0, self.answer_of, values)


def _answers(group: Group) -> list[Any]:
    """Return a group's answers. A group that is only a prompt counts as having one empty answer."""
    return group.answers or [[]]


def _paths(group: Group, answer: int) -> list[np.ndarray]:
    """List the tokens of each sequence in the prompt and this answer, by their indices in those two."""
    if not group.branches_of(answer):
        return [np.arange(len(group.prompt) + len(_answers(group)[answer]))]
    tree = group.tree(answer)
    return [tree.path(leaf) for leaf in tree.leaves()]


def _predictors(group: Group, answer: int, place: Place, trained: Any) -> np.ndarray:
    """Return where the token lies that each trained token follows."""
    if not group.branches_of(answer):
        return np.concatenate([place.prompt[-1:], place.answer])[:-1][trained]
    parents = group.tree(answer).parents()[len(group.prompt) :][trained]
    if (parents < 0).any():
        raise ValueError("A trained token begins a context, so nothing predicts it.")
    return place.joined()[parents]


def _concatenated(pieces: Sequence[Any], device: torch.device) -> Tensor:
    return torch.from_numpy(np.concatenate(pieces, dtype=np.int64)).to(device)


def _piece_numbers(pieces: Sequence[Any], device: torch.device) -> Tensor:
    """Return, for each element of the concatenated pieces, the number of its piece."""
    sizes = [len(piece) for piece in pieces]
    return torch.from_numpy(np.repeat(np.arange(len(sizes)), sizes)).to(device)


def _batch(groups: Sequence[Group], places: list[list[Place]], inputs: dict[str, Any], device: torch.device) -> Batch:
    """Work out a batch's indices from where its prompts and answers lie."""
    predictors = []
    targets = []
    last = []
    parts = []
    distinct: list[Any] = []
    for group, group_places in zip(groups, places, strict=True):
        prompt_part = len(distinct)
        distinct.append(group_places[0].prompt)

        for index, (answer, place) in enumerate(zip(_answers(group), group_places, strict=True)):
            trained: Any = slice(None)
            if group.trained is not None:
                trained = np.asarray(group.trained[index], dtype=bool)

            predictors.append(_predictors(group, index, place, trained))
            targets.append(np.asarray(answer, dtype=np.int64)[trained])
            last.append(place.answer[-1:] if len(answer) else place.prompt[-1:])
            parts.append([prompt_part, len(distinct)])
            distinct.append(place.answer)

    return Batch(
        inputs=inputs,
        predictors=_concatenated(predictors, device),
        targets=_concatenated(targets, device),
        answer_of=_piece_numbers(targets, device),
        last=_concatenated(last, device),
        distinct=_concatenated(distinct, device),
        part_of=_piece_numbers(distinct, device),
        parts=_concatenated(parts, device).view(-1, 2),
    )


def pack(groups: Sequence[Group], device: torch.device) -> Batch:
    """Pack the groups into one row with no padding. Each span's positions continue from the end of its context."""
    places, spans = lay_out(groups)
    ids = np.empty(spans[-1].tokens.stop, dtype=np.int64)
    for group, group_places in zip(groups, places, strict=True):
        ids[group_places[0].prompt] = group.prompt
        for answer, place in zip(_answers(group), group_places, strict=True):
            ids[place.answer] = answer

    position_ids = _concatenated([np.arange(len(span.context), span.key_count) for span in spans], device)
    inputs = {
        "input_ids": torch.from_numpy(ids).to(device).unsqueeze(0),
        "position_ids": position_ids.unsqueeze(0),
        "rlhf_attention": PackedAttention(spans, position_ids, any(group.has_branches for group in groups)),
    }
    return _batch(groups, places, inputs, device)


def pad(groups: Sequence[Group], device: torch.device) -> Batch:
    """Batch the groups with one row for each answer, or for each leaf of one that branches, padded on the right.

    No real token of a causal model sees that padding, so no attention mask is needed. With one, `transformers` would
    build [rows, 1, length, length] and leave flash attention aside.
    """
    width = max(group.longest_sequence for group in groups)
    rows: list[np.ndarray] = []
    places = []
    for group in groups:
        prompt = np.asarray(group.prompt, dtype=np.int64)
        group_places = []
        for index, answer in enumerate(_answers(group)):
            tokens = np.concatenate([prompt, np.asarray(answer, dtype=np.int64)])
            # A token that is in several rows is read from the last of them.
            index_of = np.empty_like(tokens)
            for path in _paths(group, index):
                index_of[path] = len(rows) * width + np.arange(len(path))
                rows.append(np.pad(tokens[path], (0, width - len(path))))
            group_places.append(Place(index_of[: len(prompt)].tolist(), index_of[len(prompt) :]))
        places.append(group_places)

    ids = _concatenated(rows, device)
    return _batch(groups, places, {"input_ids": ids.view(len(rows), width)}, device)


def _row_count(group: Group) -> int:
    """Count a group's rows in a padded batch."""
    if not group.answers:
        return 1
    return sum(len(group.sequence_lengths(answer)) for answer in range(len(group.answers)))


def split_by_budget(groups: Sequence[Group], budget: int, packed: bool = True) -> list[range]:
    """Split the groups into micro-batches of at most `budget` tokens, and return the indices of each.

    Padding counts, unless they are `packed`. A group that is over the budget gets a micro-batch of its own.
    """
    if not groups:
        return []

    micro_batches = []
    start = 0
    tokens = 0
    rows = 0
    width = 0
    for index, group in enumerate(groups):
        group_rows = _row_count(group)
        group_width = group.longest_sequence
        tokens += group.tokens
        rows += group_rows
        width = max(width, group_width)

        size = tokens if packed else rows * width
        if index > start and size > budget:
            micro_batches.append(range(start, index))
            start = index
            tokens = group.tokens
            rows = group_rows
            width = group_width

    micro_batches.append(range(start, len(groups)))
    return micro_batches
