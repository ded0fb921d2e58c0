"""Our two transports for a bucket of weights: Ray's object store, and a gloo broadcast.

Each has one class for both of its ends. Rank 0 is the policy's end, and the others are the sampler's processes.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...runtime.threads import run_in_threads
from .. import device
from ..weights import dtype_name, from_bucket, to_bucket

#: The argument of one of the weight-transfer calls.
Info = Mapping[str, Any]


class StoreChannel:
    """Sends the bucket as the argument of the update call, which Ray takes to each node once."""

    def __init__(self, info: Info, rank: int) -> None:
        """Open nothing: this channel needs no connection."""

    def send(self, tensors: dict[str, Tensor], update_engines: Callable[[Info], None]) -> None:
        """Send one bucket."""
        update_engines({"bucket": to_bucket(tensors)})

    def receive(self, info: Info) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors of the bucket that an update call has brought."""
        yield from from_bucket(info["bucket"]).items()


class GlooChannel:
    """Lists the tensors in the update call, and broadcasts them meanwhile, as vLLM does with NCCL."""

    def __init__(self, info: Info, rank: int) -> None:
        size = info["world_size"]
        store = device.rendezvous(info["master_address"], info["master_port"], rank, size)
        self.group: Any = dist.ProcessGroupGloo(store, rank, size, device.COLLECTIVE_TIMEOUT)

    def send(self, tensors: dict[str, Tensor], update_engines: Callable[[Info], None]) -> None:
        """Send one bucket."""
        listing = [(name, list(tensor.shape), dtype_name(tensor)) for name, tensor in tensors.items()]

        def announce() -> None:
            update_engines({"tensors": listing})

        def broadcast() -> None:
            for tensor in tensors.values():
                self.group.broadcast(tensor.contiguous(), 0).wait()

        run_in_threads([announce, broadcast])

    def receive(self, info: Info) -> Iterator[tuple[str, Tensor]]:
        """Receive and yield, one by one, the tensors that an update call lists."""
        for name, shape, dtype in info["tensors"]:
            tensor = torch.empty(shape, dtype=getattr(torch, dtype))
            self.group.broadcast(tensor, 0).wait()
            yield name, tensor


CHANNELS: dict[str, Any] = {"store": StoreChannel, "gloo": GlooChannel}


def join_channel(info: Info, rank_in_engine: int = 0) -> Any:
    """Open the sampler's end of the channel that the policy has named."""
    channel_class = CHANNELS[info["channel"]]
    return channel_class(info, info["rank_offset"] + rank_in_engine)
