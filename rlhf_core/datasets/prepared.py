"""Reads and writes prepared data, the stored form of tokenised rows.

A folder holds `rows.arrow` (an Arrow IPC file), the row numbers of each split in `train.npy` and `held_out.npy`,
and `manifest.json`. The prompts of a mix also have `tasks.npy`, with each row's place in the manifest's list of
tasks. Pairs of an agent's episodes may have `branches.npy`, with the row, answer, start and parent of each branch.
The same rows always give the same bytes, because DVC hashes the folder.
"""

import bisect
import itertools
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from ..config.tasks import UNNAMED
from ..errors import InputError, first_line
from ..trajectories import Branch, Group
from .rows import Message, Tools

FORMAT = 2
#: Rows with no branches keep this format, so their folder's hash stays and nothing is retrained.
FORMAT_WITHOUT_BRANCHES = 1
BATCH_ROWS = 512
SCHEMA = pa.schema(
    {
        "prompt": pa.list_(pa.int32()),
        "answers": pa.list_(pa.list_(pa.int32())),
        "trained": pa.list_(pa.list_(pa.bool_())),
        "source": pa.large_string(),  # JSON: [prompt, answers, tools, fields]
    }
)
# With `default=str`, the dates, decimals and bytes of Parquet files reach reward functions as text.
_SOURCE_ENCODER = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str)


@dataclass(frozen=True)
class PreparedRow:
    """A row that is ready for training: its tokens, cut to length, and its messages, uncut."""

    group: Group
    prompt: list[Message]
    answers: list[list[Message]]
    tools: Tools
    #: The row's other columns, for reward functions.
    fields: dict[str, Any]
    #: The name of the task that the prompt belongs to.
    task: str = UNNAMED


@dataclass(frozen=True)
class RowTasks:
    """Which task each stored row belongs to."""

    names: Sequence[str]
    #: For each row, an index into `names`.
    numbers: np.ndarray


class RowSet(Protocol):
    """Prepared rows that can be read by index."""

    def __len__(self) -> int: ...

    def take(self, indices: Sequence[int]) -> list[PreparedRow]:
        """Return the rows at these indices, in that order."""


class JoinedRowSets:
    """Several sets of rows that are read as one, each after the other."""

    def __init__(self, parts: Sequence[RowSet]) -> None:
        self.parts = parts
        #: The index of each part's first row, and then the number of all rows.
        self.starts = [0, *itertools.accumulate(len(part) for part in parts)]

    def __len__(self) -> int:
        return self.starts[-1]

    def take(self, indices: Sequence[int]) -> list[PreparedRow]:
        """Return the rows at these indices, in that order."""
        rows = []
        for index in indices:
            part_number = bisect.bisect_right(self.starts, index) - 1
            index_in_part = index - self.starts[part_number]
            rows += self.parts[part_number].take([index_in_part])
        return rows


class PreparedSplit:
    """Random access to one split. The rows are memory-mapped, and only those taken are read."""

    def __init__(self, folder: Path, split: Literal["train", "held_out"]) -> None:
        try:
            manifest = json.loads((folder / "manifest.json").read_bytes())
            version = manifest["format"]
            if version not in (FORMAT_WITHOUT_BRANCHES, FORMAT):
                raise InputError(f"{folder} has format {version}, and this release reads {FORMAT}. Upgrade rlhf-flows.")
            self._row_numbers = np.load(folder / f"{split}.npy", mmap_mode="r")
            self._file = pa.ipc.open_file(pa.memory_map(str(folder / "rows.arrow")))
            self._tasks: RowTasks | None = None
            if "tasks" in manifest:
                self._tasks = RowTasks(manifest["tasks"], np.load(folder / "tasks.npy", mmap_mode="r"))
            self._branches = np.empty((0, 4), dtype=np.int64)
            if version == FORMAT:
                self._branches = np.load(folder / "branches.npy")
        except FileNotFoundError:
            raise InputError(f"{folder} holds no prepared data. `rlhf run` makes it.") from None
        except (OSError, ValueError, KeyError, TypeError, EOFError) as error:
            raise InputError(f"{folder} is damaged ({first_line(error)}). Delete it and run again.") from None

    def __len__(self) -> int:
        return len(self._row_numbers)

    def take(self, indices: Sequence[int]) -> list[PreparedRow]:
        """Return the split's rows at these indices, in that order."""
        return [self._read_row(int(self._row_numbers[index])) for index in indices]

    def first_copies(self) -> np.ndarray:
        """Return, for each index, the first index that has the same row. Source weights repeat rows."""
        _, first_indices, places = np.unique(self._row_numbers, return_index=True, return_inverse=True)
        return first_indices[places]

    def rows_by_task(self) -> dict[str, np.ndarray]:
        """Return the indices of each task's rows in this split, in order. A task may have none."""
        if self._tasks is None:
            return {UNNAMED: np.arange(len(self))}
        numbers = self._tasks.numbers[self._row_numbers]
        return {name: np.flatnonzero(numbers == number) for number, name in enumerate(self._tasks.names)}

    def field_names_by_task(self) -> dict[str, set[str]]:
        """Return the names of all fields that each task's rows have, in either split. It reads every row."""
        names: dict[str, set[str]] = {}
        for batch_number in range(self._file.num_record_batches):
            sources = self._file.get_batch(batch_number)["source"].to_pylist()
            for row_number, source in enumerate(sources, start=batch_number * BATCH_ROWS):
                *_, fields = json.loads(source)
                names.setdefault(self._task_of(row_number), set()).update(fields)
        return names

    def _task_of(self, row_number: int) -> str:
        if self._tasks is None:
            return UNNAMED
        return self._tasks.names[self._tasks.numbers[row_number]]

    def _branches_of(self, row_number: int, answer_count: int) -> list[Sequence[Branch]] | None:
        first, end = np.searchsorted(self._branches[:, 0], [row_number, row_number + 1])
        if first == end:
            return None
        by_answer: list[list[Branch]] = [[] for _ in range(answer_count)]
        for _, answer, start, parent in self._branches[first:end].tolist():
            by_answer[answer].append(Branch(start, parent))
        return list(by_answer)

    def _read_row(self, row_number: int) -> PreparedRow:
        batch_number, offset = divmod(row_number, BATCH_ROWS)
        (stored,) = self._file.get_batch(batch_number).slice(offset, 1).to_pylist()
        branches = self._branches_of(row_number, len(stored["answers"]))
        group = Group(stored["prompt"], stored["answers"], stored["trained"], branches)
        prompt, answers, tools, fields = json.loads(stored["source"])
        return PreparedRow(group, prompt, answers, tools, fields, self._task_of(row_number))


def write_rows(folder: Path, records: Iterable[PreparedRow]) -> int:
    """Stream the rows of both splits to disk, and return their number. `write_splits` completes the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("manifest.json", "rows.arrow", "train.npy", "held_out.npy", "tasks.npy", "branches.npy"):
        (folder / name).unlink(missing_ok=True)  # each may be a link into DVC's cache

    remaining = iter(records)
    count = 0
    branches = []
    with pa.OSFile(str(folder / "rows.arrow"), "wb") as file, pa.ipc.new_file(file, SCHEMA) as writer:
        while batch := list(itertools.islice(remaining, BATCH_ROWS)):
            writer.write_batch(_to_arrow(batch))
            branches += _branch_table(batch, count)
            count += len(batch)
    if branches:
        np.save(folder / "branches.npy", np.array(branches, dtype="<i8"))
    return count


def _branch_table(rows: list[PreparedRow], first: int) -> list[tuple[int, int, int, int]]:
    """List the row, answer, start and parent of each branch. The rows are numbered from `first`."""
    table = []
    for number, row in enumerate(rows, start=first):
        for answer, branches in enumerate(row.group.branches or ()):
            table += [(number, answer, branch.start, branch.parent) for branch in branches]
    return table


def _to_arrow(rows: list[PreparedRow]) -> Any:
    sources = [_SOURCE_ENCODER.encode([row.prompt, row.answers, row.tools, row.fields]) for row in rows]
    columns = [
        [row.group.prompt for row in rows],
        [row.group.answers for row in rows],
        [row.group.trained for row in rows],
        [source.encode(errors="replace") for source in sources],
    ]
    return pa.record_batch(columns, schema=SCHEMA)


def write_splits(folder: Path, train: ArrayLike, held_out: ArrayLike, tasks: RowTasks | None = None) -> None:
    """Write the row numbers of each split, and the manifest that marks the folder as complete."""
    manifest: dict[str, Any] = {"format": FORMAT_WITHOUT_BRANCHES}
    if (folder / "branches.npy").exists():
        manifest["format"] = FORMAT
    if tasks:
        manifest["tasks"] = list(tasks.names)
        np.save(folder / "tasks.npy", np.asarray(tasks.numbers, dtype="<i4"))
    for split, row_numbers in (("train", train), ("held_out", held_out)):
        stored = np.asarray(row_numbers, dtype="<i8")
        np.save(folder / f"{split}.npy", stored)
        manifest[split] = len(stored)
    (folder / "manifest.json").write_text(json.dumps(manifest) + "\n", encoding="utf-8")


def write_prepared(folder: Path, train: Iterable[PreparedRow], held_out: Iterable[PreparedRow] = ()) -> None:
    """Write a whole folder of prepared data from rows that are already split."""
    train = list(train)
    rows = [*train, *held_out]
    write_rows(folder, rows)

    tasks = None
    if any(row.task for row in rows):
        names, numbers = np.unique([row.task for row in rows], return_inverse=True)
        tasks = RowTasks(names.tolist(), numbers)
    write_splits(folder, np.arange(len(train)), np.arange(len(train), len(rows)), tasks)
