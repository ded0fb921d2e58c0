"""Saving and loading flat slices of tensors through `torch.distributed.checkpoint`, with the store as its storage.

The library checks that the ranks' slices make up every tensor, and works out which saved chunks a rank has to read.
"""

import functools
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex, TensorProperties
from torch.distributed.checkpoint.planner import TensorWriteData, WriteItemType
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from ..runtime.heartbeat import beat
from ..runtime.threads import in_background, side_by_side, start_all
from ..storage.chunks import WIDTH, Chunk, DamagedError, encode_index, read_chunk, write_chunks
from ..storage.store import TRANSFERS, Store

#: Numbers in one file: 64 MiB, which S3 takes in one request.
FILE_ELEMENTS = 2**24
_FP32 = TensorProperties(torch.float32)
_UNFLATTENED: dict[str, Any] = {"flatten_state_dict": False, "flatten_sharded_tensors": False}


@dataclass(frozen=True)
class Slice:
    """This rank's elements of a flattened tensor of `total` elements."""

    values: Tensor
    start: int
    total: int


def _span(start: int, length: int) -> ChunkStorageMetadata:
    return ChunkStorageMetadata(torch.Size([start]), torch.Size([length]))


def _done(result: Any) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(result)
    return future


@contextmanager
def _own_errors() -> Iterator[None]:
    """Raise the first rank's error as it is. The library wraps it in one that is no `Exception`."""
    try:
        yield
    except dcp.CheckpointException as wrapped:
        raise next(iter(wrapped.failures.values()))[0] from None


def open_connections() -> None:
    """Make a save's exchanges once now. NCCL takes GPU memory for them at their first use, and later may find none."""
    ranks = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(None, ranks)
    dist.scatter_object_list([None], ranks)


class _SavePlanner(dcp.DefaultSavePlanner):
    def create_local_plan(self) -> dcp.SavePlan:
        """Lay the slices end to end, and cut them where a file is full."""
        items, room = [], FILE_ELEMENTS
        for key, part in self.state_dict.items():
            start, end = part.start, part.start + len(part.values)
            while length := min(room, end - start):
                data = TensorWriteData(_span(start, length), _FP32, torch.Size([part.total]))
                items.append(dcp.WriteItem(MetadataIndex(key, [start]), WriteItemType.SHARD, tensor_data=data))
                start += length
                room = room - length or FILE_ELEMENTS
        return dcp.SavePlan(items)

    def resolve_data(self, write_item: Any) -> Tensor:
        part, chunk = self.state_dict[write_item.index.fqn], write_item.tensor_data.chunk
        return part.values.narrow(0, chunk.offsets[0] - part.start, chunk.sizes[0])


class _Storage:
    """The steps of the library's storage interfaces that the store has no use for."""

    def reset(self, checkpoint_id: Any = None) -> None: ...

    def set_up_storage_writer(self, *args: Any, **kwargs: Any) -> None: ...

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None: ...

    def finish(self, metadata: Any, results: Any) -> None: ...

    def prepare_local_plan(self, plan: Any) -> Any:
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False


class SliceWriter(_Storage, dcp.StorageWriter):
    """Copies a rank's slices into host buffers of one file each, and writes those while training goes on."""

    def __init__(self) -> None:
        self.buffers: dict[int, Tensor] = {}
        #: The writing of each file, and last of the index.
        self.underway: list[Future[Any]] = []

    def start(self, slices: Mapping[str, Slice], target: Store, name: str, holds_all: bool) -> str:
        """Start a save, which every rank has to. Returns the name of the index, which is written last.

        Unless it `holds_all`, it has buffers for only a few files, and returns when the last of them are filled.
        """
        self.wait()
        self.target, self.name, self.holds_all = target, name, holds_all
        self.filled: list[Callable[[], list[Chunk]]] = []
        self.written: list[Chunk] = []
        with _own_errors():
            dcp.save(dict(slices), storage_writer=self, planner=_SavePlanner(**_UNFLATTENED))
        files, index = start_all(self.filled, TRANSFERS), target / f"{name}.index.json.gz"

        def write_index() -> None:
            index.write_bytes(encode_index([*self.written, *(chunk for file in files for chunk in file.result())]))

        self.underway = [*files, in_background(write_index)]
        return index.name

    def wait(self, block: bool = True) -> None:
        for writing in self.underway:
            if block:
                beat("saving")
            if block or writing.done():
                writing.result()

    def _fill(self, number: int, items: list[Any], planner: Any) -> None:
        tensors = [planner.resolve_data(item) for item in items]
        size, slot = sum(map(len, tensors)), len(self.filled)
        if len(self.buffers.get(slot, ())) < size:
            self.buffers[slot] = torch.empty(size, dtype=torch.float32, pin_memory=torch.cuda.is_available())
        buffer, chunks, at = self.buffers[slot][:size], [], 0
        for item, tensor in zip(items, tensors, strict=True):
            buffer[at : at + len(tensor)].copy_(tensor)
            chunks.append(
                Chunk(item.index.fqn, item.index.offset[0], len(tensor), f"{self.name}-{number}.bin", WIDTH * at)
            )
            at += len(tensor)
        self.filled.append(functools.partial(write_chunks, self.target, buffer.numpy().data.cast("B"), chunks))

    def write_data(self, plan: Any, planner: Any) -> Any:
        files, position = defaultdict(list), 0
        for item in plan.items:
            files[position // FILE_ELEMENTS].append(item)
            position += item.tensor_data.chunk.sizes[0]
        for number, items in files.items():
            beat("saving")
            if not self.holds_all and len(self.filled) == TRANSFERS:
                self.written += [chunk for chunks in side_by_side(self.filled) for chunk in chunks]
                self.filled = []
            self._fill(number, items, planner)
        return _done([])


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def create_local_plan(self) -> dcp.LoadPlan:
        saved: Any = self.metadata
        items = []
        for key, part in self.state_dict.items():
            wanted = [_span(part.start, len(part.values))]
            found = create_read_items_for_chunk_list(key, saved.state_dict_metadata[key], wanted)
            if sum(item.lengths[0] for item in found) != len(part.values):
                raise DamagedError(f"it lacks a part of {key}")
            items += found
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        return self.state_dict[index.fqn].values

    def set_up_planner(self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False) -> None:
        self.state_dict, self.metadata = state_dict, metadata


class _SliceReader(_Storage, dcp.StorageReader):
    def __init__(self, source: Store, chunks: list[Chunk], slices: Mapping[str, Slice]) -> None:
        self.source, self.slices = source, slices
        self.chunks: dict[str, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            self.chunks[chunk.key].append(chunk)

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        tensors: dict[str, Any] = {}
        for key, part in self.slices.items():
            spans = [_span(chunk.start, chunk.length) for chunk in self.chunks[key]]
            tensors[key] = dcp.TensorStorageMetadata(_FP32, torch.Size([part.total]), spans)
        return dcp.Metadata(tensors)

    def _read(self, item: Any, planner: Any) -> None:
        chunk = self.chunks[item.storage_index.fqn][item.storage_index.index]
        first = item.storage_offsets[0]
        for part in planner.resolve_tensor(item).split(FILE_ELEMENTS):
            beat("restoring")
            part.copy_(torch.frombuffer(read_chunk(self.source, chunk, first, len(part)), dtype=torch.float32))
            first += len(part)

    def read_data(self, plan: Any, planner: Any) -> Any:
        reads = start_all([functools.partial(self._read, item, planner) for item in plan.items], TRANSFERS)
        # After damage too, all reads end first, or they would write over what is loaded next.
        if errors := [error for read in reads if (error := read.exception())]:
            raise errors[0]
        return _done(None)


def load_slices(slices: Mapping[str, Slice], source: Store, chunks: list[Chunk]) -> None:
    """Fill this rank's slices from the chunks that they overlap, whichever ranks wrote those."""
    reader = _SliceReader(source, chunks, slices)
    with _own_errors(), warnings.catch_warnings(action="ignore"):  # of loading without the other ranks
        dcp.load(dict(slices), storage_reader=reader, planner=_LoadPlanner(**_UNFLATTENED), no_dist=True)
