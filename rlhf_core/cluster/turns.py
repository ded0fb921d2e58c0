"""Makes a job wait its turn for hardware that other jobs hold, first come, first served.

There is no server. Each job posts a ticket, reads the others, and takes all that it needs at once or nothing.
"""

import math
import os
import socket
import time
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import psutil

from ..errors import InputError
from ..planner.occupancy import NodeShare, NodeState, find_room, grants_of
from ..planner.plan import size_text
from ..runtime.events import Reporter
from ..runtime.tickets import Board, Grant, Shortage, Ticket

#: The name of the phase in which a stage waits.
WAITING = "waiting for its turn"

POLL_SECONDS = 1.0
#: A reason that lasts less long is not mentioned. A job may just be giving its devices back.
QUIET_SECONDS = 2.0
#: A reason that has not changed is logged again after this long.
REMINDER_SECONDS = 600.0
#: A waiting job that gives no sign of life for this long is passed over until it does.
SUSPENDED_SECONDS = 60.0
#: How long memory may stay short, with no job left that holds it, before the stage is planned for what there is.
RELEASE_SECONDS = 60.0
#: The most jobs that a message names.
NAMED_JOBS = 3


class Hardware(Protocol):
    """What jobs queue for: one machine, or a Ray cluster."""

    board: Board

    def measure(self, grants: Sequence[Grant]) -> list[NodeState]:
        """Measure the nodes, of which other jobs in the queue hold `grants`."""

    def ask_for(self, shares: Sequence[NodeShare]) -> None:
        """Tell an autoscaler, if there is one, what this job lacks. No shares withdraw the request."""


def name_job(stage: str, root: Path) -> str:
    """Name this process's job as the jobs that wait for it will show it."""
    user = psutil.Process().username()
    name = f"{stage} of {root} ({user}@{socket.gethostname()}, pid {os.getpid()})"
    return name.encode(errors="backslashreplace").decode()  # a path need not be UTF-8


class Turn:
    """One job's place in the queue, and then its hold on the hardware. Both last until `leave`."""

    def __init__(self, hardware: Hardware, job: str, report: Reporter, patience: float = math.inf) -> None:
        self.hardware = hardware
        self.report = report
        self.patience = patience
        self.ticket = Ticket(id=uuid.uuid4().hex, job=job)
        #: The nodes as they were last measured.
        self.nodes: list[NodeState] = []
        #: Why the job cannot start, as of the last try.
        self.reason = ""
        #: Each waiting job's last beat, and when this job first saw it.
        self._beats: dict[str, tuple[int, float]] = {}
        self._unexplained_since: float | None = None
        self._said = ""
        self._said_at = 0.0

    def others(self) -> list[Ticket]:
        """Return the other jobs' tickets, in the order of their arrival."""
        tickets = [ticket for ticket in self.hardware.board.tickets() if ticket.id != self.ticket.id]
        return sorted(tickets, key=_order)

    def measure(self) -> list[Grant]:
        """Measure the nodes, and return what other jobs hold of them."""
        grants = grants_of(self.others())
        self.nodes = self.hardware.measure(grants)
        return grants

    def wait(self, shares: Mapping[int, NodeShare]) -> dict[int, Grant] | None:
        """Wait until the job holds `shares`, which were planned for `nodes`, and return the grant for each.

        Returns None if the hardware has changed so that the job has to be planned again. It keeps its place then.
        """
        planned_nodes = {node.id for node in self.nodes}
        began = time.monotonic()
        self._unexplained_since = None

        room = self.try_to_start(shares, is_measured=True)
        reason = self.reason
        reason_since = began
        while room is None:
            now = time.monotonic()
            if now - began >= self.patience:
                raise InputError(f"The hardware is taken. {self.reason}")
            if self._said and self.reason != reason:
                reason = self.reason
                reason_since = now
            if now - reason_since >= QUIET_SECONDS:
                self.say(self.reason)
            if self._is_plan_outdated(planned_nodes):
                return None
            time.sleep(POLL_SECONDS)
            room = self.try_to_start(shares)

        self.end_wait()
        return room

    def try_to_start(self, shares: Mapping[int, NodeShare], is_measured: bool = False) -> dict[int, Grant] | None:
        """Take `shares` if it is this job's turn and they are free. Otherwise set `reason`, and return None."""
        if not self.ticket.number:
            self._post(number=1 + max((ticket.number for ticket in self.others()), default=0))
        candidates = frozenset[str]().union(*(node.devices for node in self.nodes))
        self._post(candidates=candidates, beat=self.ticket.beat + 1, grants=())

        others = self.others()
        ahead = self._waiting_ahead(others)
        if ahead:
            self.hardware.ask_for([])
            self._unexplained_since = None
            self.reason = self._explain(shares, others, ahead)
            return None

        if not is_measured:
            self.nodes = self.hardware.measure(grants_of(others))
        room = find_room(shares, self.nodes, grants_of(others))
        if isinstance(room, str):
            self._stay(shares, others, room)
            return None

        # Two jobs can get here at once. Each posts before it looks, so at least one sees the other and steps back.
        self._post(grants=tuple(room.values()), shortage=None)
        if self._has_collided(shares, room, others):
            self._post(grants=())
            self.reason = self._explain(shares, self.others(), ahead)
            return None
        self.hardware.ask_for([])
        return room

    def say(self, reason: str) -> None:
        """Show why the job waits: in the log when the reason changes and now and then, and in `rlhf status`."""
        if reason == self._said and time.monotonic() - self._said_at < REMINDER_SECONDS:
            return
        if not self._said:
            self.report.phase(WAITING, 1, "steps")
        self._said = reason
        self._said_at = time.monotonic()
        self.report.emit("waiting", text=reason)

    def end_wait(self) -> None:
        """End the phase of waiting, if one was shown."""
        if self._said:
            self._said = ""
            self.report.advance()
            self.report.note("Its turn has come.")

    def leave(self) -> None:
        """Give up the place in the queue, or the hardware."""
        self.hardware.board.remove(self.ticket)
        self.hardware.ask_for([])

    def _post(self, **changes: Any) -> None:
        self.ticket = self.ticket.model_copy(update=changes)
        self.hardware.board.post(self.ticket)

    def _waiting_ahead(self, others: Sequence[Ticket]) -> list[Ticket]:
        """List the jobs that came earlier, and wait for something that this job would take."""
        ahead = []
        for other in others:
            if other.grants or _order(other) > _order(self.ticket) or self._is_suspended(other):
                continue
            if other.shortage == "memory" or other.candidates & self.ticket.candidates:
                ahead.append(other)
        return ahead

    def _is_suspended(self, other: Ticket) -> bool:
        """Go by this process's own clock, since the machines' clocks may differ."""
        now = time.monotonic()
        if other.id not in self._beats or self._beats[other.id][0] != other.beat:
            self._beats[other.id] = (other.beat, now)
        return now - self._beats[other.id][1] > SUSPENDED_SECONDS

    def _stay(self, shares: Mapping[int, NodeShare], others: Sequence[Ticket], shortage: Shortage) -> None:
        """Record that the job is first in the queue, and has no room."""
        self._post(shortage=shortage)
        self.hardware.ask_for(list(shares.values()) if shortage == "devices" else [])
        self.reason = self._explain(shares, others, ahead=[])

        if self._holders(others) or self._has_outsiders():
            self._unexplained_since = None
        elif self._unexplained_since is None:
            self._unexplained_since = time.monotonic()

    def _has_collided(self, shares: Mapping[int, NodeShare], room: Mapping[int, Grant], seen: Sequence[Ticket]) -> bool:
        """Return whether a job that has started since `seen` was read leaves no room for these grants."""
        grants = grants_of(self.others())
        if set(grants) <= set(grants_of(seen)) and len(grants) <= len(grants_of(seen)):
            return False
        again = find_room(shares, self.nodes, grants)
        if isinstance(again, str):
            return True
        return any((again[index].node, again[index].gpus) != (own.node, own.gpus) for index, own in room.items())

    def _is_plan_outdated(self, planned_nodes: set[str]) -> bool:
        if not planned_nodes <= {node.id for node in self.nodes}:
            return True
        since = self._unexplained_since
        return since is not None and time.monotonic() - since >= RELEASE_SECONDS

    def _holders(self, others: Sequence[Ticket]) -> list[Ticket]:
        """List the jobs that hold something of the nodes or GPUs that this job could use."""
        ours = self.ticket.candidates | {node.id for node in self.nodes}
        return [other for other in others if any(ours & {grant.node, *grant.gpus} for grant in other.grants)]

    def _has_outsiders(self) -> bool:
        return any(node.outside_gpus or node.outside_cores for node in self.nodes)

    def _explain(self, shares: Mapping[int, NodeShare], others: Sequence[Ticket], ahead: Sequence[Ticket]) -> str:
        """Say what the job needs, who holds it, and where the job stands."""
        gpus = sum(share.gpus for share in shares.values())
        cores = sum(share.cores for share in shares.values())
        host_bytes = sum(share.host_bytes for share in shares.values())
        need = _amount(gpus, cores, host_bytes)
        if len(shares) > 1:
            need += f", on {len(shares)} nodes"
        sentences = [f"It needs {need}, and is number {len(ahead) + 1} in the queue."]

        holders = self._holders(others)
        for holder in holders[:NAMED_JOBS]:
            sentences.append(f"{holder.job} holds {_held_by(holder)}.")
        if len(holders) > NAMED_JOBS:
            sentences.append(f"{len(holders) - NAMED_JOBS} more jobs hold the rest.")

        if self._has_outsiders():
            outside_gpus = sum(len(node.outside_gpus) for node in self.nodes)
            outside_cores = sum(node.outside_cores for node in self.nodes)
            sentences.append(f"Other programs on the Ray cluster hold {_amount(outside_gpus, outside_cores, 0)}.")
        elif not holders and not ahead:
            sentences.append("No job holds them, but other programs have yet to free the memory.")
        if ahead:
            sentences.append(f"The next to start is {ahead[0].job}.")
        return " ".join(sentences)


def _order(ticket: Ticket) -> tuple[int, str]:
    """Jobs that arrive at the same moment can draw the same number."""
    return ticket.number, ticket.id


def _held_by(ticket: Ticket) -> str:
    gpus = sum(len(grant.gpus) for grant in ticket.grants)
    cores = sum(grant.cores for grant in ticket.grants)
    return _amount(gpus, cores, sum(grant.host_bytes for grant in ticket.grants))


def _amount(gpus: int, cores: float, host_bytes: int) -> str:
    """Write an amount of hardware, such as `8 GPUs and 96.0 GiB of host memory`."""
    parts = []
    for count, unit in ((gpus, "GPU"), (cores, "CPU")):
        if count == 1:
            parts.append(f"1 {unit}")
        elif count:
            parts.append(f"{count:g} {unit}s")
    if host_bytes:
        parts.append(f"{size_text(host_bytes)} of host memory")
    return " and ".join(parts)
