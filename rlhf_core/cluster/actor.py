"""The one Ray actor class. It holds a worker, which is a plain object that knows nothing of Ray."""

import faulthandler
import gc
import os
import pkgutil
import signal
import traceback
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import RlhfError, first_line
from ..runtime import heartbeat, signals
from ..runtime.process_setup import import_quickly
from .traces import TraceFiles
from .variables import apply_variables


class WorkerFailure:
    """An exception in a worker, as plain data. Libraries' exceptions often cannot be unpickled on the driver."""

    def __init__(self, error: Exception) -> None:
        #: The exception itself if it is one of ours, whose message already names the cause.
        self.rlhf_error = error if isinstance(error, RlhfError) else None
        self.summary = first_line(error)
        self.traceback = "".join(traceback.format_exception(error))


class WorkerActor:
    """One worker process. It runs the driver's calls, and leaves a heartbeat and stack traces for the monitor."""

    def __init__(self, environment: Mapping[str, str], trace_folder: str) -> None:
        # Set before torch is imported, which reads several of them once.
        apply_variables(environment)
        self.worker: Any = None

        self.trace = TraceFiles(Path(trace_folder), os.getpid())
        self.stacks = self.trace.open_for_writing()
        heartbeat.listeners.append(self.trace.beat)
        # These write to a file that outlives the process, and work while the interpreter is stuck in native code.
        faulthandler.enable(self.stacks)
        faulthandler.register(signals.DUMP_STACKS, self.stacks)

        # A worker survives a scheduler's signal. The driver hears of it, has the state saved, and then ends the worker.
        def record_notice(number: int, _: object) -> None:
            self.trace.add_news(notice=signal.Signals(number).name)

        signals.handle(signals.NOTICES, record_notice)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.NOTICES)

    def pid(self) -> int:
        """Return the id of this process."""
        return os.getpid()

    def preload(self, module: str) -> None:
        """Import a slow module ahead of the first call that needs it."""
        self.trace.beat("importing")
        import_quickly(module)

    def run(self, target: str, *args: Any) -> Any:
        """Run one call, and return its result or a `WorkerFailure`.

        `target` is the name of one of the worker's methods, a `module:function`, or a `module:Class`. An instance of
        the class replaces the worker.
        """
        try:
            self.trace.beat(target.rpartition(":")[2])
            callee = self._resolve(target)
            if isinstance(callee, type):
                self._replace_worker(callee, args)
                return None
            return callee(*args)
        except Exception as error:
            return WorkerFailure(error)
        finally:
            self.trace.beat(TraceFiles.IDLE)

    def run_for_peer(self, target: str, *args: Any) -> Any:
        """Run a call from another worker. That one may be stuck in a collective, so a failure goes to the monitor."""
        result = self.run(target, *args)
        if isinstance(result, WorkerFailure):
            self.trace.add_news(failure=(result.summary, result.traceback))
        return result

    def _resolve(self, target: str) -> Any:
        if ":" in target:
            return pkgutil.resolve_name(target)
        return getattr(self.worker, target)

    def _replace_worker(self, worker_class: type, args: tuple[Any, ...]) -> None:
        if self.worker is not None:
            self.worker = None  # so that the old model and the new are never in memory together
            gc.collect()
            gc.freeze()  # what is left belongs to the libraries, and later collections need not walk it
        self.worker = worker_class(*args)
