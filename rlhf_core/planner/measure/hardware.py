"""Detects this machine's GPUs and memory, without importing torch."""

import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

from ...config.hardware import NodeSpec
from ...runtime.host_memory import host_memory

_QUERY = ["nvidia-smi", "--query-gpu=index,uuid,memory.total,memory.free", "--format=csv,noheader,nounits"]
_BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}


@dataclass(frozen=True)
class _ListedGpu:
    """One line of `nvidia-smi`'s answer to `_QUERY`."""

    index: str
    uuid: str
    total_mib: str
    free_mib: str

    def has_name(self, name: str) -> bool:
        """Check whether an entry of `CUDA_VISIBLE_DEVICES` means this GPU: its index, or the start of its UUID."""
        return name == self.index or (name.startswith("GPU-") and self.uuid.startswith(name))

    def memory(self) -> tuple[int, int]:
        """Return its total and free bytes."""
        if self.total_mib.isdigit() and self.free_mib.isdigit():
            return int(self.total_mib) * 2**20, int(self.free_mib) * 2**20
        # A GPU that shares the host's memory reports none of its own.
        return host_memory()


def _list_gpus() -> list[_ListedGpu]:
    try:
        listing = subprocess.run(_QUERY, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []

    gpus = []
    for line in listing.splitlines():
        cells = [cell.strip() for cell in line.split(",")]
        if len(cells) == 4:
            gpus.append(_ListedGpu(*cells))
    return gpus


@dataclass(frozen=True)
class VisibleGpu:
    """A GPU that this process may use."""

    #: What `CUDA_VISIBLE_DEVICES` calls it.
    name: str
    uuid: str
    total_bytes: int
    free_bytes: int


def visible_devices() -> list[VisibleGpu]:
    """Return the GPUs that `CUDA_VISIBLE_DEVICES` selects, in its order."""
    gpus = _list_gpus()
    names = [gpu.index for gpu in gpus]
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        names = [name.strip() for name in os.environ["CUDA_VISIBLE_DEVICES"].split(",")]

    selected = []
    for name in names:
        matches = [gpu for gpu in gpus if gpu.has_name(name)]
        if not matches:  # CUDA ignores everything from the first name that it does not know
            break
        selected.append(VisibleGpu(name, matches[0].uuid, *matches[0].memory()))
    return selected


def visible_gpus() -> list[tuple[int, int]]:
    """Return the total and free bytes of each GPU that `CUDA_VISIBLE_DEVICES` selects."""
    return [(gpu.total_bytes, gpu.free_bytes) for gpu in visible_devices()]


def detect_node() -> NodeSpec:
    """Describe this machine, with its cgroup's memory limit and what is free now. Mixed GPUs count as the smallest."""
    memory, available_memory = host_memory()
    gpus = visible_gpus()
    return NodeSpec(
        gpus=len(gpus),
        gpu_memory=min((total for total, _ in gpus), default=0),
        memory=memory,
        available_memory=available_memory,
        available_gpu_memory=min((free for _, free in gpus), default=None),
    )


def cpu_has_bf16() -> bool:
    """Check whether this machine's processor has instructions for bf16."""
    try:
        flags = Path("/proc/cpuinfo").read_text().split()
    except OSError:
        return False
    return not _BF16_FLAGS.isdisjoint(flags)
