"""The policy's side of a sync. Every rank has a sender, since all of them help to gather each weight."""

import functools
import socket
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from ...models.fused_experts import fused_experts
from ...runtime.threads import side_by_side
from .. import device, weights
from ..parameters import in_buckets
from .channels import CHANNELS
from .link import Link


class Sender(Protocol):
    def send_weights(self) -> None: ...


class OutgoingWeights:
    """The policy's weights as they travel, a bucket at a time."""

    def __init__(self, model: Any, link: Link) -> None:
        self.model = model
        self.file_names = link.file_names
        plain = weights.plain_weights(model)
        self.buckets = in_buckets(plain, lambda weight: weight.size, link.bucket_bytes)
        self.fused = fused_experts(model, {weight.name: weight.blank() for weight in plain})

    def _as_sent(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Give weights the names and shapes that the engines take. The engines split fused experts themselves."""
        if not self.file_names:
            return tensors
        fused = {name: tensor for name, tensor in tensors.items() if name in self.fused}
        others = {name: tensor for name, tensor in tensors.items() if name not in self.fused}
        return fused | revert_weight_conversion(self.model, others)

    def blanks(self) -> Iterator[tuple[str, Tensor]]:
        """Yield what `gathered` will, as tensors on the meta device. Nothing is gathered for it."""
        for bucket in self.buckets:
            yield from self._as_sent({weight.name: weight.blank() for weight in bucket}).items()

    def gathered(self, keep: bool, place: torch.device) -> Iterator[dict[str, Tensor]]:
        """Gather the buckets in turn. A rank without `keep` only helps: it merges nothing, and is yielded nothing."""
        for bucket in self.buckets:
            if tensors := weights.collect(bucket, keep, place):
                yield self._as_sent(tensors)


class ChannelSender:
    """Sends through one of our channels, from one rank's host memory."""

    def __init__(self, outgoing: OutgoingWeights, link: Link) -> None:
        self.outgoing = outgoing
        self.link = link
        self.sends = dist.get_rank() == link.sender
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
        for tensors in self.outgoing.gathered(self.sends, weights.HOST):
            self.channel.send(tensors, self.link.update_weights)
        if self.sends:
            self.link.finish_weight_update()


def weight_source(outgoing: OutgoingWeights, keep: bool) -> Any:
    """Make vLLM's `WeightSource`, whose `metadata` is a method in vLLM 0.32 and a property in 0.36."""
    from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource

    def tensors(_: Any) -> Iterator[tuple[str, Tensor]]:
        for bucket in outgoing.gathered(keep, device.current()):
            yield from bucket.items()

    listed = [ParamMeta(name, blank.dtype, tuple(blank.shape)) for name, blank in outgoing.blanks()]
    is_method = callable(WeightSource.metadata)
    metadata: Any = (lambda _: listed) if is_method else functools.cached_property(lambda _: listed)
    return type("PolicyWeights", (WeightSource,), {"metadata": metadata, "__iter__": tensors, "iter_full": tensors})()


def _vllm_engine(settings: Any, link: Link, source: Any) -> Any:
    from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

    # Connecting makes a new CUDA stream the current one, where our work could race ZeRO-3's on the default stream.
    with device.keeping_stream():
        return WeightTransferTrainerFactory.trainer_init(settings, client=link, source=source)


def _free_port(address: str) -> int:
    with socket.create_server((address, 0)) as free:
        return free.getsockname()[1]


class NcclSender:
    """Broadcasts from one rank, with vLLM's own sender, which knows its version's format on the wire."""

    def __init__(self, outgoing: OutgoingWeights, link: Link) -> None:
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

        sends = dist.get_rank() == link.sender
        settings = NCCLTrainerInitInfo(
            master_address=link.address,
            # The other ranks never connect, and on another node could not bind this address.
            master_port=_free_port(link.address) if sends else 0,
            world_size=link.world_size,
            # Packed, each side would hold several times the largest tensor.
            packed=False,
            # To vLLM, the sender is rank 0.
            rank=(dist.get_rank() - link.sender) % dist.get_world_size(),
        )
        self.engine = _vllm_engine(settings, link, weight_source(outgoing, keep=sends))

    def send_weights(self) -> None:
        self.engine.send_weights()


class IpcSender:
    """Shares a buffer with the engine on this rank's own GPU, with vLLM's own sender."""

    def __init__(self, outgoing: OutgoingWeights, link: Link) -> None:
        from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo

        # Unpacked, each rank would hold the whole model. The buffer has to take the largest tensor.
        size = max(link.bucket_bytes, *(blank.nbytes for _, blank in outgoing.blanks()))
        settings = IPCTrainerInitInfo(packed=True, packed_buffer_size_bytes=size, rank=dist.get_rank())
        self.engine = _vllm_engine(settings, link, weight_source(outgoing, keep=True))

    def send_weights(self) -> None:
        with device.shareable_allocations():
            self.engine.send_weights()


_SENDERS: dict[str, Callable[[OutgoingWeights, Link], Sender]] = {
    "store": ChannelSender,
    "gloo": ChannelSender,
    "nccl": NcclSender,
    "ipc": IpcSender,
}


def open_sender(model: Any, link: Link) -> Sender:
    """Connect to the engines."""
    return _SENDERS[link.transport](OutgoingWeights(model, link), link)
