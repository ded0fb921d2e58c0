"""Running one stage through DVC, which decides whether it has to run."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from ..diagnostics.diagnosis import StageFailure
from ..diagnostics.failures import begin_run, record_lost_driver
from ..errors import InputError, error_for
from ..runtime.events import Event
from ..runtime.processes import descendants, end_processes, ending_with_us
from ..storage.journal import Journal
from .graph import locked_outputs, open_repository

#: Tells a stage that a flow shows its progress, and which stages that flow will run after it.
PLANNED_STAGES = "RLHF_PLANNED_STAGES"
#: Time for a stage to stop its workers.
GRACE_SECONDS = 20


def _dvc(*arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", "dvc", "--wait-for-lock", *arguments]


def _is_unchanged(root: Path, stage: str) -> bool:
    """Whether the stage is up to date, without the second that starting `dvc repro` takes. Errors are left to that."""
    from dvc.repo import lock_repo

    with suppress(InputError), open_repository(root) as repository, lock_repo(repository):
        return not repository.stage.load_one("dvc.yaml", stage).changed()
    return False


def _follow(process: subprocess.Popen[bytes], journal: Journal, listener: Callable[[Event], None]) -> list[Event]:
    events = []
    with journal.events.open("rb") as file:
        while True:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
            has_ended = process.returncode is not None
            while (line := file.readline()).endswith(b"\n"):
                events.append(json.loads(line))
                listener(events[-1])
            file.seek(-len(line), os.SEEK_CUR)
            if has_ended:
                return events


def _stop(process: subprocess.Popen[bytes]) -> None:
    """Interrupt DVC's process group, which holds the stage even if DVC is dead, and kill what is left after a while.

    Ray's processes block SIGINT, so they are still there for the stage to end its workers through.
    """
    family = [psutil.Process(process.pid), *descendants(process.pid)] if process.poll() is None else []
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGINT)
    end_processes(family, GRACE_SECONDS)
    process.wait()


def reproduce(root: Path, stage: str, planned: Sequence[str], listener: Callable[[Event], None]) -> str:
    """Run one stage through `dvc repro`, passing its events to `listener`. A failure puts the earlier outputs back.

    Returns `ran`, `restored` (from DVC's cache) or `unchanged`.
    """
    journal = Journal(root, stage)
    with journal.exclusive():
        begin_run(journal)
    if _is_unchanged(root, stage):
        return "unchanged"
    with journal.dvc_log.open("wb") as log:
        process = subprocess.Popen(
            _dvc("repro", "--single-item", stage),
            cwd=root,
            env={**os.environ, PLANNED_STAGES: ",".join(planned)},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
    try:
        with ending_with_us([-process.pid]):
            events = _follow(process, journal, listener)
    finally:
        if process.returncode != 0:
            _stop(process)
            journal.wait_until_idle(GRACE_SECONDS)
            # DVC deleted the outputs before it ran the stage. Its cache still has those that dvc.lock names.
            missing = [path for path in locked_outputs(root, stage) if not (root / path).exists()]
            if missing:
                subprocess.run(_dvc("checkout", "--allow-missing", *missing), cwd=root, capture_output=True)
    said = journal.dvc_log.read_text(errors="replace")
    if process.returncode == 0:
        return "ran" if events else "restored" if "is cached" in said else "unchanged"
    if events and events[-1]["kind"] == "end" and process.returncode > 0 and events[-1]["exit_code"]:
        raise error_for(events[-1]["exit_code"])(events[-1]["message"])
    if events and (events[-1]["kind"] != "end" or process.returncode < 0):
        found = record_lost_driver(journal, dvc_signal=max(0, -process.returncode))
        listener({"kind": "diagnosis", "diagnosis": found.to_json()})
        raise StageFailure(found)
    reason = f"it exited with {process.returncode}"
    if "ERROR" in said:
        reason = " ".join(said[said.rfind("ERROR") :].split())
    raise error_for(2 if "does not exist" in reason else 1)(f"DVC could not run {stage}: {reason}")
