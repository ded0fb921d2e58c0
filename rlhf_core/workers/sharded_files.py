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
from ..runtime.threads import in_background, run_in_threads, start_all
from ..storage.chunks import BYTES_PER_NUMBER, Chunk, DamagedError, encode_index, read_chunk, write_chunks
from ..storage.store import TRANSFERS, Store

#: Numbers in one file: 64 MiB, which S3 takes in one request.
FILE_ELEMENTS = 2**24
_FP32 = TensorProperties(torch.float32)
#: Our planners take the slices as they are.
_PLANNER_OPTIONS: dict[str, Any] = {"flatten_state_dict": False, "flatten_sharded_tensors": False}


@dataclass(frozen=True)
class Slice:
    """This rank's elements of a flattened tensor of `total` elements."""

    values: Tensor
    start: int
    total: int


def _extent(start: int, length: int) -> ChunkStorageMetadata:
    """Describe a run of a flat tensor's elements to the library."""
    return ChunkStorageMetadata(torch.Size([start]), torch.Size([length]))


def _completed_future(result: Any) -> Any:
    future: Any = torch.futures.Future()
    future.set_result(result)
    return future


@contextmanager
def _unwrapping_errors() -> Iterator[None]:
    """Raise the first rank's error as it is. The library wraps it in one that is no `Exception`."""
    try:
        yield
    except dcp.CheckpointException as wrapped:
        error, _ = next(iter(wrapped.failures.values()))
        raise error from None


def open_connections() -> None:
    """Run a save's collectives once now. NCCL takes GPU memory for them at their first use, and later may find none."""
    per_rank = None
    if dist.get_rank() == 0:
        per_rank = [None] * dist.get_world_size()
    dist.gather_object(None, per_rank)
    dist.scatter_object_list([None], per_rank)


class _UnusedSteps:
    """The steps of the library's storage interfaces that the store has no use for."""

    def reset(self, checkpoint_id: Any = None) -> None:
        """Do nothing: the store's location is set by us."""

    def set_up_storage_writer(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the store needs no set-up."""

    def set_up_storage_reader(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: the store needs no set-up."""

    def finish(self, metadata: Any, results: Any) -> None:
        """Write no metadata, since each rank writes an index of its own."""

    def prepare_local_plan(self, plan: Any) -> Any:
        """Leave this rank's plan as it is."""
        return plan

    def prepare_global_plan(self, plans: Any) -> Any:
        """Leave the ranks' plans as they are."""
        return plans

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        """Keep the library from choosing this storage by itself."""
        return False


# Saving


class _SavePlanner(dcp.DefaultSavePlanner):
    """Tells the library which chunks this rank writes."""

    def create_local_plan(self) -> dcp.SavePlan:
        """Lay the slices end to end, and cut them where a file is full."""
        items = []
        room = FILE_ELEMENTS
        for key, part in self.state_dict.items():
            start = part.start
            end = part.start + len(part.values)
            while start < end:
                length = min(room, end - start)
                data = TensorWriteData(_extent(start, length), _FP32, torch.Size([part.total]))
                items.append(dcp.WriteItem(MetadataIndex(key, [start]), WriteItemType.SHARD, tensor_data=data))

                start += length
                room -= length
                if room == 0:
                    room = FILE_ELEMENTS
        return dcp.SavePlan(items)

    def resolve_data(self, write_item: Any) -> Tensor:
        """Return a view of the elements of one chunk."""
        part = self.state_dict[write_item.index.fqn]
        extent = write_item.tensor_data.chunk
        return part.values.narrow(0, extent.offsets[0] - part.start, extent.sizes[0])


class SliceWriter(_UnusedSteps, dcp.StorageWriter):
    """Copies a rank's slices into host buffers of one file each, and writes those while training goes on."""

    def __init__(self) -> None:
        #: They are kept from one save to the next.
        self.buffers: dict[int, Tensor] = {}
        #: The writing of each file, and last of the index.
        self.underway: list[Future[Any]] = []

    def start(self, slices: Mapping[str, Slice], target: Store, name: str, buffers_all: bool) -> str:
        """Start a save. Every rank has to call it. Returns the name of the index, which is written last.

        With `buffers_all`, it copies everything to host memory and returns. Otherwise it has buffers for only a few
        files, and returns when it has filled them for the last time.
        """
        self.wait()
        self.target = target
        self.name = name
        self.buffers_all = buffers_all
        #: For each filled buffer, the call that writes it.
        self.pending_writes: list[Callable[[], list[Chunk]]] = []
        self.written: list[Chunk] = []
        with _unwrapping_errors():
            dcp.save(dict(slices), storage_writer=self, planner=_SavePlanner(**_PLANNER_OPTIONS))

        file_writes = start_all(self.pending_writes, TRANSFERS)
        index = target / f"{name}.index.json.gz"

        def write_index() -> None:
            chunks = list(self.written)
            for file_write in file_writes:
                chunks += file_write.result()
            index.write_bytes(encode_index(chunks))

        self.underway = [*file_writes, in_background(write_index)]
        return index.name

    def wait(self, block: bool = True) -> None:
        """Raise the error of any write that has failed. With `block`, wait for all of them to end."""
        for write in self.underway:
            if block:
                beat("saving")
            if block or write.done():
                write.result()

    def _fill_buffer(self, file_number: int, items: list[Any], planner: Any) -> None:
        """Copy one file's chunks into the next free buffer, and add the call that will write it."""
        tensors = [planner.resolve_data(item) for item in items]
        size = sum(len(tensor) for tensor in tensors)
        slot = len(self.pending_writes)
        if slot not in self.buffers or len(self.buffers[slot]) < size:
            self.buffers[slot] = torch.empty(size, dtype=torch.float32, pin_memory=torch.cuda.is_available())
        buffer = self.buffers[slot][:size]

        file = f"{self.name}-{file_number}.bin"
        chunks = []
        position = 0
        for item, tensor in zip(items, tensors, strict=True):
            buffer[position : position + len(tensor)].copy_(tensor)
            chunks.append(Chunk(item.index.fqn, item.index.offset[0], len(tensor), file, BYTES_PER_NUMBER * position))
            position += len(tensor)

        content = buffer.numpy().data.cast("B")
        self.pending_writes.append(functools.partial(write_chunks, self.target, content, chunks))

    def _write_pending(self) -> None:
        """Write the filled buffers now, so that they can be used again."""
        for chunks in run_in_threads(self.pending_writes):
            self.written += chunks
        self.pending_writes = []

    def write_data(self, plan: Any, planner: Any) -> Any:
        """Copy the plan's chunks into buffers, file by file. The library calls this during `start`."""
        items_by_file = defaultdict(list)
        position = 0
        for item in plan.items:
            items_by_file[position // FILE_ELEMENTS].append(item)
            position += item.tensor_data.chunk.sizes[0]

        for file_number, items in items_by_file.items():
            beat("saving")
            if not self.buffers_all and len(self.pending_writes) == TRANSFERS:
                self._write_pending()
            self._fill_buffer(file_number, items, planner)
        return _completed_future([])


# Loading


class _LoadPlanner(dcp.DefaultLoadPlanner):
    """Tells the library which elements this rank needs."""

    def set_up_planner(self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False) -> None:
        """Take the slices as they are."""
        self.state_dict = state_dict
        self.metadata = metadata

    def create_local_plan(self) -> dcp.LoadPlan:
        """List the reads that fill this rank's slices, and check that they leave no gap."""
        saved: Any = self.metadata
        items = []
        for key, part in self.state_dict.items():
            wanted = [_extent(part.start, len(part.values))]
            reads = create_read_items_for_chunk_list(key, saved.state_dict_metadata[key], wanted)
            if sum(read.lengths[0] for read in reads) != len(part.values):
                raise DamagedError(f"it lacks a part of {key}")
            items += reads
        return dcp.LoadPlan(items)

    def lookup_tensor(self, index: MetadataIndex) -> Tensor:
        """Return the tensor that a slice is read into."""
        return self.state_dict[index.fqn].values


class _SliceReader(_UnusedSteps, dcp.StorageReader):
    """Reads saved chunks from the store, several at a time."""

    def __init__(self, source: Store, chunks: list[Chunk], slices: Mapping[str, Slice]) -> None:
        self.source = source
        self.slices = slices
        self.chunks: dict[str, list[Chunk]] = defaultdict(list)
        for chunk in chunks:
            self.chunks[chunk.key].append(chunk)

    def read_metadata(self, *args: Any, **kwargs: Any) -> dcp.Metadata:
        """Describe the saved chunks of each tensor that this rank has a slice of."""
        tensors: dict[str, Any] = {}
        for key, part in self.slices.items():
            extents = [_extent(chunk.start, chunk.length) for chunk in self.chunks[key]]
            tensors[key] = dcp.TensorStorageMetadata(_FP32, torch.Size([part.total]), extents)
        return dcp.Metadata(tensors)

    def _read(self, item: Any, planner: Any) -> None:
        """Do one of the plan's reads, at most a file's worth at a time."""
        chunk = self.chunks[item.storage_index.fqn][item.storage_index.index]
        first = item.storage_offsets[0]
        for target in planner.resolve_tensor(item).split(FILE_ELEMENTS):
            beat("restoring")
            target.copy_(torch.frombuffer(read_chunk(self.source, chunk, first, len(target)), dtype=torch.float32))
            first += len(target)

    def read_data(self, plan: Any, planner: Any) -> Any:
        """Do all of the plan's reads."""
        reads = start_all([functools.partial(self._read, item, planner) for item in plan.items], TRANSFERS)

        # All reads end before an error is raised, or they would write over the checkpoint that is tried next.
        errors = [read.exception() for read in reads]
        for error in errors:
            if error:
                raise error
        return _completed_future(None)


def load_slices(slices: Mapping[str, Slice], source: Store, chunks: list[Chunk]) -> None:
    """Fill this rank's slices from the chunks that they overlap, whichever ranks wrote those."""
    reader = _SliceReader(source, chunks, slices)
    with _unwrapping_errors(), warnings.catch_warnings(action="ignore"):  # it warns of loading without the other ranks
        dcp.load(dict(slices), storage_reader=reader, planner=_LoadPlanner(**_PLANNER_OPTIONS), no_dist=True)
