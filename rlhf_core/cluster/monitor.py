"""Watches the workers and the memory of one node.

The monitor is a separate process, so that it still has the history when a worker is gone.
"""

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
from .traces import TraceFiles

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
    """A Ray actor that samples its node in a thread, and gives the driver a `NodeView` on request."""

    def __init__(self, address: str, trace_folder: str, driver_pid: int | None) -> None:
        self.address = address
        self.folder = Path(trace_folder)
        self.driver_pid = driver_pid
        signals.handle(signals.NOTICES, lambda *_: None)  # a stage that saves after a signal is watched to its end
        self.kills_at_start = oom_kills()

        # These are all by the worker's pid.
        self.workers: dict[int, psutil.Process] = {}
        self.descendants_of: dict[int, list[psutil.Process]] = {}
        self.memory_bytes: dict[int, int] = {}
        self.died_at: dict[int, float] = {}
        #: The processor time of each compiler that the worker has run, by the compiler's pid.
        self.compiler_seconds: dict[int, dict[int, float]] = {}

        #: The driver and its descendants, if the driver runs a private Ray on this node.
        self.driver_processes: list[psutil.Process] = []
        #: The time and the bytes in use on the node, once a second.
        self.history: deque[tuple[float, int]] = deque(maxlen=HISTORY_SECONDS)
        self.peak_bytes = 0
        self.limit_bytes = 0

        self.lock = threading.Lock()
        threading.Thread(target=self._sample_for_ever, daemon=True).start()

    def watch(self, pid: int) -> None:
        """Start to watch a worker."""
        with self.lock, suppress(psutil.NoSuchProcess):
            self.workers[pid] = psutil.Process(pid)

    def view(self, dump_stacks: bool = False) -> NodeView:
        """Return the present state of the node and its workers. `dump_stacks` first has them write their stacks."""
        if dump_stacks:
            for process in self.workers.values():
                with suppress(psutil.NoSuchProcess):
                    process.send_signal(signals.DUMP_STACKS)
            time.sleep(1)

        self._sample()
        with self.lock:
            processes = {pid: self._view_worker(pid, dump_stacks) for pid in self.workers}
            new_kills = {scope: count - self.kills_at_start.get(scope, 0) for scope, count in oom_kills().items()}
            return NodeView(
                self.address, time.time(), self.limit_bytes, list(self.history), self.peak_bytes, new_kills, processes
            )

    def end_workers(self) -> None:
        """Kill the workers and their children, and delete their traces. A stuck worker ignores Ray's request to end."""
        for worker in self.workers.values():
            if not is_running(worker):
                continue
            for process in [*descendants(worker.pid), worker]:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def _view_worker(self, pid: int, with_stacks: bool) -> ProcessView:
        trace = TraceFiles(self.folder, pid)
        state = self._state(pid)
        beats, activity = trace.heartbeat()
        stacks = ""
        if with_stacks or state == "dead":
            stacks = trace.stacks()

        return ProcessView(
            state,
            beats,
            activity,
            memory_bytes=self.memory_bytes.get(pid, 0),
            died_at=self.died_at.get(pid),
            compiler_seconds=sum(self.compiler_seconds.get(pid, {}).values()),
            stacks=stacks,
            **trace.news(),
        )

    def _state(self, pid: int) -> str:
        if pid in self.died_at:
            return "dead"
        try:
            status = self.workers[pid].status()
        except psutil.NoSuchProcess:
            return "dead"

        if status == psutil.STATUS_STOPPED:
            return "stopped"
        return "running"

    def _sample_for_ever(self) -> None:
        while True:
            self._sample()
            time.sleep(SAMPLE_SECONDS)

    def _sample(self) -> None:
        """Record the memory in use on the node and in each worker, and notice workers that have died."""
        with self.lock:
            now = time.time()
            self.limit_bytes, available = host_memory()
            used = self.limit_bytes - available

            # The history has one entry a second, which keeps that second's highest value.
            if self.history and now - self.history[-1][0] < 1:
                second, highest = self.history[-1]
                self.history[-1] = (second, max(highest, used))
            else:
                self.history.append((now, used))
                self._find_descendants()

            total = sum(_private_bytes(process) for process in self.driver_processes if process.pid not in self.workers)
            for pid, worker in self.workers.items():
                if not is_running(worker):
                    self.died_at.setdefault(pid, now)
                    continue

                family = [worker, *self.descendants_of.get(pid, [])]
                size = sum(_private_bytes(process) for process in family)
                if size:
                    self.memory_bytes[pid] = size
                    total += size
            self.peak_bytes = max(self.peak_bytes, total)

    def _find_descendants(self) -> None:
        """Find the descendants of the workers and the driver, in one pass, since each pass slows a small machine."""
        children_of = defaultdict(list)
        for process in psutil.process_iter(["ppid"]):
            children_of[process.info["ppid"]].append(process)

        def below(pid: int) -> list[psutil.Process]:
            """List a process's descendants, leaving out workers and theirs."""
            children = [child for child in children_of[pid] if child.pid not in self.workers]
            processes = list(children)
            for child in children:
                processes += below(child.pid)
            return processes

        self.descendants_of = {pid: below(pid) for pid in self.workers if pid not in self.died_at}
        self._record_compiler_time()
        if self.driver_pid:
            with suppress(psutil.NoSuchProcess):
                self.driver_processes = [psutil.Process(self.driver_pid), *below(self.driver_pid)]

    def _record_compiler_time(self) -> None:
        for pid, processes in self.descendants_of.items():
            for process in processes:
                with suppress(psutil.Error):
                    if process.name() in COMPILERS:
                        times = process.cpu_times()
                        self.compiler_seconds.setdefault(pid, {})[process.pid] = times.user + times.system
