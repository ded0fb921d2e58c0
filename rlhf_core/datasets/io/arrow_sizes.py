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
Check = Callable[[float], None]
#: What any value takes, apart from its text: Python holds a pointer even to a null.
_VALUE_BYTES = 8


def parquet_sizes(path: Path, check: Check) -> Iterator[float]:
    """Yield the decoded bytes of a Parquet file, piece by piece."""
    metadata = pq.read_metadata(path)
    leaves = range(metadata.num_columns)
    chunks = {
        (group, leaf): metadata.row_group(group).column(leaf)
        for group in range(metadata.num_row_groups)
        for leaf in leaves
    }
    # These two bounds come from the metadata, and make it safe to read the texts.
    check(sum(chunk.total_uncompressed_size for chunk in chunks.values()))
    widths = [max(metadata.schema.column(leaf).length, _VALUE_BYTES) for leaf in leaves]
    check(sum(chunk.num_values * widths[leaf] for (_, leaf), chunk in chunks.items()))
    with (
        pq.ParquetFile(path, metadata=metadata) as plain,
        pq.ParquetFile(path, metadata=metadata, read_dictionary=list(leaves), arrow_extensions_enabled=False) as coded,
    ):
        for (group, leaf), chunk in chunks.items():
            encodings = " ".join(chunk.encodings)
            if chunk.physical_type != "BYTE_ARRAY":
                yield chunk.num_values * widths[leaf]
            elif "DICTIONARY" not in encodings and "DELTA_BYTE_ARRAY" not in encodings:
                yield chunk.total_uncompressed_size
            else:
                # Texts that are stored as differences cannot be read as a dictionary, so a few are decoded at a time.
                file, rows = (plain, 16) if "DELTA" in encodings else (coded, 2**14)
                for batch in file.reader.iter_batches(rows, [group], [leaf], use_threads=False):
                    yield value_sizes(batch.column(0), check).sum()


def value_sizes(array: Any, check: Check) -> NDArray[np.float64]:
    """The decoded bytes of each value of an Arrow array."""
    check(len(array) * _VALUE_BYTES)
    kind, least = array.type, np.full(len(array), float(_VALUE_BYTES))
    if not len(array):
        return least
    if isinstance(array, pa.ExtensionArray):
        return value_sizes(array.storage, check)
    if pa.types.is_dictionary(kind):
        sizes = pa.array(value_sizes(array.dictionary, check)).take(array.indices)
        return np.maximum(least, _numbers(sizes))
    if pa.types.is_run_end_encoded(kind):
        runs = np.searchsorted(_numbers(array.run_ends), array.offset + np.arange(len(array)), side="right")
        return value_sizes(array.values, check)[runs]
    if pa.types.is_struct(kind):
        return np.maximum(least, sum(value_sizes(array.field(index), check) for index in range(kind.num_fields)))
    if pa.types.is_union(kind):
        return least + max(value_sizes(array.field(index), check).max(initial=0) for index in range(kind.num_fields))
    if pa.types.is_nested(kind):
        return least + _list_sizes(array, check)
    if kind in (pa.string_view(), pa.binary_view()):  # each view is four numbers, of which the first is its length
        lengths = np.frombuffer(array.buffers()[1], np.uint32)[::4]
        return least + lengths[array.offset : array.offset + len(array)] * _numbers(array.is_valid())
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(kind):
        return least + _numbers(pc.binary_length(array))
    return least


def _list_sizes(array: Any, check: Check) -> NDArray[np.float64]:
    totals = np.concatenate([[0.0], np.cumsum(value_sizes(array.values, check))])
    if pa.types.is_fixed_size_list(array.type):
        borders = (array.offset + np.arange(len(array) + 1)) * array.type.list_size
        return np.diff(totals[borders])
    starts = _numbers(array.offsets)
    if hasattr(array, "sizes"):  # a list view, whose lists may overlap
        return totals[starts + _numbers(array.sizes)] - totals[starts]
    return np.diff(totals[starts])


def _numbers(array: Any) -> Any:
    return array.cast(pa.int64()).fill_null(0).to_numpy()
