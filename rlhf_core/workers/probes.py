"""What `rlhf check` has a rank measure."""

import functools
import os
import signal
import time

import torch
import torch.distributed as dist

from ..errors import RunError
from ..runtime.heartbeat import beat
from ..runtime.threads import side_by_side
from ..storage.store import TRANSFERS, Store
from . import device

REPEATS = 3


def gather_rate() -> float:
    """Gather a tensor from all ranks, as ZeRO-3 does a layer. Returns the bytes of the whole tensor per second."""
    world, size = dist.get_world_size(), 2**27 if device.is_gpu() else 2**22
    own = torch.full((size // world,), float(dist.get_rank()), device=device.current())
    whole = own.new_empty(world * len(own))
    seconds = []
    for _ in range(1 + REPEATS):  # the first also connects
        beat("gathering")
        began = time.monotonic()
        dist.all_gather_into_tensor(whole, own)
        device.finish_work()
        seconds.append(time.monotonic() - began)
    if not (whole.view(world, -1) == torch.arange(world, device=whole.device)[:, None]).all():
        raise RunError(f"Rank {dist.get_rank()} got wrong numbers from a collective.")
    return whole.nbytes * REPEATS / sum(seconds[1:])


def store_seconds(place: Store, file_bytes: int) -> tuple[float, float]:
    """Write as many files at once as a save does, and read them back. Returns the seconds of each."""
    data, files = os.urandom(file_bytes), [place / str(number) for number in range(TRANSFERS)]
    began = time.monotonic()
    side_by_side([functools.partial(file.write_bytes, data) for file in files])
    written = time.monotonic()
    if any(read != data for read in side_by_side([file.read_bytes for file in files])):
        raise RunError(f"{place.url} gave back other bytes than were written.")
    return written - began, time.monotonic() - written


def die() -> None:
    os.kill(os.getpid(), signal.SIGKILL)
