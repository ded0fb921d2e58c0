"""The measurements and the deliberate crash that `rlhf check` runs inside a worker."""

import functools
import os
import signal
import time

import torch
import torch.distributed as dist

from ..errors import RunError
from ..runtime.heartbeat import beat
from ..runtime.threads import run_in_threads
from ..storage.store import TRANSFERS, Store
from . import device

REPEATS = 3
#: Elements of the tensor that `gather_rate` gathers.
_GATHERED_ON_GPU = 2**27
_GATHERED_ON_CPU = 2**22


def gather_rate() -> float:
    """Gather a tensor from all ranks, as ZeRO-3 does a layer. Returns the bytes of the whole tensor per second."""
    world = dist.get_world_size()
    size = _GATHERED_ON_GPU if device.is_gpu() else _GATHERED_ON_CPU
    shard = torch.full((size // world,), float(dist.get_rank()), device=device.current())
    whole = shard.new_empty(world * len(shard))

    seconds = []
    for _ in range(1 + REPEATS):  # the first also connects, and is not counted
        beat("gathering")
        began = time.monotonic()
        dist.all_gather_into_tensor(whole, shard)
        device.finish_work()
        seconds.append(time.monotonic() - began)

    expected = torch.arange(world, device=whole.device)[:, None]
    if not (whole.view(world, -1) == expected).all():
        raise RunError(f"Rank {dist.get_rank()} got wrong numbers from a collective.")
    return whole.nbytes * REPEATS / sum(seconds[1:])


def store_seconds(place: Store, file_bytes: int) -> tuple[float, float]:
    """Write as many files at once as a save does, and read them back. Returns the seconds of each."""
    data = os.urandom(file_bytes)
    files = [place / str(number) for number in range(TRANSFERS)]

    began = time.monotonic()
    run_in_threads([functools.partial(file.write_bytes, data) for file in files])
    written = time.monotonic()

    contents = run_in_threads([file.read_bytes for file in files])
    if any(content != data for content in contents):
        raise RunError(f"{place.url} gave back other bytes than were written.")
    return written - began, time.monotonic() - written


def die() -> None:
    """Kill this worker at once, to test that a run recovers."""
    os.kill(os.getpid(), signal.SIGKILL)
