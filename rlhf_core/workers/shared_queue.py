"""The queue from which a sampler's engines take their work as they fall idle. The driver has no part in that."""

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from . import device


@dataclass(frozen=True)
class Engines:
    """This engine's rank among the sampler's engines, their number, and the key-value store that they share."""

    store: Any
    rank: int = 0
    count: int = 1


#: A process is the only engine until it has called `join_engines`.
_engines = Engines(dist.HashStore())


def join_engines(address: str, port: int, rank: int, count: int) -> None:
    """Meet the other engines at the port that the first has opened."""
    global _engines
    store = device.rendezvous(address, port, rank, count)
    store.set_timeout(device.COLLECTIVE_TIMEOUT)
    _engines = Engines(store, rank, count)


class SharedQueue:
    """Hands out the numbers of a call's items, each to one engine. Every engine makes one, with the same arguments.

    `sizes` says how much room each item takes, and `name` is new for each call. Items are handed out in two ways:
    `deal` repeats exactly and makes the engines wait for each other, and `first_come` does neither.
    """

    def __init__(self, name: str, sizes: Sequence[int], engines: Engines | None = None) -> None:
        self.name = name
        self.sizes = sizes
        self.engines = engines or _engines
        self._items_dealt = 0
        self._round = 0

    @property
    def is_dealt(self) -> bool:
        """Whether `deal` has handed out every item."""
        return self._items_dealt == len(self.sizes)

    def _key(self, round_number: int, rank: int) -> str:
        return f"{self.name}/{round_number}/{rank}"

    def _exchange_rooms(self, room: int) -> list[int]:
        """Publish this engine's free room, wait for the others to do so, and return each engine's."""
        store = self.engines.store
        store.set(self._key(self._round, self.engines.rank), str(room))
        rooms = store.multi_get([self._key(self._round, rank) for rank in range(self.engines.count)])

        store.delete_key(self._key(self._round - 1, self.engines.rank))  # every engine has read that by now
        self._round += 1
        return [int(value) for value in rooms]

    def deal(self, room: int) -> list[int]:
        """Give items to the emptiest engines until none has room, and return this engine's. All call it together.

        The outcome depends on the rooms alone and not on timing, so a run that is repeated has the same batches.
        """
        if self.is_dealt:
            return []

        # Rooms are negated, so that the top of the heap is the engine with the most.
        heap = [(-free, rank) for rank, free in enumerate(self._exchange_rooms(room))]
        heapq.heapify(heap)

        taken = []
        while not self.is_dealt:
            negated_room, rank = heap[0]
            if negated_room >= 0:
                break
            item = self._items_dealt
            self._items_dealt += 1
            heapq.heapreplace(heap, (negated_room + self.sizes[item], rank))
            if rank == self.engines.rank:
                taken.append(item)
        return taken

    def first_come(self) -> Iterator[int]:
        """Yield the items that `deal` has left, each to the engine that asks first."""
        while True:
            taken_before = self.engines.store.add(f"{self.name}/taken", 1) - 1
            item = self._items_dealt + taken_before
            if item >= len(self.sizes):
                return
            yield item
