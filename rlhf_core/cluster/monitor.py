"""The monitor of one node. It is a process of its own, so that it still has the history when a worker is gone."""

import shutil
import threading
import time
from collections import defaultdict, deque
from contextlib import suppress
from pathlib import Path

import psutil

from ..diagnostics.observations import NodeView, ProcessView
from ..runtime import signals
from ..runtime.host_memory import host_memory, oom_kills
from ..runtime.processes import descendants, is_running
from .traces import Trace

SAMPLE_SECONDS = 0.2
HISTORY_SECONDS = 300
COMPILERS = {"cc1", "cc1plus", "as", "ld", "nvcc", "cicc", "ptxas", "ninja"}


def _private_bytes(process: psutil.Process) -> int:
    """Return a process's resident memory that no file backs, and that the kernel therefore cannot drop."""
    try:
        info = process.memory_info()
    except psutil.Error:
        return 0
    return info.rss - getattr(info, "shared", 0)


class Monitor:
    def __init__(self, address: str, trace_folder: str, driver_pid: int | None) -> None:
        self.address, self.folder, self.driver_pid = address, Path(trace_folder), driver_pid
        signals.handle(signals.NOTICES, lambda *_: None)  # a stage that saves on notice is watched to its end
        self.kills_before = oom_kills()
        self.workers: dict[int, psutil.Process] = {}
        self.children: dict[int, list[psutil.Process]] = {}
        self.others: list[psutil.Process] = []
        self.held: dict[int, int] = {}
        self.died_at: dict[int, float] = {}
        self.compiling: dict[int, dict[int, float]] = {}
        self.history: deque[tuple[float, int]] = deque(maxlen=HISTORY_SECONDS)
        self.peak = self.limit = 0
        self.lock = threading.Lock()
        threading.Thread(target=self._sample_for_ever, daemon=True).start()

    def watch(self, pid: int) -> None:
        with self.lock, suppress(psutil.NoSuchProcess):
            self.workers[pid] = psutil.Process(pid)

    def _sample_for_ever(self) -> None:
        while True:
            self._sample()
            time.sleep(SAMPLE_SECONDS)

    def _find_relatives(self) -> None:
        """Find the descendants of the workers and the driver. It takes one pass, since a small machine feels each."""
        children_of = defaultdict(list)
        for process in psutil.process_iter(["ppid"]):
            children_of[process.info["ppid"]].append(process)

        def below(pid: int) -> list[psutil.Process]:
            """List a process's descendants, leaving out workers and theirs."""
            own = [child for child in children_of[pid] if child.pid not in self.workers]
            return [*own, *(process for child in own for process in below(child.pid))]

        self.children = {pid: below(pid) for pid in self.workers if pid not in self.died_at}
        for pid, children in self.children.items():
            for child in children:
                with suppress(psutil.Error):
                    if child.name() in COMPILERS:
                        self.compiling.setdefault(pid, {})[child.pid] = sum(child.cpu_times()[:2])
        with suppress(psutil.NoSuchProcess):
            self.others = [psutil.Process(self.driver_pid), *below(self.driver_pid)] if self.driver_pid else []

    def _sample(self) -> None:
        with self.lock:
            now = time.time()
            self.limit, available = host_memory()
            used = self.limit - available
            # One entry a second, which keeps that second's highest value.
            if self.history and now - self.history[-1][0] < 1:
                self.history[-1] = (self.history[-1][0], max(self.history[-1][1], used))
            else:
                self.history.append((now, used))
                self._find_relatives()
            total = sum(_private_bytes(process) for process in self.others if process.pid not in self.workers)
            for pid, process in self.workers.items():
                if not is_running(process):
                    self.died_at.setdefault(pid, now)
                elif size := sum(map(_private_bytes, [process, *self.children.get(pid, [])])):
                    self.held[pid] = size
                    total += size
            self.peak = max(self.peak, total)

    def _state(self, pid: int) -> str:
        with suppress(psutil.NoSuchProcess):
            if pid not in self.died_at:
                return "stopped" if self.workers[pid].status() == psutil.STATUS_STOPPED else "running"
        return "dead"

    def view(self, dump_stacks: bool = False) -> NodeView:
        if dump_stacks:
            for process in self.workers.values():
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signals.DUMP_STACKS)
            time.sleep(1)
        self._sample()
        with self.lock:
            processes = {}
            for pid in self.workers:
                trace, state = Trace(self.folder, pid), self._state(pid)
                processes[pid] = ProcessView(
                    state,
                    *trace.heartbeat(),
                    self.held.get(pid, 0),
                    self.died_at.get(pid),
                    sum(self.compiling.get(pid, {}).values()),
                    trace.stacks() if dump_stacks or state == "dead" else "",
                    **trace.news(),
                )
            kills = {source: count - self.kills_before.get(source, 0) for source, count in oom_kills().items()}
            return NodeView(self.address, time.time(), self.limit, list(self.history), self.peak, kills, processes)

    def end_workers(self) -> None:
        """Kill the workers and their children, and delete their traces. A stuck worker ignores Ray's request to end."""
        for process in self.workers.values():
            if is_running(process):
                for member in [*descendants(process.pid), process]:
                    with suppress(psutil.NoSuchProcess):
                        member.kill()
        shutil.rmtree(self.folder, ignore_errors=True)
