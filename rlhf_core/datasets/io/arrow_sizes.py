"""Measures what Parquet and Arrow data would take once decoded, without decoding it.

A dictionary or a run-length encoding stores a value once for any number of rows, so a small file can fill the machine.
"""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

#: Raises if this many bytes are too many.
SizeCheck = Callable[[float], None]

#: What any value takes, apart from its text: Python holds a pointer even to a null.
_VALUE_BYTES = 8
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
_TEXT_VIEW_TYPES = (pa.string_view(), pa.binary_view())


def parquet_sizes(path: Path, check: SizeCheck) -> Iterator[float]:
    """Yield the decoded bytes of a Parquet file, piece by piece."""
    metadata = pq.read_metadata(path)
    columns = list(range(metadata.num_columns))  # each leaf of a nested column counts as one
    widths = [max(metadata.schema.column(column).length, _VALUE_BYTES) for column in columns]
    chunks = {}
    for row_group in range(metadata.num_row_groups):
        for column in columns:
            chunks[row_group, column] = metadata.row_group(row_group).column(column)

    # These two bounds come from the metadata, and make it safe to read the texts.
    check(sum(chunk.total_uncompressed_size for chunk in chunks.values()))
    check(sum(chunk.num_values * widths[column] for (_, column), chunk in chunks.items()))

    with (
        pq.ParquetFile(path, metadata=metadata) as decoded,
        pq.ParquetFile(path, metadata=metadata, read_dictionary=columns, arrow_extensions_enabled=False) as encoded,
    ):
        for (row_group, column), chunk in chunks.items():
            encodings = " ".join(chunk.encodings)
            if chunk.physical_type != "BYTE_ARRAY":
                yield chunk.num_values * widths[column]
                continue
            if "DICTIONARY" not in encodings and "DELTA_BYTE_ARRAY" not in encodings:
                yield chunk.total_uncompressed_size
                continue

            if "DELTA" in encodings:
                # Texts that are stored as differences cannot be read as a dictionary, so a few are decoded at a time.
                batches = decoded.reader.iter_batches(16, [row_group], [column], use_threads=False)
            else:
                batches = encoded.reader.iter_batches(2**14, [row_group], [column], use_threads=False)
            for batch in batches:
                yield value_sizes(batch.column(0), check).sum()


def value_sizes(array: Any, check: SizeCheck) -> NDArray[np.float64]:
    """Return the decoded bytes of each value of an Arrow array."""
    check(len(array) * _VALUE_BYTES)
    arrow_type = array.type
    minimum = np.full(len(array), float(_VALUE_BYTES))
    if not len(array):
        return minimum

    if isinstance(array, pa.ExtensionArray):
        return value_sizes(array.storage, check)
    if pa.types.is_dictionary(arrow_type):
        entry_sizes = pa.array(value_sizes(array.dictionary, check))
        return np.maximum(minimum, _to_integers(entry_sizes.take(array.indices)))
    if pa.types.is_run_end_encoded(arrow_type):
        positions = array.offset + np.arange(len(array))
        runs = np.searchsorted(_to_integers(array.run_ends), positions, side="right")
        return value_sizes(array.values, check)[runs]

    if pa.types.is_struct(arrow_type):
        return np.maximum(minimum, sum(_field_sizes(array, check)))
    if pa.types.is_union(arrow_type):
        return minimum + max(sizes.max(initial=0) for sizes in _field_sizes(array, check))
    if pa.types.is_nested(arrow_type):
        return minimum + _list_sizes(array, check)

    if arrow_type in _TEXT_VIEW_TYPES:
        # Each view is four numbers, of which the first is its length.
        all_lengths = np.frombuffer(array.buffers()[1], np.uint32)[::4]
        lengths = all_lengths[array.offset : array.offset + len(array)]
        return minimum + lengths * _to_integers(array.is_valid())
    if arrow_type in _TEXT_TYPES or pa.types.is_fixed_size_binary(arrow_type):
        return minimum + _to_integers(pc.binary_length(array))
    return minimum


def _field_sizes(array: Any, check: SizeCheck) -> Iterator[NDArray[np.float64]]:
    """Yield the sizes of the values of each field of a struct or a union."""
    for index in range(array.type.num_fields):
        yield value_sizes(array.field(index), check)


def _list_sizes(array: Any, check: SizeCheck) -> NDArray[np.float64]:
    """Return the summed sizes of the items of each list."""
    bytes_before_item = np.concatenate([[0.0], np.cumsum(value_sizes(array.values, check))])
    if pa.types.is_fixed_size_list(array.type):
        borders = (array.offset + np.arange(len(array) + 1)) * array.type.list_size
        return np.diff(bytes_before_item[borders])

    starts = _to_integers(array.offsets)
    if hasattr(array, "sizes"):  # a list view, whose lists may overlap
        ends = starts + _to_integers(array.sizes)
        return bytes_before_item[ends] - bytes_before_item[starts]
    return np.diff(bytes_before_item[starts])


def _to_integers(array: Any) -> Any:
    """Convert an Arrow array to NumPy, with 0 for each null."""
    return array.cast(pa.int64()).fill_null(0).to_numpy()
