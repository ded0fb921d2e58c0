"""The ranks of one model, called together."""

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
from .calls import ActorCall
from .variables import worker_variables
from .worker_set import WorkerSet

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Pending(Generic[T]):
    """A future for work under way, which `result` waits for. Until then, roles in different pools run in parallel."""

    result: Callable[[], T]
    #: Waits without watching the workers, which only the main thread may do. It is `result` that explains a failure.
    unwatched: Callable[[], T] | None = None

    def from_thread(self) -> T:
        return (self.unwatched or self.result)()

    def then(self, function: Callable[[T], U]) -> "Pending[U]":
        """Apply a function to the result, once."""
        apply = once(function)
        return Pending(lambda: apply(self.result()), lambda: apply(self.from_thread()))


class WorkerGroup:
    def __init__(self, worker_set: WorkerSet, name: str, role: str) -> None:
        self.worker_set, self.name = worker_set, name
        self.settings: Role = getattr(worker_set.cluster.roles, role)
        self.pool = pool_of(worker_set.cluster, role)
        count = self.settings.worker_count
        each = self.settings.devices // count
        shares = [worker_set.slots[self.pool][rank * each : (rank + 1) * each] for rank in range(count)]
        if any(slot.node != share[0].node for share in shares for slot in share):
            raise InputError(f"roles.{role}.tensor_parallel wants {each} devices on one node for each engine.")
        self.slots = [share[0] for share in shares]
        self.actors = [worker_set.spawn(share[0], worker_variables(share)) for share in shares]
        self._outstanding: list[ActorCall] = []
        #: The calls that a stop cut the wait for short. Only those that the save needs are waited for again.
        self._interrupted: set[ActorCall] = set()

    def __len__(self) -> int:
        return len(self.actors)

    def _pending(self, references: list[Any]) -> Pending[list[Any]]:
        calls = [ActorCall(actor, reference) for actor, reference in zip(self.actors, references, strict=False)]
        self._outstanding += calls

        def result() -> list[Any]:
            if calls[-1] in self._outstanding:
                self.finish(self._outstanding.index(calls[-1]) + 1)
            elif calls[-1] in self._interrupted:
                self.worker_set.wait(calls)
            return [call.result() for call in calls]

        return Pending(result, lambda: [call.result_in_thread() for call in calls])

    def finish(self, count: int | None = None) -> None:
        """Wait for the calls so far, or for the first `count` of those."""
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
        """Make the processes known to the monitors, and have them start to import `module`."""
        pids = self._pending([actor.pid.remote() for actor in self.actors]).result()
        for rank, (actor, slot, pid) in enumerate(zip(self.actors, self.slots, pids, strict=True)):
            self.worker_set.register(actor, WorkerId(self.name, rank, slot.node, pid))
        self._pending([actor.preload.remote(module) for actor in self.actors])

    def take_turn(self) -> None:
        """Wait for the role that has this pool's devices, and put it to sleep if it is set to."""
        previous = self.worker_set.turns.get(self.pool)
        if previous is not None and previous is not self:
            if previous.settings.sleep:
                previous.call("sleep", turn=False)
            elif previous.slots[0].gpu is not None:  # torch would keep the role's freed activations for itself
                previous.call("rlhf_core.workers.device:release_memory", turn=False)
            previous.finish()
        self.worker_set.turns[self.pool] = self

    def each(self, target: str, arguments: Sequence[tuple[Any, ...]], turn: bool = True) -> Pending[list[Any]]:
        """Call the first ranks, each with its own arguments."""
        if turn:
            self.take_turn()
        with signals.deferred():  # ranks that got the call would wait for ever for those that did not
            references = [actor.run.remote(target, *args) for actor, args in zip(self.actors, arguments, strict=False)]
        return self._pending(references)

    def call(self, target: str, *args: Any, turn: bool = True) -> Pending[list[Any]]:
        return self.each(target, [args] * len(self), turn)
