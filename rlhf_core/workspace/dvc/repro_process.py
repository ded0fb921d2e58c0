"""The process that does `dvc repro --single-item STAGE` for a flow, through DVC's Python API.

DVC's command line says only in English whether a stage ran, and why it failed. This process writes that as JSON.
"""

import json
import logging
import sys
import traceback
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from ...runtime.patches.checks import require_call
from ...runtime.process_setup import import_quickly
from ...storage.journal import Journal


@dataclass
class ReproResult:
    """What DVC did with a stage."""

    #: `ran`, `restored` from the run cache, `unchanged` or `failed`.
    outcome: str = "unchanged"
    #: Why it failed.
    error: str = ""
    #: Whether the cause is a missing dependency or output.
    is_path_missing: bool = False
    #: The exit status of the stage's command, if that failed.
    command_status: int | None = None


def result_file(journal: Journal) -> Path:
    """Return the file in which the process leaves its result."""
    return journal.folder / "dvc-result.json"


def read_result(journal: Journal) -> ReproResult | None:
    """Return the result of the last process, or None if it was killed."""
    try:
        return ReproResult(**json.loads(result_file(journal).read_bytes()))
    except (FileNotFoundError, ValueError):
        return None


def _with_causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__


def _reproduce(root: Path, stage: str) -> ReproResult:
    from dvc.dependency.base import DependencyDoesNotExistError
    from dvc.dependency.param import MissingParamsFile
    from dvc.exceptions import DvcException
    from dvc.output import OutputDoesNotExistError
    from dvc.repo import Repo
    from dvc.stage import run as dvc_run
    from dvc.stage.exceptions import StageCmdFailedError

    require_call(dvc_run, "_run", "StageCmdFailedError")
    require_call(dvc_run, "run_stage", "cmd_run")
    result = ReproResult()

    def note_failed_command(command: str, status: int) -> Any:
        result.command_status = status
        return StageCmdFailedError(command, status)

    try:
        with (
            mock.patch.object(dvc_run, "cmd_run", wraps=dvc_run.cmd_run) as run_command,
            mock.patch.object(dvc_run, "StageCmdFailedError", note_failed_command),
            Repo(str(root), _wait_for_lock=True) as repository,
        ):
            changed_stages = repository.reproduce(stage, single_item=True)
    except Exception as error:
        causes = list(_with_causes(error))
        missing = (DependencyDoesNotExistError, OutputDoesNotExistError, MissingParamsFile)
        if not isinstance(error, DvcException):
            traceback.print_exc()
        result.outcome = "failed"
        result.error = ": ".join(" ".join(str(cause).split()) for cause in causes)
        result.is_path_missing = any(isinstance(cause, missing) for cause in causes)
        return result

    if run_command.called:
        result.outcome = "ran"
    elif changed_stages:
        result.outcome = "restored"
    return result


def _log_dvc_messages_to(file: Path) -> None:
    """Give DVC's own messages a file, so that this process's output is only what the stage's command prints."""
    logger = logging.getLogger("dvc")
    logger.handlers = [logging.FileHandler(file, mode="w", encoding="utf-8")]
    logger.propagate = False


def main() -> None:
    """Reproduce the stage that the argument names. The exit status is that of `dvc repro`."""
    import_quickly("dvc.repo")  # this also sets up DVC's logger
    journal = Journal(Path.cwd(), sys.argv[1])
    _log_dvc_messages_to(journal.folder / "dvc-messages.log")
    try:
        result = _reproduce(journal.root, journal.stage)
    except KeyboardInterrupt:
        result = ReproResult("failed", "interrupted by the user")
    result_file(journal).write_text(json.dumps(asdict(result)))
    sys.exit(255 if result.outcome == "failed" else 0)


if __name__ == "__main__":
    main()
