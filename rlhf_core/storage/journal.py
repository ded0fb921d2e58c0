"""What a workspace keeps under `.rlhf` about its runs: the locks, and each stage's events and log."""

import fcntl
import json
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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


@contextmanager
def workspace_lock(root: Path, name: str, wait: float = 0.0) -> Iterator[None]:
    """Hold the lock `name`, or raise `BusyError` after `wait` seconds. The kernel frees it if its holder dies."""
    (root / FOLDER).mkdir(exist_ok=True)
    deadline = time.monotonic() + wait
    with (root / FOLDER / f"{name}.lock").open("w") as file:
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
    """Whether the lock `name` is held. Two processes that ask at once do not take each other for its holder."""
    try:
        with (root / FOLDER / f"{name}.lock").open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except FileNotFoundError:
        return False
    except BlockingIOError:
        return True
    return False


class Journal:
    def __init__(self, root: Path, stage: str) -> None:
        self.root, self.stage, self.folder = root, stage, root / FOLDER / "stages" / stage
        self.events, self.log = self.folder / "events.jsonl", self.folder / "stage.log"
        self.dvc_log = self.folder / "dvc.log"

    def exclusive(self) -> Any:
        """Take the workspace's one stage lock. It waits, since a stage whose DVC was killed needs a moment to stop."""
        return workspace_lock(self.root, "stage", wait=10)

    def wait_until_idle(self, seconds: float) -> None:
        with suppress(BusyError), workspace_lock(self.root, "stage", seconds):
            pass

    def begin(self) -> None:
        """Empty the record, for a new run of the stage."""
        self.folder.mkdir(parents=True, exist_ok=True)
        self.events.write_bytes(b"")

    def append(self, event: Event) -> None:
        with suppress(OSError), self.events.open("a", encoding="utf-8") as file:
            file.write(json.dumps(event) + "\n")

    def read(self) -> list[Event]:
        """The latest run's events."""
        return list(map(json.loads, self.events.read_bytes().split(b"\n")[:-1])) if self.events.exists() else []

    def progress(self) -> dict[str, Any]:
        """The latest run: its `state` (running, finished, failed, interrupted or lost), and how far it got."""
        state: dict[str, Any] = {}
        for event in self.read():
            match event["kind"]:
                case "start":
                    require_format(self.events, event.get("format"), FORMAT)
                    state = {"state": "running", "start": event, "phase": "starting", "step": 0, "workers": []}
                case "phase":
                    began = event
                    state |= {"phase": event["name"], "step": event["done"], "total": event["total"]}
                    state |= {"eta_seconds": None, "activity": None}
                case "advance":
                    pace = (event["time"] - began["time"]) / max(1, event["done"] - began["done"])
                    state |= {"step": event["done"], "eta_seconds": round(pace * (began["total"] - event["done"]))}
                case "activity":
                    state["activity"] = event["name"]
                case "workers":
                    state["workers"] = event["workers"]
                case "end":
                    state["state"] = event["outcome"]
        if state.get("state") == "running" and not _is_alive(state["start"]):
            state["state"] = "lost"
        return state


def start_details() -> dict[str, Any]:
    """Return the fields of a stage's first event: its process, and the kernel's out-of-memory kills so far."""
    process = psutil.Process()
    return {"format": FORMAT, "pid": process.pid, "created": process.create_time(), "oom_kills": oom_kills()}


def _is_alive(start: Event) -> bool:
    try:
        process = psutil.Process(start["pid"])
        return is_running(process) and abs(process.create_time() - start["created"]) < 5
    except psutil.NoSuchProcess:
        return False
