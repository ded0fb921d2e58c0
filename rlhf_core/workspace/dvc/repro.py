"""Runs one stage for a flow through DVC, which decides whether it has to run."""

import json
import os
import signal
import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from ...config.files import load_settings
from ...diagnostics.diagnosis import StageFailure
from ...diagnostics.failures import begin_run, record_lost_driver
from ...errors import InputError, RlhfError, RunError, error_for
from ...runner.outputs import forget_recorded
from ...runtime import signals
from ...runtime.events import Event
from ...storage.journal import Journal
from .keeper import GRACE_SECONDS, restore_outputs, start_keeper
from .repository import open_repository
from .repro_process import ReproResult, read_result, result_file
from .weight_links import share_weights

#: This variable tells a stage that a flow shows its progress, and which stages that flow will run after it.
PLANNED_STAGES = "RLHF_PLANNED_STAGES"
POLL_SECONDS = 0.05


class CommandFailed(RunError):
    """The command of a stage that the user added has exited with an error."""

    stage: str
    status: int
    #: The last line that the command printed.
    last_line: str


class _EventFollower:
    """Passes a stage's events to a listener as the stage writes them."""

    def __init__(self, journal: Journal, listener: Callable[[Event], None]) -> None:
        self.journal = journal
        self.listener = listener
        self.last_event: Event | None = None
        self._position = 0

    def follow(self, process: subprocess.Popen[bytes]) -> None:
        """Pass events on until the process has ended, and its last event has been read."""
        has_ended = False
        while not has_ended:
            with suppress(subprocess.TimeoutExpired):
                process.wait(POLL_SECONDS)
            has_ended = process.returncode is not None
            self._read_new_events()

    def _read_new_events(self) -> None:
        with self.journal.events.open("rb") as file:
            file.seek(self._position)
            for line in file:
                if not line.endswith(b"\n"):  # the stage is still writing it
                    return
                self._position += len(line)
                event = json.loads(line)
                self.last_event = event
                self.listener(event)


def reproduce(root: Path, stage: str, planned: Sequence[str], listener: Callable[[Event], None]) -> str:
    """Run one stage through DVC, and pass its events to `listener`. A failure puts the earlier outputs back.

    Returns `ran`, `restored` (from DVC's cache) or `unchanged`.
    """
    journal = Journal(root, stage)
    with journal.exclusive():
        begin_run(journal)
    if is_unchanged(root, stage):
        return "unchanged"

    result_file(journal).unlink(missing_ok=True)
    follower = _EventFollower(journal, listener)
    status = _run_dvc(journal, planned, follower)
    result = read_result(journal)
    if status == 0 and result:
        forget_recorded(root)
        share_weights(root)
        return result.outcome

    last_event = follower.last_event
    if last_event:
        has_ended_itself = last_event["kind"] == "end"
        dvc_signal = max(0, -status)
        if dvc_signal or not has_ended_itself:  # DVC or the stage was killed
            diagnosis = record_lost_driver(journal, dvc_signal=dvc_signal)
            listener({"kind": "diagnosis", "diagnosis": diagnosis.to_json()})
            raise StageFailure(diagnosis)
        if last_event["exit_code"]:
            raise error_for(last_event["exit_code"])(last_event["message"])
    raise _dvc_failure(journal, result or ReproResult("failed", f"it exited with {status}"))


def is_unchanged(root: Path, stage: str) -> bool:
    """Return whether the stage is up to date, without starting a process. Any error is left for DVC's own run."""
    from dvc.repo import lock_repo

    with suppress(InputError), open_repository(root) as repository, lock_repo(repository):
        return not repository.stage.load_one("dvc.yaml", stage).changed()
    return False


def _run_dvc(journal: Journal, planned: Sequence[str], follower: _EventFollower) -> int:
    """Run the stage under a keeper, and return DVC's exit status."""
    grace = load_settings(journal.root).cluster.stop_grace_seconds
    with start_keeper(journal, grace, {**os.environ, PLANNED_STAGES: ",".join(planned)}) as keeper:
        try:
            follower.follow(keeper)
        except BaseException as error:
            _ask_to_stop(keeper, follower, error)
            raise
        printed_status = keeper.communicate()[0]
    if printed_status:
        return int(printed_status)

    # The keeper itself has died, and the stage stops with it.
    journal.wait_until_idle(grace + GRACE_SECONDS)
    restore_outputs(journal)
    raise RunError(
        f"The process that ran DVC for {journal.stage} ended with status {keeper.returncode}. "
        f"Its logs are in {journal.folder}. The same command goes on from the last checkpoint."
    )


def _ask_to_stop(keeper: subprocess.Popen[bytes], follower: _EventFollower, cause: BaseException) -> None:
    """Have the keeper stop the stage, and show the save for as long as this process is left alive."""
    number = signal.SIGTERM  # inside a flow, Prefect raises an exception of its own for that
    if isinstance(cause, KeyboardInterrupt):
        number = signal.Signals(signals.state.received or signal.SIGINT)
    with signals.ignoring_signals(on_ctrl_c=lambda: keeper.send_signal(signal.SIGINT)):
        keeper.send_signal(number)
        with suppress(Exception):  # the terminal or the Prefect server that shows the events may be gone
            follower.follow(keeper)
        keeper.wait()


def _dvc_failure(journal: Journal, result: ReproResult) -> RlhfError:
    """Make the error for a failure that no stage of ours has explained."""
    message = f"DVC could not run {journal.stage}: {result.error}"
    if result.is_path_missing:
        return InputError(message)
    if result.command_status is None or result.command_status < 0:  # a command that was killed gave no verdict
        return RunError(message)

    error = CommandFailed(message)
    error.stage = journal.stage
    error.status = result.command_status
    printed = journal.dvc_log.read_text(errors="replace").strip().splitlines()
    error.last_line = printed[-1][:300] if printed else ""
    return error
