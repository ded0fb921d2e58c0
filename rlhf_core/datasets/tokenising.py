"""Tokenises batches of parsed rows into prepared rows that fit `data.max_length`, and keeps length statistics."""

import itertools
from array import array
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..config.data import DataSettings
from ..trajectories import Group
from .prepared import PreparedRow
from .reading import LengthsNeeded, RowCounts
from .render.chat_template import Unrenderable
from .render.encoder import BREAK
from .render.renderer import RenderedRow, Renderer
from .render.sequences import TextSequence
from .render.truncation import TooLong, document_pieces, fit_answers, fit_prompt
from .rows import Notices, ParsedRow

#: Rows to tokenise, each as (its number, its file and line, the row).
RowBatch = Sequence[tuple[int, str, ParsedRow]]


class RenderingRemarks:
    """Counts what rendering did to rows that the user should know of."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        #: For each remark, the file and line of its first row.
        self.first: dict[str, str] = {}
        #: How many conversations became several sequences, and how many sequences they became in all.
        self.split_conversations = 0
        self.split_sequences = 0

    def add(self, row: RenderedRow, where: str) -> None:
        """Count the remarks of one row."""
        for remark in sorted(row.remarks):
            self.counts[remark] += 1
            self.first.setdefault(remark, where)
        if len(row.groups) > 1:
            self.split_conversations += 1
            self.split_sequences += len(row.groups)

    def report(self, notices: Notices, prefix: str = "") -> None:
        """Tell the user of each remark once, with its number of rows."""
        for remark, count in self.counts.items():
            notices.warn(f"{prefix}{count:,} rows {remark} (first: {self.first[remark]}).")
        if self.split_conversations:
            notices.note(
                f"{prefix}{self.split_conversations:,} conversations became {self.split_sequences:,} sequences, so "
                "that each answer follows the prompt that sampling would give it."
            )


class Tokeniser:
    """Turns parsed rows into prepared rows, and counts in `counts` those that it has to drop."""

    def __init__(self, renderer: Renderer, settings: DataSettings, counts: RowCounts) -> None:
        self.renderer = renderer
        self.settings = settings
        self.counts = counts
        #: The length in tokens of every prompt and answer, before truncation.
        self.lengths = {"prompt": array("i"), "answer": array("i")}
        #: How many prompts and answers were truncated.
        self.cut = {"prompt": 0, "answer": 0}
        self.tokens = 0
        #: How many rows spell out a control token in their text.
        self.spell_control_tokens = 0
        self.remarks = RenderingRemarks()

    def records(self, batch: RowBatch) -> Iterator[tuple[int, PreparedRow]]:
        """Yield the batch's prepared rows, each with the number of its parsed row. That may give none, or several."""
        _, _, first_row = batch[0]
        tokenise = self._tokenise_conversations if first_row.text is None else self._tokenise_documents
        for number, prepared in tokenise(batch):
            self.tokens += prepared.group.tokens
            yield number, prepared

    def report_cuts(self, notices: Notices, prefix: str = "") -> None:
        """Say how many rows lost earlier turns, or the end of their answer, to fit."""
        if self.cut["prompt"]:
            notices.note(f"{prefix}{self.cut['prompt']:,} rows lose their oldest turns to fit. No question is cut.")
        if self.cut["answer"]:
            notices.warn(
                f"{prefix}{self.cut['answer']:,} rows are longer than data.max_length ({self.settings.max_length}), "
                "and only their start is trained on."
            )

    def _tokenise_documents(self, batch: RowBatch) -> Iterator[tuple[int, PreparedRow]]:
        texts = [row.text or "" for _, _, row in batch]
        documents = self.renderer.documents(texts)
        for (number, _, row), text, ids in zip(batch, texts, documents, strict=True):
            self.lengths["answer"].append(len(ids))
            if self.renderer.encoder.control.search(text):
                self.spell_control_tokens += 1
            for group in document_pieces(ids, self.renderer.bos_ids, self.settings.max_length):
                yield number, PreparedRow(group, [], [], None, row.fields)

    def _tokenise_conversations(self, batch: RowBatch) -> Iterator[tuple[int, PreparedRow]]:
        rendered_rows = []
        all_groups = []
        for number, where, row in batch:
            try:
                rendered = self.renderer.layout(row.prompt, row.answers, row.tools)
            except Unrenderable as error:
                self.counts.drop("not_renderable", f"{where}: {error}")
                continue
            if _spells_a_control_token(rendered):
                self.spell_control_tokens += 1
            self.remarks.add(rendered, where)
            rendered_rows.append((number, where, row, rendered))
            all_groups += rendered.groups

        # The whole batch is tokenised in one call, and then each row takes back its own groups.
        encoded = iter(self.renderer.encode(all_groups))
        for number, where, row, rendered in rendered_rows:
            groups = list(itertools.islice(encoded, len(rendered.groups)))
            for prepared in self._fit_row(row, rendered, groups, where):
                yield number, prepared

    def _fit_row(self, row: ParsedRow, rendered: RenderedRow, groups: list[Group], where: str) -> list[PreparedRow]:
        """Fit each of a row's groups to length. The row counts as dropped if none of them is left."""
        prepared_rows = []
        lengths_needed = []
        for group, sequences in zip(groups, rendered.groups, strict=True):
            self.lengths["prompt"].append(len(group.prompt))
            self.lengths["answer"].extend(map(len, group.answers))
            if _has_identical_answers(group):
                self.counts.drop("identical_answers", where)
                return []
            try:
                prepared_rows.append(self._fit_group(group, _messages_in(sequences, row), sequences))
            except TooLong as problem:
                lengths_needed.append(problem.needed)

        if prepared_rows:
            self.cut["answer"] += len(lengths_needed)
        else:
            self._drop_as_too_long(row, max(lengths_needed), where)
        return prepared_rows

    def _fit_group(self, uncut: Group, row: ParsedRow, sequences: list[TextSequence]) -> PreparedRow:
        """Fit a group to length. Raises `TooLong`."""
        # A prompt can lose its oldest turns only if it is the rendering of just the row's prompt messages.
        can_lose_turns = all(sequence.start == len(row.prompt) for sequence in sequences)
        shortenable = row if can_lose_turns else ParsedRow()
        if uncut.answers:
            group = fit_answers(uncut, shortenable, self.renderer, self.settings.max_length)
        else:
            group = fit_prompt(uncut, shortenable, self.renderer, self.settings.prompt_limit)

        if _has_identical_answers(group):  # they differed only in what was cut
            longest_answer = max(len(answer) for answer in uncut.answers)
            raise TooLong(len(group.prompt) + longest_answer)
        if group.prompt != uncut.prompt:
            self.cut["prompt"] += 1
        if group.answers != uncut.answers:
            self.cut["answer"] += 1
        return PreparedRow(group, row.prompt, row.answers, row.tools, row.fields)

    def _drop_as_too_long(self, row: ParsedRow, length_needed: int, where: str) -> None:
        is_prompt = not row.answers
        reason = "prompt_too_long" if is_prompt else "too_long"
        self.counts.drop(reason, f"{where}, with {length_needed} tokens")
        needed = self.counts.needed.setdefault(reason, LengthsNeeded(self.settings, is_prompt))
        needed.lengths.append(length_needed)


def token_summary(tokenisers: Sequence[Tokeniser]) -> dict[str, Any]:
    """Return token counts and length statistics. Lengths are from before truncation, to help set `max_length`."""
    summary: dict[str, Any] = {
        "tokens": sum(tokeniser.tokens for tokeniser in tokenisers),
        "cut": {},
        "spell_control_tokens": sum(tokeniser.spell_control_tokens for tokeniser in tokenisers),
    }
    for part in ("prompt", "answer"):
        summary["cut"][part] = sum(tokeniser.cut[part] for tokeniser in tokenisers)
        lengths = np.concatenate([np.asarray(tokeniser.lengths[part]) for tokeniser in tokenisers])
        if len(lengths):
            median, p95, longest = np.percentile(lengths, [50, 95, 100], method="nearest")
            mean = round(float(np.mean(lengths)), 1)
            summary[f"{part}_length"] = {"mean": mean, "median": int(median), "p95": int(p95), "max": int(longest)}
    return summary


def _has_identical_answers(group: Group) -> bool:
    return len(group.answers) == 2 and group.answers[0] == group.answers[1]


def _spells_a_control_token(row: RenderedRow) -> bool:
    for sequences in row.groups:
        for sequence in sequences:
            if BREAK in sequence.prompt or any(BREAK in piece.text for piece in sequence.pieces):
                return True
    return False


def _messages_in(sequences: list[TextSequence], row: ParsedRow) -> ParsedRow:
    """Narrow a conversation to the messages that one of its sequences holds. A pair or a prompt stays whole."""
    if len(row.answers) != 1:
        return row
    (sequence,) = sequences
    messages = row.prompt + row.answers[0]
    return replace(row, prompt=messages[: sequence.start], answers=[messages[sequence.start : sequence.end]])
