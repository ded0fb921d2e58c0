"""The device that this process computes on."""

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
from ..runtime import patches
from ..runtime.process_setup import allocator_variable

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

#: The watchdog decides when a wait has lasted too long, and can say whose fault it is.
COLLECTIVE_TIMEOUT = timedelta(days=1)

#: Options of glibc's `mallopt`.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX = -1, -3, -4

_listener: socket.socket | None = None
_keeps_memory = False
_fullest = 0


def gpu_count() -> int:
    return torch.cuda.device_count()


def current() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def is_gpu() -> bool:
    return current().type == "cuda"


def name() -> str:
    """The GPU's name, as its driver gives it, or `cpu`."""
    return torch.cuda.get_device_name() if is_gpu() else "cpu"


def set_up(threads: int) -> str:
    """Prepare this process for work, and return the fastest precision that its device has."""
    torch.set_num_threads(threads)
    os.environ["DS_ACCELERATOR"] = current().type
    if current().type == "cuda":
        # cuDNN's attention builds a graph for each new shape, and nearly every one of our calls has a new shape.
        torch.backends.cuda.enable_cudnn_sdp(False)
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    abilities = torch.cpu.get_capabilities()
    return "bf16" if any(abilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16")) else "fp32"


def has_kernels(precision: str) -> bool:
    return library.serves(torch.empty(0, dtype=DTYPES[precision], device=current()))


def missing_kernels_reason(precision: str) -> str | None:
    """Why the kernels for bf16 on a CPU could not be built, where they would serve."""
    return library.build_error() if precision == "bf16" and current().type == "cpu" else None


def finish_work() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def peak_bytes() -> int:
    """Return the device's peak memory use during this process's turns, counting what all processes hold on it."""
    global _fullest
    if torch.cuda.is_initialized():
        free, total = torch.cuda.mem_get_info()
        _fullest = max(_fullest, total - free + torch.cuda.max_memory_reserved() - torch.cuda.memory_reserved())
        torch.cuda.reset_peak_memory_stats()
    return _fullest


def release_memory() -> None:
    """Hand freed memory back, to the device or to the system, so that another role can have it."""
    gc.collect()
    if torch.cuda.is_initialized():
        peak_bytes()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


@contextmanager
def keeping_stream() -> Iterator[None]:
    """Make the CUDA stream that is current before the block the current one after it."""
    stream = torch.cuda.current_stream()
    try:
        yield
    finally:
        torch.cuda.set_stream(stream)


@contextmanager
def shareable_allocations() -> Iterator[None]:
    """Turn the allocator's expandable segments off inside the block.

    Another process can open such memory only through `pidfd_getfd`, which containers deny.
    """
    settings = os.environ.get(allocator_variable(), "")
    without = re.sub(r"expandable_segments\s*:\s*True", "expandable_segments:False", settings)
    if without == settings:
        yield
        return
    patches.set_allocator_settings(without)
    try:
        yield
    finally:
        patches.set_allocator_settings(settings)


def _tune_allocator(options: Mapping[int, int]) -> None:
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        for option, value in options.items():
            mallopt(option, value)


def keep_freed_memory() -> None:
    """Have glibc reuse what tensors free. Otherwise each large tensor is new pages, and on a CPU that is slow.

    A process then holds its largest phase's memory until `release_memory`.
    """
    global _keeps_memory
    _keeps_memory = current().type == "cpu"
    if _keeps_memory:
        _tune_allocator({_MMAP_MAX: 0, _TRIM_THRESHOLD: 2**31 - 1})


@contextmanager
def passing_through() -> Iterator[None]:
    """Have glibc give large blocks back at once, while a model is loaded or saved.

    Otherwise tensors that pass through one by one would leave the heap as large as all of them together.
    """
    _tune_allocator({_MMAP_MAX: 2**20, _MMAP_THRESHOLD: 2**17})
    try:
        yield
    finally:
        if _keeps_memory:
            keep_freed_memory()


def listen(address: str) -> int:
    """Open the group's rendezvous port on `address` alone, and return it. torch would open it on every interface."""
    global _listener
    _listener = socket.create_server((address, 0))
    return _listener.getsockname()[1]


def rendezvous(address: str, port: int, rank: int, world: int) -> Any:
    """Meet the others of a group at the port that its rank 0 has opened with `listen`."""
    listener = _listener.detach() if _listener and rank == 0 else None
    return dist.TCPStore(address, port, world, rank == 0, timedelta(minutes=10), master_listen_fd=listener)


def join_group(address: str, port: int, rank: int, world: int) -> None:
    store = rendezvous(address, port, rank, world)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(world), LOCAL_RANK="0", MASTER_ADDR=address, MASTER_PORT=str(port))
    backend = "nccl" if is_gpu() else "gloo"
    dist.init_process_group(backend, store=store, rank=rank, world_size=world, timeout=COLLECTIVE_TIMEOUT)
