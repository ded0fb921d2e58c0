"""Stores the workspace's last failure, which `rlhf explain` shows, and diagnoses failures of the driver itself."""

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
from .diagnosis import Cause, Diagnosis, StageFailure, make_diagnosis, with_disk_remedy

FAILURE_FILE = f"{FOLDER}/failure.json"
FORMAT = 1
#: The size of the blank file that holds room on the disk for a diagnosis.
RESERVED_BYTES = 2**14
#: Marks the event in which a stage that ends early says whether it has saved.
LAST_SAVE = "last save"


def read_failure(root: Path) -> Diagnosis | None:
    """Return the diagnosis of the workspace's last failure, or None if there has been none."""
    try:
        stored = json.loads((root / FAILURE_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    require_format(root / FAILURE_FILE, stored["format"], FORMAT)
    return Diagnosis(**stored["diagnosis"])


def write_failure(root: Path, diagnosis: Diagnosis) -> None:
    """Store a diagnosis as the last failure. The file is overwritten in place, so that this works on a full disk."""
    path = root / FAILURE_FILE
    content = json.dumps({"format": FORMAT, "diagnosis": diagnosis.to_json()}).encode()
    with suppress(OSError):
        mode = "r+b" if path.exists() else "wb"
        with path.open(mode) as file:
            file.write(content.ljust(path.stat().st_size))  # spaces cover the rest of what was there


def mark_recovered(root: Path, stage: str) -> None:
    """Note in the last failure, if it is this stage's, that the stage has since finished."""
    diagnosis = read_failure(root)
    if diagnosis and diagnosis.stage == stage:
        write_failure(root, replace(diagnosis, recovered=True))


def begin_run(journal: Journal) -> None:
    """Start a stage's journal anew, and set aside the disk space that a diagnosis will need."""
    notice_lost_driver(journal)
    journal.begin()
    path = journal.root / FAILURE_FILE
    if not path.exists():
        path.write_bytes(b" " * RESERVED_BYTES)


def record_failure(journal: Journal, diagnosis: Diagnosis) -> Diagnosis:
    """Add the stage's phase and step to a diagnosis, store it as the last failure, and return it."""
    progress = journal.progress()
    phase = progress.get("phase")
    activity = progress.get("activity")

    evidence = diagnosis.evidence
    if activity:
        evidence = [f"The stage was at: {phase}: {activity}", *evidence]

    diagnosis = replace(diagnosis, stage=journal.stage, phase=phase, step=progress.get("step"), evidence=evidence)
    write_failure(journal.root, diagnosis)
    return diagnosis


def record_error(error: Exception, journal: Journal, report: Reporter) -> RlhfError:
    """Record an exception of the driver as the last failure, and return the error to show to the user."""
    if isinstance(error, StageFailure):  # it has been recorded already
        return error

    evidence = _last_save_evidence(journal)
    if isinstance(error, RlhfError):
        summary = str(error)
    else:
        summary = f"The stage failed: {first_line(error)}"
        last_frames = traceback.format_exception(error)[-3:]
        evidence.append("".join(last_frames).strip())

    diagnosis = with_disk_remedy(make_diagnosis("error", summary, evidence, role="driver"))
    diagnosis = record_failure(journal, diagnosis)

    is_refusal = isinstance(error, RlhfError) and not isinstance(error, RunError)
    if not is_refusal:  # a refusal needs no report of its own
        report.emit("diagnosis", diagnosis=diagnosis.to_json())

    if isinstance(error, RlhfError):
        return error
    return StageFailure(diagnosis)


def record_stop(journal: Journal, number: int | None) -> None:
    """Record that the signal with this number has stopped the stage. None stands for Ctrl-C."""
    name = signal.Signals(number or signal.SIGINT).name
    how = "Ctrl-C (SIGINT)" if name == "SIGINT" else name
    evidence = _last_save_evidence(journal)
    record_failure(
        journal, make_diagnosis("stopped", f"The stage was stopped by {how}.", evidence, role="driver", signal=name)
    )


def _last_save_evidence(journal: Journal) -> list[str]:
    """Return the last thing, if any, that the stage said about saving before it ended."""
    texts = [event["text"] for event in journal.read() if event.get("about") == LAST_SAVE]
    return texts[-1:]


def notice_lost_driver(journal: Journal) -> None:
    """Record a failure if the stage's last run ended without writing its end into the journal."""
    if journal.progress().get("state") == "lost":
        record_lost_driver(journal)


def record_lost_driver(journal: Journal, dvc_signal: int | None = 0) -> Diagnosis:
    """Diagnose and record the silent end of the stage's own process, or of DVC above it, and close the journal.

    `dvc_signal` is the number of the signal that ended DVC. It is 0 if none did, and None if an unknown one did.
    """
    diagnosis = record_failure(journal, _diagnose_lost_driver(journal, dvc_signal))
    journal.append({"kind": "end", "time": time.time(), "outcome": "failed", "exit_code": 1, "message": str(diagnosis)})
    return diagnosis


def _diagnose_lost_driver(journal: Journal, dvc_signal: int | None) -> Diagnosis:
    if dvc_signal is None:
        return make_diagnosis("killed", "DVC was ended by a signal, and the stage stopped with it.", [], role="dvc")

    start = journal.progress()["start"]
    new_kills = {source: count - start["oom_kills"].get(source, 0) for source, count in oom_kills().items()}
    evidence = [f"Kernel kills for memory since the stage began: {new_kills or 'this machine has no counter'}"]
    if dvc_signal:
        name = signal.Signals(dvc_signal).name
        return make_diagnosis("killed", f"DVC was ended by {name}.", evidence, role="dvc", signal=name)

    log = journal.log.read_text(errors="replace") if journal.log.exists() else ""
    crash_report = log.partition("Fatal Python error: ")[2]
    if crash_report:
        return make_diagnosis("crashed", "The driver crashed.", [crash_report[:1000]], role="driver")

    cause: Cause = "host_oom" if new_kills.get("cgroup", 0) > 0 else "killed"
    summary = f"The driver (pid {start['pid']}) ended with no last word, as on SIGKILL or a loss of power."
    return make_diagnosis(cause, summary, evidence, role="driver", signal="SIGKILL", confidence="likely")
