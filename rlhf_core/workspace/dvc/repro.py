"""Running one stage through DVC, which decides whether it has to run."""

import json
import os
import re
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ...config.files import load_settings
from ...diagnostics.diagnosis import StageFailure
from ...diagnostics.failures import begin_run, record_lost_driver
from ...errors import InputError, RunError, error_for
from ...runner.outputs import forget_recorded
from ...runtime import signals
from ...runtime.events import Event
from ...storage.journal import Journal
from .keeper import GRACE_SECONDS, restore_outputs, start_keeper
from .repository import open_repository
from .weight_links import share_weights

#: Tells a stage that a flow shows its progress, and which stages that flow will run after it.
PLANNED_STAGES = "RLHF_PLANNED_STAGES"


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

    def until_end_of(self, process: subprocess.Popen[bytes]) -> None:
        has_ended = False
        while not has_ended:
            with suppress(subprocess.TimeoutExpired):
                process.wait(0.1)
            has_ended = process.returncode is not None
            with self.journal.events.open("rb") as file:
                file.seek(self._position)
                while (line := file.readline()).endswith(b"\n"):
                    self._position += len(line)
                    self.events.append(json.loads(line))
                    self.listener(self.events[-1])


def _ask_to_stop(keeper: subprocess.Popen[bytes], follower: _Follower, cause: BaseException) -> None:
    """Have the keeper stop the stage, and show the save for as long as this process is left alive."""
    number = signal.SIGTERM  # inside a flow, Prefect raises an exception of its own for that
    if isinstance(cause, KeyboardInterrupt):
        number = signal.Signals(signals.state.received or signal.SIGINT)
    with signals.ignoring_signals(on_ctrl_c=lambda: keeper.send_signal(signal.SIGINT)):
        keeper.send_signal(number)
        with suppress(Exception):  # the terminal or the Prefect server that shows the events may be gone
            follower.until_end_of(keeper)
        keeper.wait()


def _run_dvc(journal: Journal, planned: Sequence[str], follower: _Follower) -> int:
    """Run the stage under a keeper, and return DVC's exit status."""
    grace = load_settings(journal.root).cluster.stop_grace_seconds
    with start_keeper(journal, grace, {**os.environ, PLANNED_STAGES: ",".join(planned)}) as keeper:
        try:
            follower.until_end_of(keeper)
        except BaseException as error:
            _ask_to_stop(keeper, follower, error)
            raise
        status = keeper.communicate()[0]
    if status:
        return int(status)
    # The keeper itself has died, and the stage stops with it.
    journal.wait_until_idle(grace + GRACE_SECONDS)
    restore_outputs(journal)
    raise RunError(
        f"The process that ran DVC for {journal.stage} ended with status {keeper.returncode}. "
        f"Its log is {journal.dvc_log}. The same command goes on from the last checkpoint."
    )


def reproduce(root: Path, stage: str, planned: Sequence[str], listener: Callable[[Event], None]) -> str:
    """Run one stage through `dvc repro`, passing its events to `listener`. A failure puts the earlier outputs back.

    Returns `ran`, `restored` (from DVC's cache) or `unchanged`.
    """
    journal = Journal(root, stage)
    with journal.exclusive():
        begin_run(journal)
    if _is_unchanged(root, stage):
        return "unchanged"
    follower = _Follower(journal, listener)
    status = _run_dvc(journal, planned, follower)
    events = follower.events
    said = journal.dvc_log.read_text(errors="replace")
    if status == 0:
        forget_recorded(root)
        share_weights(root)
        return "ran" if events or "Running stage" in said else "restored" if "is cached" in said else "unchanged"
    if events and events[-1]["kind"] == "end" and status > 0 and events[-1]["exit_code"]:
        raise error_for(events[-1]["exit_code"])(events[-1]["message"])
    if events and (events[-1]["kind"] != "end" or status < 0):
        found = record_lost_driver(journal, dvc_signal=max(0, -status))
        listener({"kind": "diagnosis", "diagnosis": found.to_json()})
        raise StageFailure(found)
    reason = f"it exited with {status}"
    if "ERROR" in said:
        reason = " ".join(said[said.rfind("ERROR") :].split())
    message = f"DVC could not run {stage}: {reason}"
    raise _command_failure(stage, said, message) or error_for(2 if "does not exist" in reason else 1)(message)
