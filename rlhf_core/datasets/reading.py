"""Reads and parses the rows of a file, and counts every row that cannot be used."""

import statistics
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, field

from ..config.data import DataSettings, Source
from ..errors import InputError
from .io.file_formats import read_raw_rows
from .io.locations import DataFile
from .parse.column_roles import HOW_TO_MAP
from .parse.labels import UnclearLabel
from .parse.row_shapes import RowParser
from .rows import BadRow, LeftOut, Notices, ParsedRow, RawRow, WrongColumns

#: The rows of a JSON file may have many sets of columns. The user is told how this many of them were read.
_REPORTED_COLUMN_SETS = 3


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
    #: For each reason in `dropped` that is a matter of length, the limits that would keep the rows.
    needed: dict[str, LengthsNeeded] = field(default_factory=dict)

    def drop(self, reason: str, where: str) -> None:
        """Count a row that cannot be used. `where` names its file and line, and may add the problem."""
        self.dropped[reason] += 1
        self.first.setdefault(reason, where)

    def describe_drops(self) -> list[str]:
        """Describe the dropped rows, in a line for each reason."""
        lines = []
        for reason, count in self.dropped.items():
            line = f"{count:,} {reason_in_words(reason)} (first: {self.first[reason]})"
            if reason in self.needed:
                line += f". {self.needed[reason].advice()}"
            lines.append(line)
        return lines

    def require_few_drops(self, name: str, share: float, settings: DataSettings) -> None:
        """Raise `InputError` if `share`, the part of the `name` data that was dropped, is above `data.max_dropped`."""
        if share > settings.max_dropped + 1e-9:
            reasons = "".join(f"\n  {line}" for line in self.describe_drops())
            raise InputError(
                f"{share:.0%} of the {name} data cannot be used, and data.max_dropped allows "
                f"{settings.max_dropped:.0%}:{reasons}"
            )


def reason_in_words(reason: str) -> str:
    """Spell a reason's key for a message: `empty_answer` becomes "empty answer"."""
    return reason.replace("_", " ")


def read_parsed_rows(
    file: DataFile, source: Source, drop_bad_rows: bool, counts: RowCounts, notices: Notices
) -> Iterator[tuple[str, ParsedRow]]:
    """Yield each row of a file as (file and line, parsed row), and count the rows in `counts`.

    At the file's end, or when it is closed before that, `notices` is told how the rows so far were read.
    """
    parser = RowParser(source.kind, source.columns)
    has_rows = False
    with (
        file.fetch() as path,
        suppress(GeneratorExit),
        closing(read_raw_rows(path, file.name, source, notices)) as raw_rows,
    ):
        for raw_row in raw_rows:
            has_rows = True
            where = f"{file.name}, {raw_row.place}"
            try:
                parsed_rows = parser.parse(raw_row)
            except LeftOut as reason:
                counts.read += 1
                counts.left_out[str(reason)] += 1
                continue
            except BadRow as problem:
                if isinstance(problem, UnclearLabel) or not drop_bad_rows:
                    raise InputError(problem.at(where) + _advice(problem, raw_row, parser)) from None
                counts.read += 1
                counts.drop("malformed", problem.at(where))
                continue

            counts.read += len(parsed_rows)
            for row in parsed_rows:
                yield where, row

    if not has_rows:
        notices.warn(f"{file.name} has no rows.")
    _report_columns(file.name, parser, notices)
    _report_assumptions(file.name, parser, notices)


def _advice(problem: BadRow, row: RawRow, parser: RowParser) -> str:
    """Return the end of the error message for a bad row, with the cure if the problem does not name one."""
    if not isinstance(problem, WrongColumns):
        return ". Mend the row, or set data.bad_rows to `drop`."
    if row.cells and not parser.plans:
        return ". A table without a header row needs `header` in data.sources, or --header."
    return "."


def _report_columns(file_name: str, parser: RowParser, notices: Notices) -> None:
    """Tell the user which column was given which role, and which likely ones were passed over."""
    descriptions = []
    rivals = []
    unused_reasoning = []
    for plan in list(parser.plans.values())[:_REPORTED_COLUMN_SETS]:
        descriptions.append(str(plan))
        rivals += plan.rivals
        unused_reasoning += plan.unused_reasoning

    for description in dict.fromkeys(descriptions):
        notices.note(f"{file_name}: {description}")
    for taken, passed_over in dict.fromkeys(rivals):
        notices.warn(f"{file_name}: using `{taken}` and not `{passed_over}`. Choose otherwise {HOW_TO_MAP}.")
    for column in dict.fromkeys(unused_reasoning):
        notices.warn(
            f"{file_name}: `{column}` may hold reasoning, and is not trained on. To train on it, map `reasoning`, or "
            f"`chosen_reasoning` and `rejected_reasoning`, {HOW_TO_MAP}."
        )


def _report_assumptions(file_name: str, parser: RowParser, notices: Notices) -> None:
    """Warn of what the parser changed or assumed in the rows."""
    for remark, count in parser.remarks.items():
        notices.warn(f"{file_name}: {count:,} rows {remark}.")
    if parser.labels == {"1"}:
        notices.warn(f"{file_name}: every label is 1, which is read as naming the answer whose column ends in 1.")


def drop_reason(row: ParsedRow) -> str | None:
    """Return the reason to drop a well-formed row, such as an empty answer, or None if it is usable."""
    if row.text is not None:
        return None if row.text.strip() else "empty_text"

    # A system prompt counts only where it is the whole prompt.
    questions = [message for message in row.prompt if message["role"] != "system"] or row.prompt
    if not any(message["content"].strip() for message in questions):
        return "empty_prompt"

    for answer in row.answers:
        for message in answer:
            if message["role"] == "assistant" and not message["content"].strip() and "tool_calls" not in message:
                return "empty_answer"

    if len(row.answers) == 2 and row.answers[0] == row.answers[1]:
        return "identical_answers"
    return None
