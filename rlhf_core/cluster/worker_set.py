"""Holds all workers of one attempt at a stage, waits for their calls, and diagnoses their failures."""

import os
import time
import uuid
from collections.abc import Callable, Iterable, Mapping, Sequence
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
from ..runtime.threads import once
from ..storage.store import OUTAGE
from .actor import WorkerActor, WorkerFailure
from .monitor import Monitor
from .nodes import living_nodes, ping_nodes
from .reservation import NodeIds, Slot, reserve

POLL_SECONDS = 1.0
#: How long a monitor may take to answer before its last view is used instead.
MONITOR_SECONDS = 10.0
#: How long a process may take to end after it has closed its connections.
EXIT_SECONDS = 10.0


class ActorCall:
    """A call that an actor has been sent. Its result is unpickled once, however many threads ask for it."""

    def __init__(self, actor: Any, reference: Any) -> None:
        self.actor = actor
        self.reference = reference
        self._fetch_once: Callable[[Callable[[], Any]], Any] = once(lambda fetch: fetch())

    def result(self) -> Any:
        """Return the result. This is for the main thread, after Ray has said that the result is ready."""
        return self._fetch_once(lambda: ray.get(self.reference))

    def result_in_thread(self) -> Any:
        """Wait for the result, in a thread that may outlive Ray."""
        return self._fetch_once(lambda: self.reference.future().result())


class WorkerSet:
    """The reserved devices, the workers and the node monitors of one attempt.

    The main thread does all its waiting for workers in `wait`, so that no death or stall goes unnoticed.
    """

    def __init__(
        self,
        cluster: Cluster,
        roles: Iterable[str],
        node_ids: NodeIds | None = None,
        on_wait: Callable[[str], None] = print,
    ) -> None:
        self.cluster = cluster
        self.slots = reserve(pool_sizes(cluster, roles), node_ids, on_wait)
        self.watchdog = Watchdog(cluster.stall_seconds)
        self.actors: list[Any] = []
        #: The role, rank, node and pid of each registered actor.
        self.workers: dict[Any, WorkerId] = {}
        #: Each monitor's latest view, by node id.
        self.nodes: dict[str, NodeView] = {}
        #: For each pool, the group whose turn it is.
        self.turns: dict[str, Any] = {}
        #: Set once a worker has received a scheduler's signal to end.
        self.stop_notice: Diagnosis | None = None
        self._polled_at = 0.0
        self._trace_folder = f"/tmp/rlhf-traces-{uuid.uuid4().hex[:12]}"
        self.monitors = self._start_monitors()

    def _start_monitors(self) -> dict[str, Any]:
        """Start a monitor on each node that has a slot, and return them by node id."""
        addresses = {}
        for slots in self.slots.values():
            for slot in slots:
                addresses[slot.node] = slot.address

        driver_pid = os.getpid() if self.cluster.ray_address == "local" else None
        monitor_class = ray.remote(num_cpus=0)(Monitor)
        monitors = {}
        for node, address in addresses.items():
            on_node = monitor_class.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False))
            monitors[node] = on_node.remote(address, self._trace_folder, driver_pid)
        return monitors

    def spawn(self, slot: Slot, environment: Mapping[str, str]) -> Any:
        """Start a worker process on a slot, and return its actor."""
        actor_class = ray.remote(num_cpus=0, scheduling_strategy=slot.strategy)(WorkerActor)
        actor = actor_class.remote(dict(environment), self._trace_folder)
        self.actors.append(actor)
        return actor

    def register(self, actor: Any, worker: WorkerId) -> None:
        """Record which worker an actor is, and have its node's monitor watch it."""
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
                self._check_result(by_reference[reference])
            if time.monotonic() - self._polled_at >= POLL_SECONDS:
                self._check_health([call.actor for call in calls], is_waiting=bool(pending))

    def look(self, dump_stacks: bool = False) -> dict[WorkerId, ProcessView]:
        """Poll the monitors, and return the state of each worker. A monitor that is silent keeps its last view."""
        references = {node: monitor.view.remote(dump_stacks) for node, monitor in self.monitors.items()}
        for node, reference in references.items():
            with suppress(RayError):
                self.nodes[node] = ray.get(reference, timeout=MONITOR_SECONDS)
        self._polled_at = time.monotonic()

        views = {}
        for worker in self.workers.values():
            node_view = self.nodes.get(worker.node)
            if node_view and worker.pid in node_view.processes:
                views[worker] = node_view.processes[worker.pid]
        return views

    def close(self) -> None:
        """Kill the workers and the monitors, and release the devices."""
        with suppress(RayError):
            references = [monitor.end_workers.remote() for monitor in self.monitors.values()]
            ray.get(references, timeout=MONITOR_SECONDS)
        for actor in [*self.actors, *self.monitors.values()]:
            ray.kill(actor)
        first_pool = next(iter(self.slots.values()))
        ray.util.remove_placement_group(first_pool[0].reservation)  # all pools share it

    # Noticing a fault.

    def _check_result(self, call: ActorCall) -> None:
        """Raise if a finished call's worker died or raised an exception."""
        try:
            result = call.result()
        except RayError as error:
            raise self._diagnose_death(call.actor, str(error)) from None
        if isinstance(result, WorkerFailure):
            raise self._diagnose_failure(call.actor, result)

    def _check_health(self, called_actors: Iterable[Any], is_waiting: bool) -> None:
        """Poll the monitors, and raise if a worker has died, has failed in a peer's call, or has stalled."""
        views = self.look()
        self._stop_if_signalled(views)
        if signals.state.is_requested:
            # The save needs only the workers that it calls, and the signal may have ended others.
            needed = {self.workers.get(actor) for actor in called_actors}
            views = {worker: view for worker, view in views.items() if worker in needed}

        if any(view.state == "dead" for view in views.values()):
            raise self._diagnose_death()

        peer_failure = self._diagnose_peer_failure(views)
        if peer_failure:
            raise peer_failure

        if any(view.activity == OUTAGE for view in views.values()):
            beat(OUTAGE)  # the driver tells the user

        if is_waiting:
            stalled_seconds = self.watchdog.stalled_for(time.monotonic(), views)
            if stalled_seconds:
                views_with_stacks = self.look(dump_stacks=True)
                raise StageFailure(diagnosis.diagnose_stall(stalled_seconds, views_with_stacks))

    def _stop_if_signalled(self, views: Mapping[WorkerId, ProcessView]) -> None:
        """Request a stop if any worker has received a scheduler's signal."""
        if not self.stop_notice:
            self.stop_notice = diagnosis.diagnose_notice(views)
        if self.stop_notice:
            signals.request()

    def _lost_nodes(self) -> set[str]:
        return set(self.monitors) - living_nodes()

    def _loses_a_worker(self, seconds: float) -> bool:
        """Return whether a worker or a node is gone now, or goes within `seconds`."""
        deadline = time.monotonic() + seconds
        while True:
            if self._lost_nodes():
                return True
            if any(view.state == "dead" for view in self.look().values()):
                return True
            if time.monotonic() >= deadline:
                return False
            time.sleep(POLL_SECONDS)

    # Finding its cause.

    def _wait_for_evidence(self) -> None:
        """Give Ray and the monitors time to learn a fault's cause, which comes later than its first sign."""
        time.sleep(0.5)
        if self.cluster.ray_address != "local":
            ping_nodes(self.monitors)

    def _diagnose_death(self, reported_actor: Any = None, ray_message: str = "") -> StageFailure:
        """Find the worker that died first, and diagnose it. The rank that Ray reports has often only lost its peer."""
        self._wait_for_evidence()
        views = self.look()
        lost_nodes = self._lost_nodes()

        death_times = self._death_times(views, lost_nodes)
        # Among workers that died at the same time, the reported one comes first.
        first_dead = min(
            death_times, key=lambda actor: (death_times[actor], actor is not reported_actor), default=reported_actor
        )
        if first_dead not in self.workers:
            return _diagnose_death_at_start(ray_message, has_lost_nodes=bool(lost_nodes))

        if first_dead is not reported_actor:
            try:
                ray.get(first_dead.pid.remote(), timeout=MONITOR_SECONDS)  # only to hear what Ray knows of this one
            except RayError as error:
                ray_message = str(error)

        worker = self.workers[first_dead]
        node_view = self.nodes.get(worker.node)
        node_is_alive = worker.node not in self._lost_nodes() and "node was terminated" not in ray_message
        return StageFailure(diagnosis.diagnose_death(worker, views, node_view, ray_message, node_is_alive))

    def _death_times(self, views: Mapping[WorkerId, ProcessView], lost_nodes: set[str]) -> dict[Any, float]:
        """Return when each dead actor died. Those on a lost node count as the earliest."""
        death_times = {}
        for actor, worker in self.workers.items():
            view = views.get(worker)
            if view and view.state == "dead":
                death_times[actor] = view.died_at or 0.0

        for actor, worker in self.workers.items():
            if worker.node in lost_nodes:
                death_times[actor] = 0.0
        return death_times

    def _diagnose_peer_failure(self, views: Mapping[WorkerId, ProcessView]) -> StageFailure | None:
        """Diagnose a worker that failed in another worker's call, if any did. The caller's error lacks the cause."""
        for worker, view in views.items():
            if not view.failure:
                continue

            summary, traceback = view.failure
            print(traceback)
            cause = diagnosis.diagnose_exception(worker, summary, traceback, views, self.nodes.get(worker.node))
            if self._loses_a_worker(0):
                return self._diagnose_death()
            return StageFailure(cause)
        return None

    def _diagnose_failure(self, actor: Any, failure: WorkerFailure) -> Exception:
        """Return the error to raise for a worker's exception. The real cause may be another worker's end."""
        if failure.rlhf_error:
            return failure.rlhf_error

        print(failure.traceback)
        self._wait_for_evidence()
        self._stop_if_signalled(self.look())

        # A broken connection often means that the process at its other end is still dying.
        seconds = EXIT_SECONDS if diagnosis.is_broken_link(failure.summary) else 0
        if self._loses_a_worker(seconds):
            return self._diagnose_death()

        worker = self.workers[actor]
        views = self.look()
        node_view = self.nodes.get(worker.node)
        cause = diagnosis.diagnose_exception(worker, failure.summary, failure.traceback, views, node_view)
        return self._diagnose_peer_failure(views) or StageFailure(cause)


def _diagnose_death_at_start(ray_message: str, has_lost_nodes: bool) -> StageFailure:
    """Diagnose a worker that died before it was registered, so that no monitor has seen it."""
    cause: diagnosis.Cause
    if "low on memory" in ray_message:
        cause = "host_oom"
    elif has_lost_nodes:
        cause = "node_lost"
    else:
        cause = "unknown"

    one_line = " ".join(ray_message.split())
    evidence = [f"Ray says: {one_line[:600]}"]
    return StageFailure(diagnosis.make_diagnosis(cause, "A worker died as it started.", evidence, confidence="likely"))
