"""The device that this process computes on: its precision, its memory, and its connection to the other ranks."""

import ctypes
import gc
import os
import re
import socket
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ..modeling.cpu import library
from ..runtime.patches.torch_internals import set_allocator_settings
from ..runtime.process_setup import allocator_variable

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

#: It is long because the watchdog decides when a wait has lasted too long, and can say whose fault it is.
COLLECTIVE_TIMEOUT = timedelta(days=1)
_RENDEZVOUS_TIMEOUT = timedelta(minutes=10)

#: Options of glibc's `mallopt`.
_TRIM_THRESHOLD = -1
_MMAP_THRESHOLD = -3
_MMAP_MAX = -4

_listener: socket.socket | None = None
_keeps_freed_memory = False
_peak_bytes = 0


def gpu_count() -> int:
    """Count the GPUs that this process can see."""
    return torch.cuda.device_count()


def current() -> torch.device:
    """Return the first GPU that this process can see, or the CPU if there is none."""
    if torch.cuda.is_available():
        return torch.device("cuda", 0)
    return torch.device("cpu")


def is_gpu() -> bool:
    """Check whether this process computes on a GPU."""
    return current().type == "cuda"


def name() -> str:
    """Return the GPU's name, as its driver gives it, or `cpu`."""
    if is_gpu():
        return torch.cuda.get_device_name()
    return "cpu"


def set_up(threads: int) -> str:
    """Prepare this process for work, and return the fastest precision that its device has."""
    torch.set_num_threads(threads)
    os.environ["DS_ACCELERATOR"] = current().type

    if is_gpu():
        # cuDNN's attention builds a graph for each new shape, and nearly every one of our calls has a new shape.
        torch.backends.cuda.enable_cudnn_sdp(False)
        has_bf16 = torch.cuda.is_bf16_supported(including_emulation=False)
        return "bf16" if has_bf16 else "fp16"

    capabilities = torch.cpu.get_capabilities()
    has_bf16 = any(capabilities.get(instructions) for instructions in ("avx512_bf16", "amx_bf16", "bf16"))
    return "bf16" if has_bf16 else "fp32"


def has_kernels(precision: str) -> bool:
    """Check whether our CPU kernels will run a model of this precision here."""
    return library.serves(torch.empty(0, dtype=DTYPES[precision], device=current()))


def missing_kernels_reason(precision: str) -> str | None:
    """Return why our CPU kernels could not be built. None means that they were built, or are not needed."""
    if precision != "bf16" or is_gpu():
        return None
    return library.build_error()


def finish_work() -> None:
    """Wait until the GPU has done all that is queued on it."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


@contextmanager
def keeping_stream() -> Iterator[None]:
    """Restore the current CUDA stream at the end of the block."""
    stream = torch.cuda.current_stream()
    try:
        yield
    finally:
        torch.cuda.set_stream(stream)


# Memory


def peak_bytes() -> int:
    """Return the device's peak memory use during this process's turns, counting what all processes hold on it."""
    global _peak_bytes
    if torch.cuda.is_initialized():
        free, total = torch.cuda.mem_get_info()
        used_now = total - free
        freed_since_peak = torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved()
        _peak_bytes = max(_peak_bytes, used_now + freed_since_peak)
        torch.cuda.reset_peak_memory_stats()
    return _peak_bytes


def release_memory() -> None:
    """Hand freed memory back, to the device or to the system, so that another role can have it."""
    gc.collect()
    if torch.cuda.is_initialized():
        peak_bytes()  # records the peak before the memory goes
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()

    malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)  # only glibc has it
    if malloc_trim:
        malloc_trim(0)


@contextmanager
def shareable_allocations() -> Iterator[None]:
    """Turn the GPU allocator's expandable segments off inside the block.

    Another process can open such memory only through `pidfd_getfd`, which containers deny.
    """
    settings = os.environ.get(allocator_variable(), "")
    shareable_settings = re.sub(r"expandable_segments\s*:\s*True", "expandable_segments:False", settings)
    if shareable_settings == settings:
        yield
        return

    set_allocator_settings(shareable_settings)
    try:
        yield
    finally:
        set_allocator_settings(settings)


def _set_malloc_options(options: Mapping[int, int]) -> None:
    mallopt = getattr(ctypes.CDLL(None), "mallopt", None)  # only glibc has it
    if mallopt:
        for option, value in options.items():
            mallopt(option, value)


def keep_freed_memory() -> None:
    """Have glibc reuse what tensors free. Otherwise each large tensor is new pages, and on a CPU that is slow.

    A process then holds its largest phase's memory until `release_memory`.
    """
    global _keeps_freed_memory
    _keeps_freed_memory = not is_gpu()
    if _keeps_freed_memory:
        _set_malloc_options({_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1})


@contextmanager
def returning_freed_memory() -> Iterator[None]:
    """Have glibc give large blocks back to the system at once, while a model is loaded or saved.

    Otherwise tensors that pass through one by one would leave the heap as large as all of them together.
    """
    _set_malloc_options({_MMAP_MAX: 2**20, _MMAP_THRESHOLD: 2**17})
    try:
        yield
    finally:
        if _keeps_freed_memory:
            keep_freed_memory()


# Meeting the other ranks


def listen(address: str) -> int:
    """Open the group's rendezvous port on `address` alone, and return it. torch would open it on every interface."""
    global _listener
    _listener = socket.create_server((address, 0))
    return _listener.getsockname()[1]


def rendezvous(address: str, port: int, rank: int, world: int) -> Any:
    """Meet the others of a group at the port that its rank 0 has opened with `listen`. Returns their shared store."""
    is_master = rank == 0
    descriptor = None
    if is_master and _listener:
        descriptor = _listener.detach()
    return dist.TCPStore(address, port, world, is_master, _RENDEZVOUS_TIMEOUT, master_listen_fd=descriptor)


def join_group(address: str, port: int, rank: int, world: int) -> None:
    """Make a model's ranks torch's default process group."""
    store = rendezvous(address, port, rank, world)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), LOCAL_RANK="0", MASTER_ADDR=address, MASTER_PORT=str(port))
    backend = "nccl" if is_gpu() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=COLLECTIVE_TIMEOUT)
