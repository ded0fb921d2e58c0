"""Reads the rows of Parquet and Arrow files."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import InputError, first_line
from ..rows import BadRow, Row, Struct
from .arrow_sizes import parquet_sizes, value_sizes
from .json_files import parse_json
from .limits import check_expansion

Convert = Callable[[Any], Any]

_BATCH = 256


def arrow_rows(path: Path, name: str, start: bytes) -> Iterator[Row]:
    """Yield the rows of a file that begins with the bytes `start`, unless they decode to more than the limit."""
    number = 0
    try:
        _check_size(path, name, start)
        for batch in _batches(path, start):
            converters = {column.name: _converter(column.type) for column in batch.schema}
            for offset in range(0, len(batch), _BATCH):
                for values in batch.slice(offset, _BATCH).to_pylist():
                    number += 1
                    yield Row(f"row {number}", _row(values, converters), padded=True)
    except (pa.ArrowException, OSError, ValueError, OverflowError, IndexError) as error:
        place = f", after row {number}," if number else ""
        raise InputError(f"{name}{place} is damaged or cut short ({first_line(error)}).") from None


def _check_size(path: Path, name: str, start: bytes) -> None:
    check = partial(check_expansion, name, path.stat().st_size)
    if start.startswith(b"PAR1"):
        sizes = parquet_sizes(path, check)
    else:
        sizes = (value_sizes(batch.to_struct_array(), check).sum() for batch in _batches(path, start))
    for total in itertools.accumulate(sizes):
        check(total)


def _batches(path: Path, start: bytes) -> Iterator[Any]:
    with pa.OSFile(str(path)) as file:
        if start.startswith(b"PAR1"):
            table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            for group in range(table.num_row_groups):
                yield from table.iter_batches(_BATCH, [group], use_threads=False)
        elif start.startswith(b"ARROW1"):
            reader = pa.ipc.open_file(file)
            yield from map(reader.get_batch, range(reader.num_record_batches))
        else:
            yield from pa.ipc.open_stream(file)


def _row(values: dict[str, Any], converters: dict[str, Convert]) -> dict[str, Any] | BadRow:
    try:
        return {key: converters[key](value) for key, value in values.items()}
    except BadRow as problem:
        return problem


def _converter(kind: Any) -> Convert:
    """Make a function that gives a value of the Arrow type `kind` its form in JSON, with its structs marked."""
    if isinstance(kind, pa.JsonType):
        return lambda text: text and parse_json(text)
    if pa.types.is_struct(kind):
        fields = {field.name: _converter(field.type) for field in kind}
        return lambda value: value and Struct({name: convert(value[name]) for name, convert in fields.items()})
    if pa.types.is_map(kind):
        convert = _converter(kind.item_type)
        return lambda pairs: None if pairs is None else {str(key): convert(item) for key, item in pairs}
    if pa.types.is_dictionary(kind) or pa.types.is_run_end_encoded(kind):
        return _converter(kind.value_type)
    if pa.types.is_nested(kind) and not pa.types.is_union(kind):
        convert = _converter(kind.value_type)
        return lambda items: items and list(map(convert, items))
    return lambda value: value
