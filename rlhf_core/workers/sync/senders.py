"""The policy's side of a sync. Every rank has a sender, since all of them help to gather each weight."""

import functools
import socket
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ...runtime.threads import side_by_side
from .. import device, weights
from ..parameters import in_buckets
from .channels import CHANNELS
from .link import Link


class Sender(Protocol):
    def send_weights(self) -> None: ...


def _buckets(model: Any, link: Link, keep: bool, place: torch.device) -> Iterator[dict[str, Tensor]]:
    for bucket in in_buckets(weights.plain_weights(model), lambda weight: weight.size, link.bucket_bytes):
        yield weights.collect(model, bucket, keep, link.file_names, place)


class ChannelSender:
    """Sends through one of our channels, from rank 0's host memory."""

    def __init__(self, model: Any, link: Link) -> None:
        self.model, self.link, self.sends = model, link, dist.get_rank() == 0
        if self.sends:
            info: dict[str, Any] = {"channel": link.transport, "rank_offset": 1, "world_size": link.world_size}
            info |= {"master_address": link.address, "master_port": device.listen(link.address)}
            calls: list[Callable[[], Any]] = [
                functools.partial(CHANNELS[link.transport], info, 0),
                functools.partial(link.init_weight_transfer_engine, info),
            ]
            self.channel, _ = side_by_side(calls)

    def send_weights(self) -> None:
        if self.sends:
            self.link.start_weight_update()
        for tensors in _buckets(self.model, self.link, self.sends, weights.HOST):
            if self.sends:
                self.channel.send(tensors, self.link.update_weights)
        if self.sends:
            self.link.finish_weight_update()


def weight_source(base: Any, described: Any, tensors: Callable[[], Iterator[tuple[str, Tensor]]]) -> Any:
    """Make a `WeightSource` of the class `base`, whose `metadata` is a method in vLLM 0.32 and a property in 0.36."""
    listed = [described(name, tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors()]
    metadata: Any = (lambda _: listed) if callable(base.metadata) else functools.cached_property(lambda _: listed)
    members = {"metadata": metadata, "__iter__": lambda _: tensors(), "iter_full": lambda _: tensors()}
    return type("PolicyWeights", (base,), members)()


def _nccl_settings(model: Any, link: Link) -> Any:
    from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

    with socket.create_server((link.address, 0)) as free:
        port = free.getsockname()[1]
    # Packed, each side would hold several times the largest tensor.
    return NCCLTrainerInitInfo(
        master_address=link.address, master_port=port, world_size=link.world_size, packed=False, rank=dist.get_rank()
    )


def _ipc_settings(model: Any, link: Link) -> Any:
    from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo

    # Unpacked, each rank would hold the whole model. The buffer has to take the largest tensor.
    size = max(link.bucket_bytes, *(weight.size for weight in weights.plain_weights(model)))
    return IPCTrainerInitInfo(packed=True, packed_buffer_size_bytes=size, rank=dist.get_rank())


_VLLM_SETTINGS = {"nccl": _nccl_settings, "ipc": _ipc_settings}


def open_sender(model: Any, link: Link) -> Sender:
    """Connect to the engines. Between GPUs the sender is vLLM's own, which knows its version's format on the wire."""
    if link.transport in CHANNELS:
        return ChannelSender(model, link)
    from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource
    from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for bucket in _buckets(model, link, True, device.current()):
            yield from bucket.items()

    settings = _VLLM_SETTINGS[link.transport](model, link)
    source = weight_source(WeightSource, ParamMeta, tensors)
    return WeightTransferTrainerFactory.trainer_init(settings, client=link, source=source)
