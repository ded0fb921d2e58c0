"""The two ways for a bucket of weights that are ours and not vLLM's: a gloo broadcast, and Ray's object store.

Each has a class for both of its ends. Rank 0 is the policy's, and the others are the sampler's processes.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ...runtime.threads import side_by_side
from .. import device
from ..weights import from_bucket, to_bucket

Info = Mapping[str, Any]


class StoreChannel:
    """The bucket is the update call's argument, which Ray takes to each node once."""

    def __init__(self, info: Info, rank: int) -> None: ...

    def send(self, tensors: dict[str, Tensor], update: Callable[[Info], None]) -> None:
        update({"bucket": to_bucket(tensors)})

    def receive(self, info: Info) -> Iterator[tuple[str, Tensor]]:
        yield from from_bucket(info["bucket"]).items()


class GlooChannel:
    """The update call names the tensors, and they follow by broadcast, as they do with NCCL."""

    def __init__(self, info: Info, rank: int) -> None:
        size = info["world_size"]
        store = device.rendezvous(info["master_address"], info["master_port"], rank, size)
        self.group: Any = dist.ProcessGroupGloo(store, rank, size, device.COLLECTIVE_TIMEOUT)

    def send(self, tensors: dict[str, Tensor], update: Callable[[Info], None]) -> None:
        def broadcast() -> None:
            for tensor in tensors.values():
                self.group.broadcast(tensor.contiguous(), 0).wait()

        listed = [(name, list(x.shape), str(x.dtype).removeprefix("torch.")) for name, x in tensors.items()]
        side_by_side([lambda: update({"tensors": listed}), broadcast])

    def receive(self, info: Info) -> Iterator[tuple[str, Tensor]]:
        for name, shape, dtype in info["tensors"]:
            tensor = torch.empty(shape, dtype=getattr(torch, dtype))
            self.group.broadcast(tensor, 0).wait()
            yield name, tensor


CHANNELS: dict[str, Any] = {"store": StoreChannel, "gloo": GlooChannel}


def join_channel(info: Info, rank_in_engine: int = 0) -> Any:
    """Open the sampler's end of the channel that the policy has named."""
    return CHANNELS[info["channel"]](info, info["rank_offset"] + rank_in_engine)
