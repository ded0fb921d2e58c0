"""The host's share of this machine, and its entries in the machine's queue of jobs.

A host does not end, so no job may wait for it. It posts the GPUs that it keeps, and jobs are planned for the rest. Only
to load a model does it queue as a job does.
"""

import uuid
from collections.abc import Sequence
from dataclasses import replace

from ..cluster.turns import Turn
from ..config.hardware import NodeSpec
from ..errors import DoesNotFitError
from ..planner.occupancy import NodeShare, NodeState, grants_of, idle_specs, left_by_hosts, measure_this_machine
from ..runtime.events import Reporter
from ..runtime.tickets import Board, FolderBoard, Grant, Ticket

#: The UUIDs of an engine's GPUs. It has none on a CPU.
Gpus = tuple[str, ...]


class _Machine:
    """This machine as a `Turn` sees it: the GPUs that hosts have left, or else `only` some."""

    def __init__(self, board: Board, usable_gpus: int, only: Gpus = ()) -> None:
        self.board = board
        self.usable_gpus = usable_gpus
        self.only = only

    def measure(self, grants: Sequence[Grant]) -> list[NodeState]:
        """Measure the machine."""
        node = measure_this_machine(self.usable_gpus)
        if self.only:
            node = replace(node, gpus={gpu: node.gpus[gpu] for gpu in self.only})
        return [left_by_hosts(node, self.board.tickets())]

    def ask_for(self, shares: Sequence[NodeShare]) -> None:
        """Do nothing, because a machine cannot grow."""


class Devices:
    """Finds room for a host's engines. `job` names the host to other jobs."""

    def __init__(self, job: str, usable_gpus: int, report: Reporter) -> None:
        self.job = job
        self.usable_gpus = usable_gpus
        self.report = report
        self.board = FolderBoard()
        self._ticket = Ticket(id=uuid.uuid4().hex, job=job)
        self._turn: Turn | None = None

    def idle_node(self) -> NodeSpec:
        """Describe what the machine offers a host once the jobs that run now have ended. It gets the emptiest GPUs."""
        grants = grants_of(self.board.tickets())
        (node,) = _Machine(self.board, self.usable_gpus).measure(grants)
        (spec,) = idle_specs([node], grants)
        most_free = max([spec.available_gpu_memory or 0, *node.gpus.values()])
        return spec.model_copy(update={"available_gpu_memory": most_free or None})

    def wait_for(self, needs: NodeShare) -> Gpus:
        """Wait in the queue until there is room for the first engine. The room is held until `end_turn`."""
        self._turn = self._new_turn()
        room = self._turn.wait({0: needs})
        if room is None:
            raise DoesNotFitError(f"The model has no room. {self._turn.reason}")
        return room[0].gpus

    def take_beside(self, needs: NodeShare, own: Gpus) -> Gpus | None:
        """Take room for a second engine if there is some now, on the host's own GPUs if possible.

        The room is held until `end_turn`. A job that starts meanwhile is planned as if it were free, and waits.
        """
        for only in dict.fromkeys([own, ()]):
            self._turn = self._new_turn(only)
            room = self._turn.try_to_start({0: needs}, is_measured=True)
            if room:
                return room[0].gpus
            self.end_turn()
        return None

    def keep(self, gpus: Gpus, needs: NodeShare) -> None:
        """Tell other jobs that the host stays on these GPUs, and on no others."""
        kept = dict.fromkeys(gpus, needs.gpu_bytes)
        self.board.post(self._ticket.model_copy(update={"kept_gpus": kept}))

    def end_turn(self) -> None:
        """Leave the queue."""
        if self._turn:
            self._turn.leave()
            self._turn = None

    def close(self) -> None:
        """Give everything back."""
        self.end_turn()
        self.board.remove(self._ticket)

    def _new_turn(self, only: Gpus = ()) -> Turn:
        turn = Turn(_Machine(self.board, self.usable_gpus, only), self.job, self.report)
        turn.measure()
        return turn
