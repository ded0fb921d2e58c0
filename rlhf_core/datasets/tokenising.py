"""Tokenises batches of examples into records that fit `data.max_length`, and keeps length statistics."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ..config.data import Data
from .chat import Renderer, Unrenderable
from .encoding import BREAK
from .prepared import Record
from .reading import Account
from .rows import Example
from .truncation import document_pieces, fit

#: An example with its number, and the file and line that it came from.
Numbered = tuple[int, str, Example]


class Tokeniser:
    def __init__(self, renderer: Renderer, settings: Data, account: Account) -> None:
        self.renderer, self.settings, self.account = renderer, settings, account
        self.lengths = {"prompt": array("i"), "answer": array("i")}
        self.cut = {"prompt": 0, "answer": 0}
        self.tokens = 0
        self.spell_control_tokens = 0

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

    def _documents(self, batch: Sequence[Numbered]) -> Iterator[tuple[int, Record]]:
        documents = self.renderer.documents([example.text or "" for _, _, example in batch])
        for (number, _, example), ids in zip(batch, documents, strict=True):
            self.lengths["answer"].append(len(ids))
            self.spell_control_tokens += bool(self.renderer.encoder.control.search(example.text or ""))
            for group in document_pieces(ids, self.renderer.bos_ids, self.settings.max_length):
                yield number, Record(group, [], [], None, example.fields)

    def _conversations(self, batch: Sequence[Numbered]) -> Iterator[tuple[int, Record]]:
        rendered, layouts = [], []
        for number, where, example in batch:
            try:
                layout = self.renderer.layout(example.prompt, example.answers, example.tools)
            except Unrenderable as error:
                self.account.drop("not_renderable", f"{where}: {error}")
                continue
            pieces = (text for answer in layout.answers for text, _ in answer)
            self.spell_control_tokens += BREAK in layout.prompt or any(BREAK in text for text in pieces)
            rendered.append((number, where, example))
            layouts.append(layout)
        for (number, where, example), whole in zip(rendered, self.renderer.encode(layouts), strict=True):
            self.lengths["prompt"].append(len(whole.prompt))
            self.lengths["answer"].extend(map(len, whole.answers))
            group = fit(whole, example, self.renderer, self.settings.max_length, self.settings.prompt_limit)
            if len(group.answers) == 2 and group.answers[0] == group.answers[1]:
                if whole.answers[0] == whole.answers[1]:
                    self.account.drop("identical_answers", where)
                else:
                    self.account.drop("identical_once_cut", f"{where}: the answers differ only beyond data.max_length")
                continue
            if group is not whole:
                self.cut["prompt"] += group.prompt != whole.prompt
                self.cut["answer"] += group.answers != whole.answers
            yield number, Record(group, example.prompt, example.answers, example.tools, example.fields)
