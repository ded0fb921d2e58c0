"""Tokenises batches of examples into records that fit `data.max_length`, and keeps length statistics."""

from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..config.data import DataSettings
from ..trajectories import Group
from .prepared import Record
from .reading import LengthsNeeded, RowCounts
from .render.encoder import BREAK
from .render.renderer import RenderedRow, Renderer, Unrenderable
from .render.sequences import Sequence as TextSequence
from .render.truncation import TooLong, document_pieces, fit_answers, fit_prompt
from .rows import Notices, ParsedRow

#: An example with its number, and the file and line that it came from.
Numbered = tuple[int, str, ParsedRow]


class Remarks:
    """Counts what rendering did to rows that the user should know of."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self.first: dict[str, str] = {}
        #: The number of sequences of each conversation that became several, summed, and the number of those.
        self.sequences = self.split = 0

    def add(self, row: RenderedRow, where: str) -> None:
        for remark in sorted(row.remarks):
            self.counts[remark] += 1
            self.first.setdefault(remark, where)
        if len(row.groups) > 1:
            self.split += 1
            self.sequences += len(row.groups)

    def tell(self, notices: Notices, prefix: str = "") -> None:
        for remark, count in self.counts.items():
            notices.warn(f"{prefix}{count:,} rows {remark} (first: {self.first[remark]}).")
        if self.split:
            notices.note(
                f"{prefix}{self.split:,} conversations became {self.sequences:,} sequences, so that each answer "
                "follows the prompt that sampling would give it."
            )


class Tokeniser:
    """Turns examples into records, and counts in `account` those that give none."""

    def __init__(self, renderer: Renderer, settings: DataSettings, account: RowCounts) -> None:
        self.renderer = renderer
        self.settings = settings
        self.account = account
        self.lengths = {"prompt": array("i"), "answer": array("i")}
        self.cut = {"prompt": 0, "answer": 0}
        self.tokens = 0
        self.spell_control_tokens = 0
        self.remarks = Remarks()

    def records(self, batch: Sequence[Numbered]) -> Iterator[tuple[int, Record]]:
        _, _, first = batch[0]
        tokenise = self._conversations if first.text is None else self._documents
        for number, record in tokenise(batch):
            self.tokens += record.group.tokens
            yield number, record

    def summary(self) -> dict[str, Any]:
        """Token counts and length statistics. Lengths are from before truncation, to help in choosing `max_length`."""
        summary = {"tokens": self.tokens, "cut": self.cut, "spell_control_tokens": self.spell_control_tokens}
        for part, lengths in self.lengths.items():
            if lengths:
                median, p95, longest = map(int, np.percentile(lengths, [50, 95, 100], method="nearest"))
                mean = round(float(np.mean(lengths)), 1)
                summary[f"{part}_length"] = {"mean": mean, "median": median, "p95": p95, "max": longest}
        return summary

    def tell_of_cuts(self, notices: Notices, prefix: str = "") -> None:
        """Say how many rows lost earlier turns, or the end of their answer, to fit."""
        if count := self.cut["prompt"]:
            notices.note(f"{prefix}{count:,} rows lose their oldest turns to fit. No question is cut.")
        if count := self.cut["answer"]:
            notices.warn(
                f"{prefix}{count:,} rows are longer than data.max_length ({self.settings.max_length}), and only "
                "their start is trained on."
            )

    def _documents(self, batch: Sequence[Numbered]) -> Iterator[tuple[int, Record]]:
        documents = self.renderer.documents([example.text or "" for _, _, example in batch])
        for (number, _, example), ids in zip(batch, documents, strict=True):
            self.lengths["answer"].append(len(ids))
            self.spell_control_tokens += bool(self.renderer.encoder.control.search(example.text or ""))
            for group in document_pieces(ids, self.renderer.bos_ids, self.settings.max_length):
                yield number, Record(group, [], [], None, example.fields)

    def _conversations(self, batch: Sequence[Numbered]) -> Iterator[tuple[int, Record]]:
        rows = []
        for number, where, example in batch:
            try:
                row = self.renderer.layout(example.prompt, example.answers, example.tools)
            except Unrenderable as error:
                self.account.drop("not_renderable", f"{where}: {error}")
                continue
            self._count(row, where)
            rows.append((number, where, example, row.groups))
        groups = iter(self.renderer.encode([sequences for *_, parts in rows for sequences in parts]))
        for number, where, example, parts in rows:
            encoded = [(next(groups), sequences) for sequences in parts]
            for record in self._records_of_row(example, encoded, where):
                yield number, record

    def _records_of_row(
        self, example: ParsedRow, parts: list[tuple[Group, list[TextSequence]]], where: str
    ) -> list[Record]:
        """Fit each of a row's groups to length. The row counts as dropped if none of them is left."""
        records = []
        needed = []
        for whole, sequences in parts:
            self.lengths["prompt"].append(len(whole.prompt))
            self.lengths["answer"].extend(map(len, whole.answers))
            if len(whole.answers) == 2 and whole.answers[0] == whole.answers[1]:
                self.account.drop("identical_answers", where)
                return []
            try:
                records.append(self._record(whole, _part_of(example, sequences), sequences))
            except TooLong as problem:
                needed.append(problem.needed)
        if records:
            self.cut["answer"] += len(needed)
        else:
            self._drop_as_too_long(example, max(needed), where)
        return records

    def _drop_as_too_long(self, example: ParsedRow, needed: int, where: str) -> None:
        is_prompt = not example.answers
        reason = "prompt_too_long" if is_prompt else "too_long"
        self.account.drop(reason, f"{where}, with {needed} tokens")
        self.account.needed.setdefault(reason, LengthsNeeded(self.settings, is_prompt)).lengths.append(needed)

    def _count(self, row: RenderedRow, where: str) -> None:
        sequences = [sequence for group in row.groups for sequence in group]
        texts = (text for each in sequences for text in (each.prompt, *(piece.text for piece in each.pieces)))
        self.spell_control_tokens += any(BREAK in text for text in texts)
        self.remarks.add(row, where)

    def _record(self, whole: Group, example: ParsedRow, sequences: list[TextSequence]) -> Record:
        """Fit a group to length. Raises `TooLong`."""
        # A prompt can lose its oldest turns only if it is the rendering of just those messages.
        is_rendered_prompt = all(sequence.start == len(example.prompt) for sequence in sequences)
        turns = example if is_rendered_prompt else ParsedRow()
        if not whole.answers:
            group = fit_prompt(whole, turns, self.renderer, self.settings.prompt_limit)
        else:
            group = fit_answers(whole, turns, self.renderer, self.settings.max_length)
        if len(group.answers) == 2 and group.answers[0] == group.answers[1]:  # they differ only in what was cut
            raise TooLong(len(group.prompt) + max(map(len, whole.answers)))
        self.cut["prompt"] += group.prompt != whole.prompt
        self.cut["answer"] += group.answers != whole.answers
        return Record(group, example.prompt, example.answers, example.tools, example.fields)


def _part_of(example: ParsedRow, sequences: list[TextSequence]) -> ParsedRow:
    """The messages that one of a conversation's sequences holds. A pair or a prompt stays whole."""
    if len(example.answers) != 1:
        return example
    messages, (sequence,) = example.prompt + example.answers[0], sequences
    return replace(example, prompt=messages[: sequence.start], answers=[messages[sequence.start : sequence.end]])
