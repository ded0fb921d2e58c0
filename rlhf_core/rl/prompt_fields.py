"""Listing the fields of the prepared prompts, so that a rare field can be told from a misspelt one."""

import functools
import json
from pathlib import Path

import pyarrow as pa


@functools.lru_cache(maxsize=4)
def _field_names(file: Path, version: tuple[int, ...]) -> tuple[str, ...]:
    """Read every row once. `version` changes with the file, and is only the key of the cache."""
    names: set[str] = set()
    with pa.memory_map(str(file)) as mapped:
        rows = pa.ipc.open_file(mapped)
        for number in range(rows.num_record_batches):
            for source in rows.get_batch(number)["source"].to_pylist():
                *_, fields = json.loads(source)
                names.update(fields)
    return tuple(sorted(names))


def prompt_fields(root: Path) -> tuple[str, ...]:
    """Name each field that any prompt has, in training or held out."""
    file = root / "data/prepared/prompts/rows.arrow"
    status = file.stat()
    return _field_names(file, (status.st_ino, status.st_size, status.st_mtime_ns))
