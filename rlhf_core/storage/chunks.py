"""The files of one rank's share of a checkpoint: raw fp32 numbers, and an index that says where each chunk lies."""

import gzip
import json
import math
import zlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from ..errors import RunError, first_line
from .store import Store, checksum

#: Bytes of one number.
WIDTH = 4
#: A chunk has a checksum for each of this many blocks, so that a rank can verify the part that it reads.
BLOCKS = 16
SMALLEST_BLOCK = 256


class DamagedError(RunError):
    """A checkpoint is proven to be damaged. No error of the store or of the way to it is taken for that."""


def damage_or_outage(file: Store, error: OSError, needed_bytes: int = 0) -> RunError:
    """Tell why a checkpoint's file could not be read. It is damage only if a listing shows it missing or too short."""
    sizes = file.parent.sizes()
    # An empty listing may also be that of a store which has lost its bucket or its mount for a while.
    is_listed = bool(sizes or file.parent.parent.sizes())
    if is_listed and sizes.get(file.name, -1) < needed_bytes:
        return DamagedError(f"{file.name} is missing or cut short")
    return RunError(f"{file.url} cannot be read ({first_line(error)}). The checkpoint is kept.")


def read_file(file: Store, start: int | None = None, end: int | None = None) -> bytes:
    """Read a checkpoint's file, or a range of it."""
    try:
        return file.read_bytes(start, end)
    except OSError as error:
        raise damage_or_outage(file, error, end or 0) from None


class Chunk(NamedTuple):
    """A run of elements of one flattened tensor."""

    key: str
    start: int
    length: int
    file: str
    #: In bytes.
    offset: int
    #: Each block's CRC-32 as 8 hexadecimal digits. Empty where the whole file has been verified.
    checksums: str = ""


def _block_bytes(length: int) -> int:
    return WIDTH * max(SMALLEST_BLOCK, math.ceil(length / BLOCKS))


def _checksums(data: memoryview, block: int) -> str:
    return "".join(f"{zlib.crc32(data[at : at + block]):08x}" for at in range(0, len(data), block))


def write_chunks(target: Store, data: memoryview, chunks: list[Chunk]) -> list[Chunk]:
    """Write the one file that holds these chunks. Returns them with their checksums."""
    (target / chunks[0].file).write_bytes(data)
    parts = (data[chunk.offset : chunk.offset + WIDTH * chunk.length] for chunk in chunks)
    return [c._replace(checksums=_checksums(x, _block_bytes(c.length))) for c, x in zip(chunks, parts, strict=True)]


def read_chunk(source: Store, chunk: Chunk, first: int, count: int) -> bytearray:
    """Read `count` of a chunk's elements from its `first` on, and verify the blocks that they lie in."""
    block = _block_bytes(chunk.length)
    blocks = range(WIDTH * first // block, math.ceil(WIDTH * (first + count) / block))
    start, end = blocks.start * block, min(blocks.stop * block, WIDTH * chunk.length)
    expected = chunk.checksums[8 * blocks.start : 8 * blocks.stop]
    for _ in range(2):  # the first copy may have been spoilt on its way
        data = memoryview(read_file(source / chunk.file, chunk.offset + start, chunk.offset + end))
        if len(data) == end - start and (not expected or _checksums(data, block) == expected):
            return bytearray(data[WIDTH * first - start :][: WIDTH * count])
    raise DamagedError(f"{chunk.file} does not match its checksum")


def encode_index(chunks: Iterable[Chunk]) -> bytes:
    """Encode an index. gzip gives it a checksum of its own."""
    return gzip.compress(json.dumps(list(chunks)).encode())


def decode_indexes(indexes: Iterable[bytes]) -> list[Chunk]:
    try:
        return [Chunk(*row) for index in indexes for row in json.loads(gzip.decompress(index))]
    except (OSError, EOFError, ValueError, zlib.error):
        raise DamagedError("an index cannot be read") from None


def index_format_1(source: Store, checksums: Mapping[str, int]) -> bytes:
    """Verify files of format 1, which are safetensors of whole tensors, and index each tensor as one chunk."""
    chunks = []
    for name, expected in checksums.items():
        if not (source / name).exists():
            raise damage_or_outage(source / name, FileNotFoundError(name))
        with (source / name).local_file() as path, path.open("rb") as file:
            if checksum(path) != expected:
                raise DamagedError(f"{name} does not match its checksum")
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            for key, entry in header.items():
                start, end = entry["data_offsets"]
                chunks.append(Chunk(key, 0, (end - start) // WIDTH, name, file.tell() + start))
    return encode_index(chunks)
