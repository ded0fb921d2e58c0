"""Calls from one worker to others, which do not pass through the driver."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ray

from .actor import WorkerFailure


@dataclass(frozen=True)
class Peers:
    """The actors of another role, as a worker sees them. The policy sends its weights to the sampler through one."""

    actors: Sequence[Any]

    def __len__(self) -> int:
        return len(self.actors)

    def each(self, method: str, arguments: Sequence[Any]) -> None:
        """Call a method on every peer, each with its own argument, and wait for all."""
        references = []
        for actor, argument in zip(self.actors, arguments, strict=True):
            references.append(actor.run_for_peer.remote(method, argument))
        self._wait(references)

    def call(self, method: str, *args: Any) -> None:
        """Call a method on every peer, and wait for all. The arguments go into Ray's object store once."""
        stored = [ray.put(argument) for argument in args]
        references = [actor.run_for_peer.remote(method, *stored) for actor in self.actors]
        self._wait(references)

    def _wait(self, references: list[Any]) -> None:
        results = ray.get(references)
        if any(isinstance(result, WorkerFailure) for result in results):
            raise RuntimeError("a worker that it called has failed")  # the driver reads the cause from that one
