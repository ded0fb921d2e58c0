"""The policy's handle on the sampler's engines."""

from dataclasses import dataclass
from typing import Any

from ...cluster.peers import Peers
from ...planner.pools import Transport


def sending_rank(transport: Transport, ranks: int) -> int:
    """Choose the rank of the policy that calls the engines.

    NCCL refuses two processes on one GPU. Where the roles share a pool, the engines fill it from its first GPU, so the
    last rank sends.
    """
    if transport == "nccl":
        return ranks - 1
    return 0


@dataclass(frozen=True)
class Link:
    """A client for vLLM's weight-transfer calls, which makes each of them on every engine."""

    engines: Peers
    transport: Transport
    #: The rank of the policy that sends, and its node's address.
    sender: int
    address: str
    #: Processes in each engine.
    engine_size: int
    bucket_bytes: int
    #: Whether the engines take weights under the names and shapes that checkpoints have. Experts still travel fused.
    file_names: bool

    @property
    def world_size(self) -> int:
        """The size of a group of the sending rank and all of the engines' processes."""
        return 1 + len(self.engines) * self.engine_size

    def init_weight_transfer_engine(self, init_info: dict[str, Any]) -> None:
        """Tell every engine how to connect."""
        infos = []
        for number in range(len(self.engines)):
            info = dict(init_info)
            if "rank_offset" in info:  # each engine counts its processes from 0
                info["rank_offset"] += number * self.engine_size
            infos.append(info)
        self.engines.each("init_weight_transfer_engine", infos)

    def start_weight_update(self) -> None:
        """Tell every engine that a sync begins."""
        self.engines.call("start_weight_update")

    def update_weights(self, update_info: Any) -> None:
        """Have every engine receive one bucket."""
        self.engines.call("update_weights", update_info)

    def finish_weight_update(self, weight_version: str | None = None) -> None:
        """Tell every engine that the sync is complete. vLLM's senders pass a version, which we do not use."""
        self.engines.call("finish_weight_update")
