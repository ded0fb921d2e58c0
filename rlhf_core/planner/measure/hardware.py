"""What this machine offers, found without torch."""

import os
import subprocess
from pathlib import Path

from ...config.hardware import NodeSpec
from ...runtime.host_memory import host_memory

_QUERY = ["nvidia-smi", "--query-gpu=index,uuid,memory.total,memory.free", "--format=csv,noheader,nounits"]
_BF16_FLAGS = {"avx512_bf16", "amx_bf16", "bf16"}


def visible_gpus() -> list[tuple[int, int]]:
    """Return the total and free bytes of each GPU that `CUDA_VISIBLE_DEVICES` selects."""
    try:
        listing = subprocess.run(_QUERY, capture_output=True, text=True, timeout=30, check=True).stdout
    except (OSError, subprocess.SubprocessError):
        return []
    rows = [[cell.strip() for cell in line.split(",")] for line in listing.splitlines() if line.count(",") == 3]
    if (wanted := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        chosen = []
        for name in map(str.strip, wanted.split(",")):
            row = next((r for r in rows if name == r[0] or (name.startswith("GPU-") and r[1].startswith(name))), None)
            if row is None:  # CUDA ignores everything from the first name that it does not know
                break
            chosen.append(row)
        rows = chosen
    # A GPU that shares the host's memory reports none of its own.
    return [(int(r[2]) * 2**20, int(r[3]) * 2**20) if (r[2] + r[3]).isdigit() else host_memory() for r in rows]


def detect_node() -> NodeSpec:
    """Describe this machine, within its cgroup limit and less what is in use. Mixed GPUs count as the smallest."""
    memory, available = host_memory()
    gpus = visible_gpus()
    return NodeSpec(
        gpus=len(gpus),
        gpu_memory=min((total for total, _ in gpus), default=0),
        memory=memory,
        available_memory=available,
        available_gpu_memory=min((free for _, free in gpus), default=None),
    )


def cpu_has_bf16() -> bool:
    try:
        return not _BF16_FLAGS.isdisjoint(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return False
