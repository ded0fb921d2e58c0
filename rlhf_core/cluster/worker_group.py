"""Calls all ranks of one model together, and returns futures for their results."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import ray

from ..config.cluster import Role
from ..diagnostics.observations import WorkerId
from ..errors import InputError
from ..planner.pools import pool_of
from ..runtime import signals
from ..runtime.threads import once
from .reservation import Slot
from .variables import worker_variables
from .worker_set import ActorCall, WorkerSet

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Pending(Generic[T]):
    """A future for work that the workers have begun. Until it is waited for, roles in other pools run in parallel."""

    #: Waits for the value while it watches the workers, and diagnoses any failure. Only the main thread may call it.
    result: Callable[[], T]
    #: Waits for the value without watching the workers.
    unwatched: Callable[[], T] | None = None

    def from_thread(self) -> T:
        """Wait for the value in a thread other than the main one."""
        if self.unwatched:
            return self.unwatched()
        return self.result()

    def then(self, function: Callable[[T], U]) -> "Pending[U]":
        """Return a future for `function(value)`. The function runs once, however often the result is asked for."""
        apply = once(function)
        return Pending(result=lambda: apply(self.result()), unwatched=lambda: apply(self.from_thread()))


class WorkerGroup:
    """The worker processes of one model, in rank order. Groups in one pool take turns on its devices."""

    def __init__(self, worker_set: WorkerSet, name: str, role: str) -> None:
        self.worker_set = worker_set
        self.name = name
        self.settings: Role = getattr(worker_set.cluster.roles, role)
        self.pool = pool_of(worker_set.cluster, role)

        slots_by_rank = self._divide_slots(role)
        self.slots = [slots[0] for slots in slots_by_rank]
        self.actors = [worker_set.spawn(slots[0], worker_variables(slots)) for slots in slots_by_rank]

        #: The calls that nobody has waited for yet, oldest first.
        self._outstanding: list[ActorCall] = []
        #: The calls whose wait was interrupted by a stop. Only those that the save needs are waited for again.
        self._interrupted: set[ActorCall] = set()

    def __len__(self) -> int:
        return len(self.actors)

    def call(self, target: str, *args: Any, turn: bool = True) -> Pending[list[Any]]:
        """Start the same call on every rank. `WorkerActor.run` says what `target` can be."""
        return self.each(target, [args] * len(self), turn)

    def each(self, target: str, arguments: Sequence[tuple[Any, ...]], turn: bool = True) -> Pending[list[Any]]:
        """Start a call on the first ranks, each with its own arguments. With `turn`, first take over the devices."""
        if turn:
            self.take_turn()

        references = []
        with signals.deferred():  # ranks that got the call would wait for ever for those that did not
            for actor, args in zip(self.actors, arguments, strict=False):
                references.append(actor.run.remote(target, *args))
        return self._track(references)

    def take_turn(self) -> None:
        """Take over the pool's devices: wait for the group that has them, and have it sleep or free its memory."""
        previous = self.worker_set.turns.get(self.pool)
        if previous is not None and previous is not self:
            if previous.settings.sleep:
                previous.call("sleep", turn=False)
            elif previous.slots[0].gpu is not None:  # torch would keep the role's freed activations for itself
                previous.call("rlhf_core.workers.device:release_memory", turn=False)
            previous.finish()
        self.worker_set.turns[self.pool] = self

    def finish(self, count: int | None = None) -> None:
        """Wait for all outstanding calls, or for the oldest `count` of them."""
        calls = self._outstanding[:count]
        del self._outstanding[:count]
        try:
            self.worker_set.wait(calls)
        except KeyboardInterrupt:
            self._interrupted = set(calls)
            raise

    @staticmethod
    def shared(argument: Any) -> Any:
        """Put a large argument into Ray's object store once, for a call that gives it to every rank."""
        return ray.put(argument)

    def introduce(self, module: str) -> None:
        """Register the processes with the monitors, and have them start to import `module`."""
        pids = self._track([actor.pid.remote() for actor in self.actors]).result()
        for rank, actor in enumerate(self.actors):
            worker = WorkerId(self.name, rank, self.slots[rank].node, pids[rank])
            self.worker_set.register(actor, worker)

        self._track([actor.preload.remote(module) for actor in self.actors])

    def _divide_slots(self, role: str) -> list[list[Slot]]:
        """Return each rank's slots. Only a tensor-parallel engine has several, and they must be on one node."""
        pool_slots = self.worker_set.slots[self.pool]
        per_rank = self.settings.devices // self.settings.worker_count

        slots_by_rank = []
        for rank in range(self.settings.worker_count):
            slots = pool_slots[rank * per_rank : (rank + 1) * per_rank]
            if any(slot.node != slots[0].node for slot in slots):
                raise InputError(f"roles.{role}.tensor_parallel wants {per_rank} devices on one node for each engine.")
            slots_by_rank.append(slots)
        return slots_by_rank

    def _track(self, references: list[Any]) -> Pending[list[Any]]:
        """Record calls that were started on the first ranks, and return the future of their results."""
        calls = [ActorCall(actor, reference) for actor, reference in zip(self.actors, references, strict=False)]
        self._outstanding += calls

        def wait_in_main_thread() -> list[Any]:
            last_call = calls[-1]
            if last_call in self._outstanding:
                self.finish(self._outstanding.index(last_call) + 1)
            elif last_call in self._interrupted:
                self.worker_set.wait(calls)
            return [call.result() for call in calls]

        def wait_in_other_thread() -> list[Any]:
            return [call.result_in_thread() for call in calls]

        return Pending(wait_in_main_thread, wait_in_other_thread)
