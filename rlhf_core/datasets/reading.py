"""Reads a file's examples, and counts every row that gives none."""

import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field

from ..config.data import DataSettings, Source
from ..errors import InputError
from .io.file_formats import file_rows
from .io.listing import DataFile
from .parse.columns import HOW_TO_MAP
from .parse.labels import UnclearLabel
from .parse.row_shapes import Shapes
from .rows import BadRow, LeftOut, Notices, ParsedRow, WrongColumns


@dataclass
class LengthsNeeded:
    """The limits under which the rows that are too long would fit."""

    settings: DataSettings
    #: Whether the rows are prompts alone, which `data.max_prompt_length` limits.
    of_prompts: bool
    lengths: list[int] = field(default_factory=list)

    def advice(self) -> str:
        """Say which setting to raise, and to what."""
        longest = max(self.lengths)
        median = statistics.median_low(self.lengths)
        if self.of_prompts:
            text = f"Raise data.max_prompt_length from {self.settings.prompt_limit} to {longest}"
        else:
            text = f"Raise data.max_length from {self.settings.max_length} to {longest}"
        text += " to keep them all"
        if median < longest:
            text += f", or to {median} to keep half"
        if self.of_prompts and longest >= self.settings.max_length:
            text += f". data.max_length, now {self.settings.max_length}, has to stay above it"
        return text


@dataclass
class RowCounts:
    """Counts of the rows of one kind that were read, dropped and left out."""

    read: int = 0
    #: Rows that cannot be used, by reason. `data.max_dropped` limits them.
    dropped: Counter[str] = field(default_factory=Counter)
    #: Rows that are left out on purpose, by reason.
    left_out: Counter[str] = field(default_factory=Counter)
    #: For each reason in `dropped`, the first row and what is wrong with it.
    first: dict[str, str] = field(default_factory=dict)
    #: For each reason in `dropped` that is a matter of length, what would keep the rows.
    needed: dict[str, LengthsNeeded] = field(default_factory=dict)

    def drop(self, reason: str, example: str) -> None:
        self.dropped[reason] += 1
        self.first.setdefault(reason, example)

    def drops(self) -> list[str]:
        """Describe the dropped rows, in a line for each reason."""
        lines = []
        for reason, count in self.dropped.items():
            line = f"{count:,} {words(reason)} (first: {self.first[reason]})"
            if reason in self.needed:
                line += f". {self.needed[reason].advice()}"
            lines.append(line)
        return lines

    def require_few_drops(self, name: str, share: float, settings: DataSettings) -> None:
        """Raise `InputError` if `share`, the part of the `name` data that was dropped, is above `data.max_dropped`."""
        if share > settings.max_dropped + 1e-9:
            reasons = "".join(f"\n  {line}" for line in self.drops())
            raise InputError(
                f"{share:.0%} of the {name} data cannot be used, and data.max_dropped allows "
                f"{settings.max_dropped:.0%}:{reasons}"
            )


def words(reason: str) -> str:
    return reason.replace("_", " ")


def read_examples(
    file: DataFile, source: Source, drop_bad_rows: bool, account: RowCounts, notices: Notices
) -> Iterator[tuple[str, ParsedRow]]:
    """Yield a file's examples as (file and line, example), counting its rows in `account`.

    At the file's end, or when it is closed before that, `notices` hears how the rows so far were read.
    """
    shapes = Shapes(source.kind, source.columns)
    rows = 0
    with file.fetch() as path, suppress(GeneratorExit), closing(file_rows(path, file.name, source, notices)) as found:
        for row in found:
            where = f"{file.name}, {row.place}"
            rows += 1
            try:
                examples = shapes.understand(row)
            except LeftOut as reason:
                account.read += 1
                account.left_out[str(reason)] += 1
                continue
            except BadRow as problem:
                if isinstance(problem, UnclearLabel) or not drop_bad_rows:
                    raise InputError(problem.at(where) + _advice(problem, row.cells, shapes)) from None
                account.read += 1
                account.drop("malformed", problem.at(where))
                continue
            account.read += len(examples)
            for example in examples:
                yield where, example
    _report_file(file.name, rows, shapes, notices)


def _advice(problem: BadRow, table: bool, shapes: Shapes) -> str:
    if not isinstance(problem, WrongColumns):
        return ". Mend the row, or set data.bad_rows to `drop`."
    if table and not shapes.plans:
        return ". A table without a header row needs `header` in data.sources, or --header."
    return "."


def _report_file(name: str, rows: int, shapes: Shapes, notices: Notices) -> None:
    if not rows:
        notices.warn(f"{name} has no rows.")
    plans = list(shapes.plans.values())[:3]
    for described in dict.fromkeys(map(str, plans)):
        notices.note(f"{name}: {described}")
    for taken, other in dict.fromkeys(rival for plan in plans for rival in plan.rivals):
        notices.warn(f"{name}: using `{taken}` and not `{other}`. Choose otherwise {HOW_TO_MAP}.")
    for column in dict.fromkeys(column for plan in plans for column in plan.unused_reasoning):
        notices.warn(
            f"{name}: `{column}` may hold reasoning, and is not trained on. To train on it, map `reasoning`, or "
            f"`chosen_reasoning` and `rejected_reasoning`, {HOW_TO_MAP}."
        )
    for remark, count in shapes.remarks.items():
        notices.warn(f"{name}: {count:,} rows {remark}.")
    if shapes.labels == {"1"}:
        notices.warn(f"{name}: every label is 1, which is read as naming the answer whose column ends in 1.")


def flaw(example: ParsedRow) -> str | None:
    """The reason to drop a well-formed example, such as an empty answer, or None if it is usable."""
    if example.text is not None:
        return None if example.text.strip() else "empty_text"
    asked = [message for message in example.prompt if message["role"] != "system"] or example.prompt
    if not any(message["content"].strip() for message in asked):
        return "empty_prompt"
    for answer in example.answers:
        for message in answer:
            if message["role"] == "assistant" and not (message["content"].strip() or "tool_calls" in message):
                return "empty_answer"
    if len(example.answers) == 2 and example.answers[0] == example.answers[1]:
        return "identical_answers"
    return None
