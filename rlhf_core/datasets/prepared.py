"""The stored form of tokenised data.

A folder holds `rows.arrow` (an Arrow IPC file), the row numbers of each split in `train.npy` and `held_out.npy`,
and `manifest.json`. The same rows always give the same bytes, because DVC hashes the folder.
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

from ..errors import InputError, first_line
from ..trajectories import Group
from .render.renderer import Message

FORMAT = 1
BATCH_ROWS = 512
SCHEMA = pa.schema(
    {
        "prompt": pa.list_(pa.int32()),
        "answers": pa.list_(pa.list_(pa.int32())),
        "trained": pa.list_(pa.list_(pa.bool_())),
        "source": pa.large_string(),  # JSON: [prompt, answers, tools, fields]
    }
)


@dataclass(frozen=True)
class Record:
    """A prepared row: its tokens, cut to length, and its parsed messages, uncut."""

    group: Group
    prompt: list[Message]
    answers: list[list[Message]]
    tools: list[dict[str, Any]] | None
    #: The row's other fields, for reward functions.
    fields: dict[str, Any]


class Rows(Protocol):
    def __len__(self) -> int: ...

    def take(self, indices: Sequence[int]) -> list[Record]: ...


class Joined:
    """Several sets of rows, one after the other."""

    def __init__(self, parts: Sequence[Rows]) -> None:
        self.parts, self.starts = parts, [0, *itertools.accumulate(map(len, parts))]

    def __len__(self) -> int:
        return self.starts[-1]

    def take(self, indices: Sequence[int]) -> list[Record]:
        places = [(bisect.bisect_right(self.starts, index) - 1, index) for index in indices]
        return [self.parts[part].take([index - self.starts[part]])[0] for part, index in places]


class PreparedSplit:
    """Random access to one split. The rows are memory-mapped, and only those taken are read."""

    def __init__(self, folder: Path, split: Literal["train", "held_out"]) -> None:
        try:
            version = json.loads((folder / "manifest.json").read_bytes())["format"]
            if version != FORMAT:
                raise InputError(f"{folder} has format {version}, and this release reads {FORMAT}. Upgrade rlhf-flows.")
            self._rows = np.load(folder / f"{split}.npy", mmap_mode="r")
            self._file = pa.ipc.open_file(pa.memory_map(str(folder / "rows.arrow")))
        except FileNotFoundError:
            raise InputError(f"{folder} holds no prepared data. `rlhf run` makes it.") from None
        except (OSError, ValueError, KeyError, TypeError, EOFError) as error:
            raise InputError(f"{folder} is damaged ({first_line(error)}). Delete it and run again.") from None

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, indices: Sequence[int]) -> list[Record]:
        records = []
        for index in indices:
            batch, offset = divmod(int(self._rows[index]), BATCH_ROWS)
            (row,) = self._file.get_batch(batch).slice(offset, 1).to_pylist()
            records.append(Record(Group(row["prompt"], row["answers"], row["trained"]), *json.loads(row["source"])))
        return records


def write_rows(folder: Path, records: Iterable[Record]) -> int:
    """Stream the records of both splits to disk, and count them. `write_splits` completes the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in ("manifest.json", "rows.arrow", "train.npy", "held_out.npy"):
        (folder / name).unlink(missing_ok=True)  # each may be a link into DVC's cache
    # Dates, decimals and bytes of Parquet files reach reward functions as text.
    to_json = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=str).encode
    remaining = iter(records)
    count = 0
    with pa.OSFile(str(folder / "rows.arrow"), "wb") as file, pa.ipc.new_file(file, SCHEMA) as writer:
        while batch := list(itertools.islice(remaining, BATCH_ROWS)):
            sources = [to_json([record.prompt, record.answers, record.tools, record.fields]) for record in batch]
            columns = [
                [record.group.prompt for record in batch],
                [record.group.answers for record in batch],
                [record.group.trained for record in batch],
                [source.encode(errors="replace") for source in sources],
            ]
            writer.write_batch(pa.record_batch(columns, schema=SCHEMA))
            count += len(batch)
    return count


def write_splits(folder: Path, train: ArrayLike, held_out: ArrayLike) -> None:
    manifest = {"format": FORMAT}
    for name, rows in (("train", train), ("held_out", held_out)):
        numbers = np.asarray(rows, dtype="<i8")
        np.save(folder / f"{name}.npy", numbers)
        manifest[name] = len(numbers)
    (folder / "manifest.json").write_text(json.dumps(manifest) + "\n", encoding="utf-8")


def write_prepared(folder: Path, train: Iterable[Record], held_out: Iterable[Record] = ()) -> None:
    train = list(train)
    rows = write_rows(folder, itertools.chain(train, held_out))
    write_splits(folder, np.arange(len(train)), np.arange(len(train), rows))
