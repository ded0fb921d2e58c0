"""Calls from one worker to others, which do not pass through the driver."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray

from .actor import Failure


@dataclass(frozen=True)
class Peers:
    actors: Sequence[Any]

    def __len__(self) -> int:
        return len(self.actors)

    def _wait(self, references: list[Any]) -> None:
        if any(isinstance(result, Failure) for result in ray.get(references)):
            raise RuntimeError("a worker that it called has failed")  # the driver reads the cause from that one

    def each(self, method: str, arguments: Sequence[Any]) -> None:
        """Call every peer with an argument of its own, and wait for all."""
        self._wait([actor.run_for_peer.remote(method, x) for actor, x in zip(self.actors, arguments, strict=True)])

    def call(self, method: str, *args: Any) -> None:
        """Call every peer, and wait for all. The arguments go into Ray's object store once."""
        stored = [ray.put(argument) for argument in args]
        self._wait([actor.run_for_peer.remote(method, *stored) for actor in self.actors])
