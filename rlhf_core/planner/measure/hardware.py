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


def _select(gpus: list[_ListedGpu], visible_devices: str) -> list[_ListedGpu]:
    """Return the GPUs that a value of `CUDA_VISIBLE_DEVICES` names, in its order."""
    selected = []
    for name in visible_devices.split(","):
        matches = [gpu for gpu in gpus if gpu.has_name(name.strip())]
        if not matches:  # CUDA ignores everything from the first name that it does not know
            break
        selected.append(matches[0])
    return selected


def visible_gpus() -> list[tuple[int, int]]:
    """Return the total and free bytes of each GPU that `CUDA_VISIBLE_DEVICES` selects."""
    gpus = _list_gpus()
    visible_devices = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible_devices is not None:
        gpus = _select(gpus, visible_devices)
    return [gpu.memory() for gpu in gpus]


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
