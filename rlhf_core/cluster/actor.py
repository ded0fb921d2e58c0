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
from .traces import Trace
from .variables import apply_variables


class Failure:
    """An exception in a worker, as plain data. Libraries' exceptions often cannot be unpickled on the driver."""

    def __init__(self, error: Exception) -> None:
        self.ours = error if isinstance(error, RlhfError) else None
        self.summary = first_line(error)
        self.traceback = "".join(traceback.format_exception(error))


class WorkerActor:
    def __init__(self, environment: Mapping[str, str], trace_folder: str) -> None:
        # Set before torch is imported, which reads several of them once.
        apply_variables(environment)
        self.worker: Any = None
        self.trace = Trace(Path(trace_folder), os.getpid())
        self.stacks = self.trace.open_for_writing()
        heartbeat.listeners.append(self.trace.beat)
        # These write to a file that outlives the process, and work while the interpreter is stuck in native code.
        faulthandler.enable(self.stacks)
        faulthandler.register(signals.DUMP_STACKS, self.stacks)
        # On notice a worker lives on. The driver hears of it, has the state saved, and then ends the worker.
        signals.handle(signals.NOTICES, lambda number, _: self.trace.leave(notice=signal.Signals(number).name))
        signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.NOTICES)

    def pid(self) -> int:
        return os.getpid()

    def preload(self, module: str) -> None:
        self.trace.beat("importing")
        import_quickly(module)

    def run(self, target: str, *args: Any) -> Any:
        """Call `module:function`, or a method of the worker. The result of `module:Class` becomes the worker."""
        try:
            self.trace.beat(target.rpartition(":")[2])
            callee = pkgutil.resolve_name(target) if ":" in target else getattr(self.worker, target)
            if isinstance(callee, type) and self.worker is not None:
                self.worker = None  # so that the old model and the new are never in memory together
                gc.collect()
            result = callee(*args)
            if isinstance(callee, type):
                self.worker, result = result, None
            return result
        except Exception as error:
            return Failure(error)
        finally:
            self.trace.beat(Trace.IDLE)

    def run_for_peer(self, target: str, *args: Any) -> Any:
        """Run a call from another worker. That one may be stuck in a collective, so a failure goes to the monitor."""
        result = self.run(target, *args)
        if isinstance(result, Failure):
            self.trace.leave(failure=(result.summary, result.traceback))
        return result
