"""All the workers of one attempt at a stage, and the only place that waits for them."""

import os
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..config.cluster import Cluster
from ..diagnostics import diagnosis
from ..diagnostics.diagnosis import Diagnosis, StageFailure
from ..diagnostics.observations import NodeView, ProcessView, WorkerId
from ..diagnostics.watchdog import Watchdog
from ..planner.pools import pool_sizes
from ..runtime import signals
from ..runtime.heartbeat import beat
from ..storage.store import OUTAGE
from .actor import Failure, WorkerActor
from .calls import ActorCall
from .monitor import Monitor
from .nodes import living_nodes, ping_nodes
from .reservation import NodeIds, Slot, reserve

POLL_SECONDS = 1.0
#: How long a monitor may take to answer before its last view is used instead.
MONITOR_SECONDS = 10.0
#: How long a process may take to end after it has closed its connections.
EXIT_SECONDS = 10.0


class WorkerSet:
    def __init__(self, cluster: Cluster, roles: Iterable[str], node_ids: NodeIds | None = None) -> None:
        self.cluster = cluster
        self.slots = reserve(pool_sizes(cluster, roles), node_ids)
        self.watchdog = Watchdog(cluster.stall_seconds)
        self.actors: list[Any] = []
        self.workers: dict[Any, WorkerId] = {}
        self.nodes: dict[str, NodeView] = {}
        #: For each pool, the group whose turn it is.
        self.turns: dict[str, Any] = {}
        #: Set once a worker has been told to end.
        self.told: Diagnosis | None = None
        self._polled = 0.0
        self._traces = f"/tmp/rlhf-traces-{uuid.uuid4().hex[:12]}"
        addresses = {slot.node: slot.address for slots in self.slots.values() for slot in slots}
        driver_pid = os.getpid() if cluster.ray_address == "local" else None
        monitor = ray.remote(num_cpus=0)(Monitor)
        self.monitors: dict[str, Any] = {}
        for node, address in addresses.items():
            pinned = monitor.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
            self.monitors[node] = pinned.remote(address, self._traces, driver_pid)

    def spawn(self, slot: Slot, environment: Mapping[str, str]) -> Any:
        host = ray.remote(num_cpus=0, scheduling_strategy=slot.strategy)(WorkerActor)
        self.actors.append(host.remote(dict(environment), self._traces))
        return self.actors[-1]

    def register(self, actor: Any, worker: WorkerId) -> None:
        self.workers[actor] = worker
        self.monitors[worker.node].watch.remote(worker.pid)

    def wait(self, calls: Sequence[ActorCall]) -> None:
        """Wait until all `calls` are done.

        Raises as soon as any worker fails, dies or stalls, whether or not it is the one waited for.
        """
        by_reference = {call.reference: call for call in calls}
        pending = list(by_reference)
        self.watchdog.reset(time.monotonic())
        while pending:
            ready, pending = ray.wait(pending, timeout=POLL_SECONDS)
            for reference in ready:
                call = by_reference[reference]
                try:
                    result = call.result()
                except RayError as error:
                    raise self._death(call.actor, str(error)) from None
                if isinstance(result, Failure):
                    raise self._failure(call.actor, result)
            if time.monotonic() - self._polled >= POLL_SECONDS:
                self._watch([call.actor for call in calls], is_waiting=bool(pending))

    def _heed_notice(self, views: Mapping[WorkerId, ProcessView]) -> None:
        self.told = self.told or diagnosis.diagnose_notice(views)
        if self.told:
            signals.request()

    def _watch(self, called: Iterable[Any], is_waiting: bool) -> None:
        views = self.look()
        self._heed_notice(views)
        if signals.state.is_requested:  # the save needs only those that it calls, and the signal may have ended others
            needed = {self.workers.get(actor) for actor in called}
            views = {worker: view for worker, view in views.items() if worker in needed}
        if any(view.state == "dead" for view in views.values()):
            raise self._death(None, "")
        if failure := self._failure_for_peer(views):
            raise failure
        if any(view.activity == OUTAGE for view in views.values()):
            beat(OUTAGE)  # the driver tells the user
        if is_waiting and (seconds := self.watchdog.stalled_for(time.monotonic(), views)):
            raise StageFailure(diagnosis.diagnose_stall(seconds, self.look(dump_stacks=True)))

    def look(self, dump_stacks: bool = False) -> dict[WorkerId, ProcessView]:
        asked = {node: monitor.view.remote(dump_stacks) for node, monitor in self.monitors.items()}
        for node, reference in asked.items():
            with suppress(RayError):
                self.nodes[node] = ray.get(reference, timeout=MONITOR_SECONDS)
        self._polled = time.monotonic()
        seen = ((w, self.nodes[w.node].processes.get(w.pid)) for w in self.workers.values() if w.node in self.nodes)
        return {worker: view for worker, view in seen if view}

    def _lost_nodes(self) -> set[str]:
        return set(self.monitors) - living_nodes()

    def _settle(self) -> None:
        """Give Ray and the monitors time to learn a fault's cause, which comes later than its first sign."""
        time.sleep(0.5)
        if self.cluster.ray_address != "local":
            ping_nodes(self.monitors)

    def _loses_a_worker(self, seconds: float) -> bool:
        """Whether a worker or a node is gone now, or goes within `seconds`."""
        deadline = time.monotonic() + seconds
        while not self._lost_nodes() and all(view.state != "dead" for view in self.look().values()):
            if time.monotonic() >= deadline:
                return False
            time.sleep(POLL_SECONDS)
        return True

    def _death(self, noticed: Any, ray_says: str) -> StageFailure:
        """Find the worker that died first, and diagnose it. The rank that Ray reports has often only lost its peer."""
        self._settle()
        views, lost = self.look(), self._lost_nodes()
        died_at = {worker: view.died_at or 0.0 for worker, view in views.items() if view.state == "dead"}
        dead = {actor: died_at[worker] for actor, worker in self.workers.items() if worker in died_at}
        dead.update({actor: 0.0 for actor, worker in self.workers.items() if worker.node in lost})
        first = min(dead, key=lambda actor: (dead[actor], actor is not noticed), default=noticed)
        if first not in self.workers:
            cause: diagnosis.Cause = "host_oom" if "low on memory" in ray_says else "node_lost" if lost else "unknown"
            evidence = [f"Ray says: {' '.join(ray_says.split())[:600]}"]
            return StageFailure(diagnosis.make(cause, "A worker died as it started.", evidence, confidence="likely"))
        if first is not noticed:
            try:
                ray.get(first.pid.remote(), timeout=MONITOR_SECONDS)
            except RayError as error:
                ray_says = str(error)
        worker = self.workers[first]
        alive = worker.node not in self._lost_nodes() and "node was terminated" not in ray_says
        return StageFailure(diagnosis.diagnose_death(worker, views, self.nodes.get(worker.node), ray_says, alive))

    def _failure_for_peer(self, views: Mapping[WorkerId, ProcessView]) -> StageFailure | None:
        """Diagnose a worker that failed in another worker's call. The caller's own error says only that it did."""
        for worker, view in views.items():
            if view.failure:
                print(view.failure[1])
                found = diagnosis.diagnose_exception(worker, *view.failure, views, self.nodes.get(worker.node))
                return self._death(None, "") if self._loses_a_worker(0) else StageFailure(found)
        return None

    def _failure(self, actor: Any, failure: Failure) -> Exception:
        if failure.ours:
            return failure.ours
        print(failure.traceback)
        self._settle()
        self._heed_notice(self.look())
        if self._loses_a_worker(EXIT_SECONDS if diagnosis.is_broken_link(failure.summary) else 0):
            return self._death(None, "")
        worker, views = self.workers[actor], self.look()
        node = self.nodes.get(worker.node)
        found = diagnosis.diagnose_exception(worker, failure.summary, failure.traceback, views, node)
        return self._failure_for_peer(views) or StageFailure(found)

    def close(self) -> None:
        with suppress(RayError):
            ray.get([monitor.end_workers.remote() for monitor in self.monitors.values()], timeout=MONITOR_SECONDS)
        for actor in [*self.actors, *self.monitors.values()]:
            ray.kill(actor)
        for slots in self.slots.values():
            ray.util.remove_placement_group(slots[0].reservation)
