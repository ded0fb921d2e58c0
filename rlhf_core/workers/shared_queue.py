"""The queue from which a sampler's engines take their work as they fall idle. The driver has no part in that."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from . import device


@dataclass(frozen=True)
class Engines:
    """This engine's place among the sampler's engines, and the key-value store that they share."""

    store: Any
    rank: int = 0
    count: int = 1


_engines = Engines(dist.HashStore())


def join_engines(address: str, port: int, rank: int, count: int) -> None:
    """Meet the other engines at the port that the first has opened."""
    global _engines
    store = device.rendezvous(address, port, rank, count)
    store.set_timeout(device.COLLECTIVE_TIMEOUT)
    _engines = Engines(store, rank, count)


class SharedQueue:
    """Hands out the numbers of a call's items, each to one engine. Every engine makes one, with the same arguments.

    `sizes` says how much room each item takes, and `name` is new for each call.
    """

    def __init__(self, name: str, sizes: Sequence[int], engines: Engines | None = None) -> None:
        self.name = name
        self.sizes = sizes
        self.engines = engines or _engines
        self._dealt = 0
        self._round = 0

    @property
    def is_dealt(self) -> bool:
        return self._dealt == len(self.sizes)

    def _key(self, round_number: int, rank: int) -> str:
        return f"{self.name}/{round_number}/{rank}"

    def _all_rooms(self, room: int) -> list[int]:
        """Tell the other engines of this one's room, and wait to hear of theirs."""
        store, rank = self.engines.store, self.engines.rank
        store.set(self._key(self._round, rank), str(room))
        rooms = store.multi_get([self._key(self._round, other) for other in range(self.engines.count)])
        store.delete_key(self._key(self._round - 1, rank))  # every engine has read that by now
        self._round += 1
        return [int(each) for each in rooms]

    def deal(self, room: int) -> list[int]:
        """Share items out by the engines' room, and return this engine's. All engines call it together.

        The outcome depends on the rooms alone and not on timing, so a run that is repeated has the same batches.
        """
        if self.is_dealt:
            return []
        emptiest = [(-each, rank) for rank, each in enumerate(self._all_rooms(room))]
        heapq.heapify(emptiest)
        own = []
        while not self.is_dealt and emptiest[0][0] < 0:
            fullness, rank = emptiest[0]
            heapq.heapreplace(emptiest, (fullness + self.sizes[self._dealt], rank))
            if rank == self.engines.rank:
                own.append(self._dealt)
            self._dealt += 1
        return own

    def first_come(self) -> Iterator[int]:
        """Yield items that `deal` has left, each to the engine that asks first."""
        while True:
            number = self._dealt + self.engines.store.add(f"{self.name}/taken", 1) - 1
            if number >= len(self.sizes):
                return
            yield number
