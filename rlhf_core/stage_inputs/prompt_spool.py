"""Turns a user's file into the spool that `rlhf generate` answers: a line for each row, with its prompt's tokens.

The spool is written and read as a stream, so its size costs no memory. It is written anew each time that the command
runs.
"""

import hashlib
import itertools
import json
import math
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..config.data import Columns, Source
from ..datasets.io.file_formats import read_raw_rows
from ..datasets.io.locations import DataFile
from ..datasets.parse.row_shapes import RowParser
from ..datasets.prepared import PreparedRow, RowTasks, write_rows, write_splits
from ..datasets.reading import drop_reason
from ..datasets.render.chat_template import Unrenderable
from ..datasets.render.renderer import Renderer
from ..datasets.rows import BadRow, LeftOut, Notices, ParsedRow, RawRow, excerpt, without_padding
from ..errors import InputError
from ..trajectories import Group

SPOOL_FILE = "prompts.jsonl"
#: The fields that the job writes. A row's own fields of these names are replaced.
ANSWER_FIELDS = ("responses", "scores")
#: A reward is tried on the first of the rows, and on the first that has each field.
_TRIAL_ROWS = 64
_MOST_TRIAL_ROWS = 512
_ROWS_BETWEEN_NOTES = 100_000

#: Returns the name of a row's task, given the row's own fields.
TaskChooser = Callable[[dict[str, Any]], str]


class SpooledRow(NamedTuple):
    """One row of the user's file."""

    #: Its fields, as they go into the output.
    values: dict[str, Any]
    #: None for a row that cannot be answered. Its values then say why, under `error`.
    record: PreparedRow | None


@dataclass
class SpoolSummary:
    """What a spool holds."""

    rows: int = 0
    longest_prompt: int = 0
    #: The rows that can be answered, by task.
    by_task: Counter[str] = field(default_factory=Counter)
    digest: str = ""

    @property
    def unanswered(self) -> int:
        """The number of rows that cannot be answered."""
        return self.rows - self.by_task.total()


def json_line(value: Any) -> bytes:
    """Encode a line of JSON Lines. Dates and decimals become text, and a lone surrogate stays an escape."""
    return json.dumps(value, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n"


def _without_nan(value: Any) -> Any:
    """Copy a value with null for each NaN or infinity, which JSON does not have."""
    if isinstance(value, dict):
        return {key: _without_nan(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_without_nan(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value


class PromptReader:
    """Reads and tokenises the rows of a source for one model. No prompt is shortened, and no row is left out."""

    def __init__(
        self,
        source: Source,
        renderer: Renderer,
        positions: int | None,
        task_of: TaskChooser,
        keeps_bad_rows: bool,
        notices: Notices,
    ) -> None:
        """`positions` is the model's context length. Without `keeps_bad_rows`, a bad row is an `InputError`."""
        self.source = source
        self.renderer = renderer
        self.positions = positions
        self.task_of = task_of
        self.keeps_bad_rows = keeps_bad_rows
        self.notices = notices
        self._output_parser = RowParser("prompts", Columns())
        self._replaced_fields: set[str] = set()

    def rows(self, files: Sequence[DataFile]) -> Iterator[SpooledRow]:
        """Yield the rows of these files, in order."""
        for file in files:
            parser = RowParser("prompts", self.source.columns)
            with file.fetch() as path, closing(read_raw_rows(path, file.name, self.source, self.notices)) as raw_rows:
                for raw_row in raw_rows:
                    yield from self._rows_of(raw_row, parser, f"{file.name}, {raw_row.place}")
            for plan in itertools.islice(parser.plans.values(), 1):
                self.notices.note(f"{file.name}: {plan}")
        for name in sorted(self._replaced_fields):
            self.notices.warn(f"The rows' own `{name}` are not copied to the output.")

    def _rows_of(self, raw_row: RawRow, parser: RowParser, where: str) -> list[SpooledRow]:
        values = self._own_values(raw_row)
        try:
            parsed_rows = parser.parse(raw_row)
            if len(parsed_rows) > 1:  # a Self-Instruct row has a prompt for each of its instances
                return [self._tokenised(_without_nan(parsed.fields), parsed) for parsed in parsed_rows]
            return [self._tokenised(values, parsed_rows[0])]
        except BadRow as problem:
            message = problem.at(where)
        except (LeftOut, Unrenderable) as problem:
            message = f"{where}: {problem}"

        if not self.keeps_bad_rows:
            raise InputError(f"{message}. Mend the row, or leave it unanswered with --set data.bad_rows=drop.")
        return [SpooledRow(values | {"error": message}, None)]

    def _own_values(self, raw_row: RawRow) -> dict[str, Any]:
        values = raw_row.values
        if isinstance(values, str):
            return {"text": values}
        if isinstance(values, list):
            return {"messages": values}
        if not isinstance(values, dict):
            return {}

        self._replaced_fields.update(name for name in ANSWER_FIELDS if name in values)
        kept = {name: value for name, value in values.items() if name not in ANSWER_FIELDS}
        return _without_nan(without_padding(kept))

    def _tokenised(self, values: dict[str, Any], parsed: ParsedRow) -> SpooledRow:
        if drop_reason(parsed):
            raise BadRow("the prompt is empty")
        ids = self.renderer.prompt_ids(parsed.prompt, parsed.tools)
        if self.positions and len(ids) >= self.positions:
            start = excerpt(parsed.prompt[-1]["content"], 30)
            raise BadRow(f"the prompt {start} has {len(ids):,} tokens, and the model has {self.positions:,} positions")

        record = PreparedRow(Group(ids, []), parsed.prompt, [], parsed.tools, parsed.fields, self.task_of(values))
        return SpooledRow(self._with_prompt(values, parsed), record)

    def _with_prompt(self, values: dict[str, Any], parsed: ParsedRow) -> dict[str, Any]:
        """Add the prompt as a field if a reader of the output would not find it, as for a line of plain text."""
        with suppress(BadRow, LeftOut):
            read_again = self._output_parser.parse(RawRow("", values | {"responses": ["a", "b"]}))
            if [row.prompt for row in read_again] == [parsed.prompt]:
                return values

        is_one_question = [message["role"] for message in parsed.prompt] == ["user"]
        if is_one_question and "prompt" not in values:
            return values | {"prompt": parsed.prompt[0]["content"]}
        if "prompt" not in values:
            return values | {"prompt": parsed.prompt}
        return {**values, "messages": values.get("messages", parsed.prompt)}


def write_spool(home: Path, rows: Iterable[SpooledRow], notices: Notices) -> SpoolSummary:
    """Write the spool into a job's folder, and a few of its rows as prepared data, on which a reward is tried."""
    summary = SpoolSummary()
    digest = hashlib.sha256()
    trial_rows: list[PreparedRow] = []
    trial_fields: set[str] = set()

    with (home / SPOOL_FILE).open("wb") as file:
        for values, record in rows:
            line = json_line([values, _stored(record)])
            file.write(line)
            digest.update(line)
            summary.rows += 1
            if summary.rows % _ROWS_BETWEEN_NOTES == 0:
                notices.note(f"Read {summary.rows:,} rows.")
            if record is None:
                continue

            summary.by_task[record.task] += 1
            summary.longest_prompt = max(summary.longest_prompt, len(record.group.prompt))
            is_new_kind = summary.by_task[record.task] == 1 or not trial_fields.issuperset(record.fields)
            if len(trial_rows) < _TRIAL_ROWS or (is_new_kind and len(trial_rows) < _MOST_TRIAL_ROWS):
                trial_rows.append(record)
                trial_fields.update(record.fields)

    _write_trial_rows(home / "data/prepared/prompts", trial_rows)
    summary.digest = digest.hexdigest()
    return summary


def _write_trial_rows(folder: Path, rows: Sequence[PreparedRow]) -> None:
    names = sorted({row.task for row in rows})
    tasks = RowTasks(names, np.array([names.index(row.task) for row in rows]))
    write_splits(folder, np.arange(write_rows(folder, rows)), [], tasks)


def _stored(record: PreparedRow | None) -> list[Any] | None:
    if record is None:
        return None
    return [record.group.prompt, record.prompt, record.tools, record.fields, record.task]


def read_spool(home: Path, first: int) -> Generator[SpooledRow, None, None]:
    """Yield the rows of the spool in a job's folder, from the one with the number `first` on."""
    with (home / SPOOL_FILE).open("rb") as file:
        for line in itertools.islice(file, first, None):
            values, stored = json.loads(line)
            record = None
            if stored:
                ids, prompt, tools, fields, task = stored
                record = PreparedRow(Group(ids, []), prompt, [], tools, fields, task)
            yield SpooledRow(values, record)
