"""Who holds the workspace: a run, or the labelling page and the commands for feedback between two runs."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from ..storage.journal import BusyError, workspace_lock
from .dvc.keeper import is_keeper_alive

#: Held together with `run` by short jobs for feedback, which a run waits for and is not refused by.
_FEEDBACK_LOCK = "feedback run"


def after_feedback(root: Path) -> AbstractContextManager[None]:
    """Wait for the page's sampling or a command for feedback, and keep the next one off until the block ends."""
    return workspace_lock(root, _FEEDBACK_LOCK, wait=math.inf)


def _refuse_during_a_save(root: Path) -> None:
    if is_keeper_alive(root):  # the stage's earlier outputs are not back yet
        raise BusyError("The stage of a run that was stopped is still saving.")


@contextmanager
def run_lock(root: Path) -> Iterator[None]:
    """Take the workspace's `run` lock. If a command for feedback has it, that is waited for."""
    with ExitStack() as stack:
        with after_feedback(root):
            stack.enter_context(workspace_lock(root, "run"))
        yield


@contextmanager
def between_runs(root: Path) -> Iterator[None]:
    """Hold the workspace, or raise `BusyError`. A round that comes due meanwhile waits, and is not skipped."""
    with workspace_lock(root, _FEEDBACK_LOCK, wait=1), workspace_lock(root, "run"):
        _refuse_during_a_save(root)
        yield


@contextmanager
def while_idle(root: Path) -> Iterator[None]:
    """Hold the workspace for a rollback, an upgrade or a clean-up. Raises `BusyError` during a run."""
    with run_lock(root):
        _refuse_during_a_save(root)
        yield
