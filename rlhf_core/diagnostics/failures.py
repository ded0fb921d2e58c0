"""The workspace's last failure, which `rlhf explain` shows."""

import json
import signal
import time
import traceback
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ..errors import RlhfError, RunError, first_line, require_format
from ..runtime.events import Reporter
from ..runtime.host_memory import oom_kills
from ..storage.journal import FOLDER, Journal
from .diagnosis import Cause, Diagnosis, StageFailure, make, with_disk_remedy

FAILURE_FILE = f"{FOLDER}/failure.json"
FORMAT = 1
#: Marks the event in which a stage that ends early says whether it has saved.
LAST_SAVE = "last save"


def read_failure(root: Path) -> Diagnosis | None:
    try:
        stored = json.loads((root / FAILURE_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    require_format(root / FAILURE_FILE, stored["format"], FORMAT)
    return Diagnosis(**stored["diagnosis"])


def write_failure(root: Path, found: Diagnosis) -> None:
    """Write over the last failure in place, so that it works on a full disk."""
    path = root / FAILURE_FILE
    with suppress(OSError), path.open("r+b" if path.exists() else "wb") as file:
        file.write(json.dumps({"format": FORMAT, "diagnosis": found.to_json()}).encode().ljust(path.stat().st_size))


def mark_recovered(root: Path, stage: str) -> None:
    """Note in the last failure, if it is this stage's, that the stage has since finished."""
    if (found := read_failure(root)) and found.stage == stage:
        write_failure(root, replace(found, recovered=True))


def begin_run(journal: Journal) -> None:
    """Start a stage's journal anew, and set aside the disk space that a diagnosis will need."""
    notice_lost_driver(journal)
    journal.begin()
    if not (journal.root / FAILURE_FILE).exists():
        (journal.root / FAILURE_FILE).write_bytes(b" " * 2**14)


def record_failure(journal: Journal, found: Diagnosis) -> Diagnosis:
    """Add the stage's phase and step to a diagnosis, and store it as the last failure."""
    progress = journal.progress()
    found = replace(found, stage=journal.stage, phase=progress.get("phase"), step=progress.get("step"))
    if activity := progress.get("activity"):
        found = replace(found, evidence=[f"The stage was at: {found.phase}: {activity}", *found.evidence])
    write_failure(journal.root, found)
    return found


def record_error(error: Exception, journal: Journal, report: Reporter) -> RlhfError:
    """Record for `rlhf explain` why the stage failed, unless that is done, and return the error to show."""
    if isinstance(error, StageFailure):
        return error
    evidence = _about_the_last_save(journal)
    if isinstance(error, RlhfError):
        summary = str(error)
    else:
        summary = f"The stage failed: {first_line(error)}"
        evidence.append("".join(traceback.format_exception(error)[-3:]).strip())
    found = record_failure(journal, with_disk_remedy(make("error", summary, evidence, role="driver")))
    if isinstance(error, RunError) or not isinstance(error, RlhfError):  # a refusal needs no report of its own
        report.emit("diagnosis", diagnosis=found.to_json())
    return error if isinstance(error, RlhfError) else StageFailure(found)


def _about_the_last_save(journal: Journal) -> list[str]:
    return [event["text"] for event in journal.read() if event.get("about") == LAST_SAVE][-1:]


def record_stop(journal: Journal, number: int | None) -> None:
    """Record that a signal has stopped the stage, with all that the stage said about its last save."""
    name = signal.Signals(number or signal.SIGINT).name
    how = "Ctrl-C (SIGINT)" if name == "SIGINT" else name
    evidence = _about_the_last_save(journal)
    record_failure(journal, make("stopped", f"The stage was stopped by {how}.", evidence, role="driver", signal=name))


def notice_lost_driver(journal: Journal) -> None:
    if journal.progress().get("state") == "lost":
        record_lost_driver(journal)


def record_lost_driver(journal: Journal, dvc_signal: int | None = 0) -> Diagnosis:
    """Diagnose and record the silent end of the stage's own process, or of DVC above it. None is an unknown signal."""
    start = journal.progress()["start"]
    log = journal.log.read_text(errors="replace") if journal.log.exists() else ""
    crash = log.partition("Fatal Python error: ")[2]
    kills = {name: count - start["oom_kills"].get(name, 0) for name, count in oom_kills().items()}
    evidence = [f"Kernel kills for memory since the stage began: {kills or 'this machine has no counter'}"]
    if dvc_signal is None:
        found = make("killed", "DVC was ended by a signal, and the stage stopped with it.", [], role="dvc")
    elif dvc_signal:
        name = signal.Signals(dvc_signal).name
        found = make("killed", f"DVC was ended by {name}.", evidence, role="dvc", signal=name)
    elif crash:
        found = make("crashed", "The driver crashed.", [crash[:1000]], role="driver")
    else:
        cause: Cause = "host_oom" if kills.get("cgroup", 0) > 0 else "killed"
        summary = f"The driver (pid {start['pid']}) ended with no last word, as on SIGKILL or a loss of power."
        found = make(cause, summary, evidence, role="driver", signal="SIGKILL", confidence="likely")
    found = record_failure(journal, found)
    journal.append({"kind": "end", "time": time.time(), "outcome": "failed", "exit_code": 1, "message": str(found)})
    return found
