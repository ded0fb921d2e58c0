"""Running one stage through DVC, which decides whether it has to run."""

import json
import math
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import psutil

from ..config.files import load_settings
from ..diagnostics.diagnosis import StageFailure
from ..diagnostics.failures import begin_run, record_lost_driver
from ..errors import InputError, RunError, error_for
from ..runtime import stops
from ..runtime.events import Event
from ..runtime.processes import descendants, end_processes, ending_with_us
from ..stages.handover import forget_recorded
from ..storage.journal import Journal
from .graph import locked_outputs, open_repository
from .weight_links import share_weights

#: Tells a stage that a flow shows its progress, and which stages that flow will run after it.
PLANNED_STAGES = "RLHF_PLANNED_STAGES"
#: Time for a stage to stop its workers.
GRACE_SECONDS = 20


class CommandFailed(RunError):
    """The command of a stage that the user added has exited with an error."""

    stage: str
    status: int
    last_line: str


def _command_failure(stage: str, said: str, message: str) -> CommandFailed | None:
    output, _, reason = said.rpartition("ERROR: failed to reproduce")
    if not (found := re.search(r"failed to run: .*exited with (\d+)\s*$", reason, re.DOTALL)):
        return None
    error = CommandFailed(message)
    error.stage, error.status = stage, int(found[1])
    lines = output.rpartition("\n> ")[2].strip().splitlines()[1:]  # after DVC's echo of the command
    error.last_line = "".join(lines[-1:])[:300]
    return error


def _dvc(*arguments: str) -> list[str]:
    return [sys.executable, "-P", "-m", "dvc", "--wait-for-lock", *arguments]


def _is_unchanged(root: Path, stage: str) -> bool:
    """Whether the stage is up to date, without the second that starting `dvc repro` takes. Errors are left to that."""
    from dvc.repo import lock_repo

    with suppress(InputError), open_repository(root) as repository, lock_repo(repository):
        return not repository.stage.load_one("dvc.yaml", stage).changed()
    return False


class _Follower:
    """Reads a stage's events as it writes them."""

    def __init__(self, journal: Journal, listener: Callable[[Event], None]) -> None:
        self.journal, self.listener = journal, listener
        self.events: list[Event] = []
        self._position = 0

    def until_end_of(self, process: subprocess.Popen[bytes], seconds: float = math.inf) -> None:
        deadline, has_ended = time.monotonic() + seconds, False
        while not has_ended and time.monotonic() < deadline:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
            has_ended = process.returncode is not None
            with self.journal.events.open("rb") as file:
                file.seek(self._position)
                while (line := file.readline()).endswith(b"\n"):
                    self._position += len(line)
                    self.events.append(json.loads(line))
                    self.listener(self.events[-1])


def _stop_and_save(process: subprocess.Popen[bytes], follower: _Follower, number: int, seconds: float) -> None:
    """Pass a signal on to the stage alone, and wait while it saves. DVC then ends by itself."""
    progress = follower.journal.progress()
    if progress.get("state") != "running":
        return

    def send(number: int) -> None:
        with suppress(ProcessLookupError):
            os.kill(progress["start"]["pid"], number)

    with stops.ignoring_signals(on_ctrl_c=lambda: send(signal.SIGINT)):
        send(number)
        with suppress(Exception):  # the terminal or the Prefect server that shows the events may be gone
            follower.until_end_of(process, seconds)
        follower.journal.wait_until_idle(seconds)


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
    grace = load_settings(root).cluster.stop_grace_seconds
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
    follower = _Follower(journal, listener)
    events = follower.events
    try:
        with ending_with_us([-process.pid]):
            follower.until_end_of(process)
    except BaseException as error:
        # Inside a flow, Prefect raises an exception of its own for SIGTERM.
        number = signal.SIGTERM
        if isinstance(error, KeyboardInterrupt):
            number = signal.Signals(stops.state.received or signal.SIGINT)
        _stop_and_save(process, follower, number, grace + GRACE_SECONDS)
        raise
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
        forget_recorded(root)
        share_weights(root)
        return "ran" if events or "Running stage" in said else "restored" if "is cached" in said else "unchanged"
    if events and events[-1]["kind"] == "end" and process.returncode > 0 and events[-1]["exit_code"]:
        raise error_for(events[-1]["exit_code"])(events[-1]["message"])
    if events and (events[-1]["kind"] != "end" or process.returncode < 0):
        found = record_lost_driver(journal, dvc_signal=max(0, -process.returncode))
        listener({"kind": "diagnosis", "diagnosis": found.to_json()})
        raise StageFailure(found)
    reason = f"it exited with {process.returncode}"
    if "ERROR" in said:
        reason = " ".join(said[said.rfind("ERROR") :].split())
    message = f"DVC could not run {stage}: {reason}"
    raise _command_failure(stage, said, message) or error_for(2 if "does not exist" in reason else 1)(message)
