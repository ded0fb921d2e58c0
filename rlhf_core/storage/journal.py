"""What a workspace keeps under `.rlhf` about its runs: the locks, and each stage's events and logs."""

import fcntl
import json
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Any

import psutil

from ..errors import InputError, require_format
from ..runtime.events import Event
from ..runtime.host_memory import oom_kills
from ..runtime.processes import is_running

FOLDER = ".rlhf"
FORMAT = 1


class BusyError(InputError):
    """Another process holds the workspace."""


def _lock_file(root: Path, name: str) -> Path:
    return root / FOLDER / f"{name}.lock"


@contextmanager
def workspace_lock(root: Path, name: str, wait: float = 0.0) -> Iterator[None]:
    """Hold the lock `name`, or raise `BusyError` after `wait` seconds. The kernel frees it if its holder dies."""
    (root / FOLDER).mkdir(exist_ok=True)
    deadline = time.monotonic() + wait
    with _lock_file(root, name).open("w") as file:
        while True:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            except BlockingIOError:
                if time.monotonic() >= deadline:
                    raise BusyError(f"Another {name} is under way in {root}. `rlhf status` shows it.") from None
                time.sleep(0.1)
        yield


def is_locked(root: Path, name: str) -> bool:
    """Return whether some process holds the lock `name`."""
    try:
        with _lock_file(root, name).open() as file:
            # A shared lock, so that two processes that ask at once do not take each other for the holder.
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


class Journal:
    """The events and logs of a stage's latest run. The stage writes them, and other processes follow them."""

    def __init__(self, root: Path, stage: str) -> None:
        self.root = root
        self.stage = stage
        self.folder = root / FOLDER / "stages" / stage
        self.events = self.folder / "events.jsonl"
        self.log = self.folder / "stage.log"
        self.dvc_log = self.folder / "dvc.log"

    def exclusive(self) -> AbstractContextManager[None]:
        """Take the workspace's one stage lock. It waits, since a stage whose DVC was killed needs a moment to stop."""
        return workspace_lock(self.root, "stage", wait=10)

    def wait_until_idle(self, seconds: float) -> None:
        """Wait until no stage runs in the workspace, but for no longer than `seconds`."""
        with suppress(BusyError), workspace_lock(self.root, "stage", seconds):
            pass

    def begin(self) -> None:
        """Clear the events, for a new run of the stage."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self.events.write_bytes(b"")

    def append(self, event: Event) -> None:
        """Add an event. If it cannot be written, as on a full disk, it is dropped."""
        with suppress(OSError), self.events.open("a", encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")

    def read(self) -> list[Event]:
        """Return the events of the latest run."""
        if not self.events.exists():
            return []
        # What follows the last newline is an event that is still being written.
        complete_lines = self.events.read_bytes().split(b"\n")[:-1]
        return [json.loads(line) for line in complete_lines]

    def progress(self) -> dict[str, Any]:
        """Summarise how far the latest run got. The result is empty if the stage has not started.

        Its `state` is running, finished, failed, interrupted, or lost if the process died without a last event.
        """
        progress: dict[str, Any] = {}
        phase: Event = {}
        for event in self.read():
            match event["kind"]:
                case "start":
                    require_format(self.events, event.get("format"), FORMAT)
                    progress = {"state": "running", "start": event, "phase": "starting", "step": 0, "workers": []}
                case "phase":
                    phase = event
                    progress["phase"] = event["name"]
                    progress["step"] = event["done"]
                    progress["total"] = event["total"]
                    progress["eta_seconds"] = None
                    progress["activity"] = None
                case "advance":
                    progress["step"] = event["done"]
                    progress["eta_seconds"] = _seconds_left(phase, event)
                case "activity":
                    progress["activity"] = event["name"]
                case "workers":
                    progress["workers"] = event["workers"]
                case "end":
                    progress["state"] = event["outcome"]

        if progress.get("state") == "running" and not _is_alive(progress["start"]):
            progress["state"] = "lost"
        return progress


def _seconds_left(phase: Event, advance: Event) -> int:
    """Estimate how long the rest of a phase will take, at its pace so far."""
    steps_taken = max(1, advance["done"] - phase["done"])
    seconds_per_step = (advance["time"] - phase["time"]) / steps_taken
    return round(seconds_per_step * (phase["total"] - advance["done"]))


def start_details() -> dict[str, Any]:
    """Return the fields of a stage's first event: its process, and the kernel's out-of-memory kills so far."""
    process = psutil.Process()
    return {"format": FORMAT, "pid": process.pid, "created": process.create_time(), "oom_kills": oom_kills()}


def _is_alive(start: Event) -> bool:
    """Return whether the process of a `start` event still runs. Its creation time tells it from a reuse of its id."""
    try:
        process = psutil.Process(start["pid"])
        return is_running(process) and abs(process.create_time() - start["created"]) < 5
    except psutil.NoSuchProcess:
        return False
