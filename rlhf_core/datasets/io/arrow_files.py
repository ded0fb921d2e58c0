"""Reads the rows of Parquet and Arrow files."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from ...errors import InputError, first_line
from ..rows import ArrowStruct, BadRow, RawRow
from .arrow_sizes import parquet_sizes, value_sizes
from .json_files import parse_json
from .limits import check_expansion

#: Gives a value of one Arrow type the form that it would have in a JSON file.
Converter = Callable[[Any], Any]

_BATCH_ROWS = 256
_PARQUET = b"PAR1"
_ARROW_FILE = b"ARROW1"


def arrow_rows(path: Path, name: str, first_bytes: bytes) -> Iterator[RawRow]:
    """Yield the rows of a Parquet or Arrow file. Raises `InputError` first if they decode to more than the limit."""
    number = 0
    try:
        _check_decoded_size(path, name, first_bytes)
        for batch in _read_batches(path, first_bytes):
            converters = {column.name: _converter_for(column.type) for column in batch.schema}
            for offset in range(0, len(batch), _BATCH_ROWS):
                for values in batch.slice(offset, _BATCH_ROWS).to_pylist():
                    number += 1
                    yield RawRow(f"row {number}", _convert_row(values, converters), padded=True)
    except (pa.ArrowException, OSError, ValueError, OverflowError, IndexError) as error:
        place = f", after row {number}," if number else ""
        raise InputError(f"{name}{place} is damaged or cut short ({first_line(error)}).") from None


def _check_decoded_size(path: Path, name: str, first_bytes: bytes) -> None:
    check = partial(check_expansion, name, path.stat().st_size)
    if first_bytes.startswith(_PARQUET):
        sizes = parquet_sizes(path, check)
    else:
        sizes = (value_sizes(batch.to_struct_array(), check).sum() for batch in _read_batches(path, first_bytes))
    for total in itertools.accumulate(sizes):
        check(total)


def _read_batches(path: Path, first_bytes: bytes) -> Iterator[Any]:
    with pa.OSFile(str(path)) as file:
        if first_bytes.startswith(_PARQUET):
            table = pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False)
            for row_group in range(table.num_row_groups):
                yield from table.iter_batches(_BATCH_ROWS, [row_group], use_threads=False)
        elif first_bytes.startswith(_ARROW_FILE):
            reader = pa.ipc.open_file(file)
            for index in range(reader.num_record_batches):
                yield reader.get_batch(index)
        else:
            yield from pa.ipc.open_stream(file)


def _convert_row(values: dict[str, Any], converters: dict[str, Converter]) -> dict[str, Any] | BadRow:
    try:
        return {key: converters[key](value) for key, value in values.items()}
    except BadRow as problem:
        return problem


def _converter_for(arrow_type: Any) -> Converter:
    """Make the converter for an Arrow type. It marks structs, so that their padding can be removed later."""
    if isinstance(arrow_type, pa.JsonType):
        return _convert_json
    if pa.types.is_struct(arrow_type):
        return partial(_convert_struct, {field.name: _converter_for(field.type) for field in arrow_type})
    if pa.types.is_map(arrow_type):
        return partial(_convert_map, _converter_for(arrow_type.item_type))
    if pa.types.is_dictionary(arrow_type) or pa.types.is_run_end_encoded(arrow_type):
        return _converter_for(arrow_type.value_type)
    if pa.types.is_nested(arrow_type) and not pa.types.is_union(arrow_type):
        return partial(_convert_list, _converter_for(arrow_type.value_type))
    return lambda value: value


def _convert_json(text: str | None) -> Any:
    if not text:
        return text
    return parse_json(text)


def _convert_struct(converters: dict[str, Converter], struct: dict[str, Any] | None) -> Any:
    if not struct:
        return struct
    return ArrowStruct({name: convert(struct[name]) for name, convert in converters.items()})


def _convert_map(convert: Converter, pairs: list[tuple[Any, Any]] | None) -> Any:
    if pairs is None:
        return None
    return {str(key): convert(item) for key, item in pairs}


def _convert_list(convert: Converter, items: list[Any] | None) -> Any:
    if items is None:
        return None
    return [convert(item) for item in items]
