"""Writes and reads one rank's shard of a checkpoint: files of raw fp32 numbers, and an index of the chunks in them."""

import gzip
import json
import math
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ..errors import RunError, first_line
from .store import Store

#: Bytes of one number.
BYTES_PER_NUMBER = 4
#: A chunk is split into this many blocks, each with a checksum, so that a rank can verify just the part that it reads.
BLOCKS = 16
#: In numbers.
SMALLEST_BLOCK = 256
#: Hexadecimal digits of one block's checksum.
_CHECKSUM_DIGITS = 8


class DamagedError(RunError):
    """A checkpoint is proven to be damaged. A failure of the store or of the network never counts as damage."""


def damage_or_outage(file: Store, error: OSError, needed_bytes: int = 0) -> RunError:
    """Return the error to raise for a checkpoint's file that could not be read.

    It is a `DamagedError` only if a listing shows the file to be missing, or shorter than `needed_bytes`.
    """
    sizes = file.parent.sizes()
    # An empty listing may also be that of a store which has lost its bucket or its mount for a while.
    is_store_there = bool(sizes or file.parent.parent.sizes())
    is_missing_or_short = file.name not in sizes or sizes[file.name] < needed_bytes
    if is_store_there and is_missing_or_short:
        return DamagedError(f"{file.name} is missing or cut short")
    return RunError(f"{file.url} cannot be read ({first_line(error)}). The checkpoint is kept.")


def read_file(file: Store, start: int | None = None, end: int | None = None) -> bytes:
    """Read a checkpoint's file, or the bytes from `start` to `end`."""
    try:
        return file.read_bytes(start, end)
    except OSError as error:
        raise damage_or_outage(file, error, end or 0) from None


class Chunk(NamedTuple):
    """Consecutive elements of one flattened tensor, and where they are stored."""

    #: The tensor's name.
    key: str
    #: The position of the first element in the tensor, and the number of elements.
    start: int
    length: int
    file: str
    #: The position in the file, in bytes.
    offset: int
    #: Each block's CRC-32 as 8 hexadecimal digits. Empty where the whole file has been verified.
    checksums: str = ""


def _block_bytes(chunk: Chunk) -> int:
    return BYTES_PER_NUMBER * max(SMALLEST_BLOCK, math.ceil(chunk.length / BLOCKS))


def _checksums(data: memoryview, block_bytes: int) -> str:
    """Return the checksums of the blocks of `data`, joined into one string."""
    starts = range(0, len(data), block_bytes)
    return "".join(f"{zlib.crc32(data[start : start + block_bytes]):08x}" for start in starts)


def write_chunks(target: Store, data: memoryview, chunks: list[Chunk]) -> list[Chunk]:
    """Write `data` as the one file that holds these chunks, and return the chunks with their checksums."""
    (target / chunks[0].file).write_bytes(data)

    written = []
    for chunk in chunks:
        chunk_data = data[chunk.offset : chunk.offset + BYTES_PER_NUMBER * chunk.length]
        written.append(chunk._replace(checksums=_checksums(chunk_data, _block_bytes(chunk))))
    return written


def read_chunk(source: Store, chunk: Chunk, first: int, count: int) -> bytearray:
    """Read `count` elements of a chunk, starting at its element `first`, and verify the blocks that they lie in."""
    # All positions are in bytes from the start of the chunk.
    wanted_start = BYTES_PER_NUMBER * first
    wanted_end = BYTES_PER_NUMBER * (first + count)

    # Only whole blocks can be verified, so the range that is read is widened to them.
    block_bytes = _block_bytes(chunk)
    first_block = wanted_start // block_bytes
    end_block = math.ceil(wanted_end / block_bytes)
    start = first_block * block_bytes
    end = min(end_block * block_bytes, BYTES_PER_NUMBER * chunk.length)
    expected = chunk.checksums[_CHECKSUM_DIGITS * first_block : _CHECKSUM_DIGITS * end_block]

    for _ in range(2):  # the first copy may have been corrupted in transit
        data = memoryview(read_file(source / chunk.file, chunk.offset + start, chunk.offset + end))
        if len(data) != end - start:
            continue
        if not expected or _checksums(data, block_bytes) == expected:
            return bytearray(data[wanted_start - start : wanted_end - start])
    raise DamagedError(f"{chunk.file} does not match its checksum")


def encode_index(chunks: Iterable[Chunk]) -> bytes:
    """Encode a list of chunks as an index file. gzip gives it a checksum of its own."""
    return gzip.compress(json.dumps(list(chunks)).encode())


def decode_indexes(indexes: Iterable[bytes]) -> list[Chunk]:
    """Return the chunks of all these index files. Raises `DamagedError` if one is garbled."""
    chunks: list[Chunk] = []
    try:
        for index in indexes:
            rows = json.loads(gzip.decompress(index))
            chunks.extend(Chunk(*row) for row in rows)
    except (OSError, EOFError, ValueError, zlib.error):
        raise DamagedError("an index cannot be read") from None
    return chunks


def _file_checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(2**24):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _safetensors_chunks(path: Path, name: str) -> list[Chunk]:
    """Describe each tensor of the safetensors file at `path` as one chunk of the checkpoint's file `name`."""
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))
        data_start = file.tell()
    header.pop("__metadata__", None)

    chunks = []
    for key, entry in header.items():
        start, end = entry["data_offsets"]
        chunks.append(
            Chunk(key, start=0, length=(end - start) // BYTES_PER_NUMBER, file=name, offset=data_start + start)
        )
    return chunks


def index_format_1(source: Store, checksums: Mapping[str, int]) -> bytes:
    """Verify a checkpoint of format 1, and return an index for it. Its files are safetensors of whole tensors."""
    chunks = []
    for name, expected in checksums.items():
        file = source / name
        if not file.exists():
            raise damage_or_outage(file, FileNotFoundError(name))
        with file.local_file() as path:
            if _file_checksum(path) != expected:
                raise DamagedError(f"{name} does not match its checksum")
            chunks += _safetensors_chunks(path, name)
    return encode_index(chunks)
