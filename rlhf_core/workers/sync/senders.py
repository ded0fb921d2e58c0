"""The policy's side of a sync. Every rank has a sender, since all of them help to gather each weight."""

import functools
import socket
from collections.abc import Callable, Iterator
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

from ...models.fused_experts import fused_experts
from ...runtime.patches.transformers_internals import as_in_files
from ...runtime.threads import run_in_threads
from .. import device, weights
from ..partitioning import in_buckets
from .channels import CHANNELS
from .link import Link


class Sender(Protocol):
    """One rank's end of a transport."""

    def send_weights(self) -> None:
        """Do this rank's part of one sync."""


class OutgoingWeights:
    """The policy's weights in the form in which they are sent, a bucket at a time."""

    def __init__(self, model: Any, link: Link) -> None:
        self.model = model
        self.file_names = link.file_names
        plain = weights.plain_weights(model)
        self.buckets = in_buckets(plain, lambda weight: weight.nbytes, link.bucket_bytes)
        self.fused = fused_experts(model, {weight.name: weight.blank() for weight in plain})

    def _as_sent(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Give weights the names and shapes that the engines take. The engines split fused experts themselves."""
        if not self.file_names:
            return tensors
        fused = {name: tensor for name, tensor in tensors.items() if name in self.fused}
        others = {name: tensor for name, tensor in tensors.items() if name not in self.fused}
        return fused | as_in_files(self.model, others)

    def blanks(self) -> Iterator[tuple[str, Tensor]]:
        """Yield each tensor that will be sent, on the meta device. Nothing is gathered for it."""
        for bucket in self.buckets:
            blanks = {weight.name: weight.blank() for weight in bucket}
            yield from self._as_sent(blanks).items()

    def gathered(self, keep: bool, place: torch.device) -> Iterator[dict[str, Tensor]]:
        """Gather the buckets in turn. A rank without `keep` only helps: it merges nothing, and is yielded nothing."""
        for bucket in self.buckets:
            tensors = weights.gather_all(bucket, keep, place)
            if tensors:
                yield self._as_sent(tensors)


class ChannelSender:
    """Sends through one of our channels, from one rank's host memory."""

    def __init__(self, outgoing: OutgoingWeights, link: Link) -> None:
        self.outgoing = outgoing
        self.link = link
        self.is_sender = dist.get_rank() == link.sender
        if not self.is_sender:
            return

        info = {
            "channel": link.transport,
            "rank_offset": 1,
            "world_size": link.world_size,
            "master_address": link.address,
            "master_port": device.listen(link.address),
        }
        # Each end waits for the other, so they are opened at the same time.
        open_our_end: Callable[[], Any] = functools.partial(CHANNELS[link.transport], info, 0)
        open_their_ends: Callable[[], Any] = functools.partial(link.init_weight_transfer_engine, info)
        self.channel, _ = run_in_threads([open_our_end, open_their_ends])

    def send_weights(self) -> None:
        """Gather each bucket and, on the sending rank, send it."""
        if self.is_sender:
            self.link.start_weight_update()
        for tensors in self.outgoing.gathered(self.is_sender, weights.HOST):
            self.channel.send(tensors, self.link.update_weights)
        if self.is_sender:
            self.link.finish_weight_update()


def weight_source(outgoing: OutgoingWeights, keep: bool) -> Any:
    """Wrap the weights as the `WeightSource` that vLLM's senders read."""
    from vllm.distributed.weight_transfer.base import ParamMeta, WeightSource

    listing = [ParamMeta(name, blank.dtype, tuple(blank.shape)) for name, blank in outgoing.blanks()]

    def get_listing(_: Any) -> list[Any]:
        return listing

    class PolicyWeights(WeightSource):
        """The policy's weights, gathered as they are iterated over."""

        # `metadata` is a method in vLLM 0.32 and a property in 0.36.
        metadata = get_listing if callable(WeightSource.metadata) else functools.cached_property(get_listing)

        def __iter__(self) -> Iterator[tuple[str, Tensor]]:
            for bucket in outgoing.gathered(keep, device.current()):
                yield from bucket.items()

        iter_full = __iter__

    return PolicyWeights()


def _connect_vllm_sender(settings: Any, link: Link, source: Any) -> Any:
    """Make vLLM's own sender for these settings, which connects it to the engines."""
    from vllm.distributed.weight_transfer.factory import WeightTransferTrainerFactory

    # Connecting makes a new CUDA stream the current one, where our work could race ZeRO-3's on the default stream.
    with device.keeping_stream():
        return WeightTransferTrainerFactory.trainer_init(settings, client=link, source=source)


def _free_port(address: str) -> int:
    with socket.create_server((address, 0)) as listener:
        return listener.getsockname()[1]


class NcclSender:
    """Broadcasts from one rank, with vLLM's own sender, which knows its version's format on the wire."""

    def __init__(self, outgoing: OutgoingWeights, link: Link) -> None:
        from vllm.distributed.weight_transfer.nccl_engine import NCCLTrainerInitInfo

        is_sender = dist.get_rank() == link.sender
        settings = NCCLTrainerInitInfo(
            master_address=link.address,
            # The other ranks never connect, and on another node could not bind this address.
            master_port=_free_port(link.address) if is_sender else 0,
            world_size=link.world_size,
            # Packed, each side would hold several times the largest tensor.
            packed=False,
            # To vLLM, the sender is rank 0.
            rank=(dist.get_rank() - link.sender) % dist.get_world_size(),
        )
        self.vllm_sender = _connect_vllm_sender(settings, link, weight_source(outgoing, keep=is_sender))

    def send_weights(self) -> None:
        """Gather each weight and, on the sending rank, broadcast it."""
        self.vllm_sender.send_weights()


class IpcSender:
    """Shares a buffer with the engine on this rank's own GPU, with vLLM's own sender."""

    def __init__(self, outgoing: OutgoingWeights, link: Link) -> None:
        from vllm.distributed.weight_transfer.ipc_engine import IPCTrainerInitInfo

        # Unpacked, each rank would hold the whole model. The buffer has to take the largest tensor.
        largest_tensor = max(blank.nbytes for _, blank in outgoing.blanks())
        buffer_bytes = max(link.bucket_bytes, largest_tensor)
        settings = IPCTrainerInitInfo(packed=True, packed_buffer_size_bytes=buffer_bytes, rank=dist.get_rank())
        self.vllm_sender = _connect_vllm_sender(settings, link, weight_source(outgoing, keep=True))

    def send_weights(self) -> None:
        """Gather each weight into the shared buffer, for the engine to read."""
        with device.shareable_allocations():
            self.vllm_sender.send_weights()


_SENDERS: dict[str, Callable[[OutgoingWeights, Link], Sender]] = {
    "store": ChannelSender,
    "gloo": ChannelSender,
    "nccl": NcclSender,
    "ipc": IpcSender,
}


def open_sender(model: Any, link: Link) -> Sender:
    """Connect to the engines by the link's transport, and return this rank's sender."""
    sender_class = _SENDERS[link.transport]
    return sender_class(OutgoingWeights(model, link), link)
