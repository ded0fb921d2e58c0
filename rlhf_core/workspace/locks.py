"""The locks that let only one thing change a workspace at a time.

Whatever changes the workspace holds the `run` lock, and a second run is refused. Short feedback jobs, such as the
labelling page's sampling, also hold a feedback lock. That tells a run to wait for them instead.
"""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from ..storage.journal import BusyError, workspace_lock
from .dvc.keeper import is_keeper_alive

_FEEDBACK_LOCK = "feedback run"


def after_feedback(root: Path) -> AbstractContextManager[None]:
    """Wait until no feedback job is at work, and keep the next one from starting until the block ends."""
    return workspace_lock(root, _FEEDBACK_LOCK, wait=math.inf)


def _refuse_during_a_save(root: Path) -> None:
    if is_keeper_alive(root):  # the stage's earlier outputs are not back yet
        raise BusyError("The stage of a run that was stopped is still saving.")


@contextmanager
def run_lock(root: Path) -> Iterator[None]:
    """Hold the workspace for a run. This waits for a feedback job, and raises `BusyError` during another run."""
    with ExitStack() as stack:
        # The feedback lock is held only while the `run` lock is being taken.
        with after_feedback(root):
            stack.enter_context(workspace_lock(root, "run"))
        yield


@contextmanager
def between_runs(root: Path) -> Iterator[None]:
    """Hold the workspace for a feedback job, or raise `BusyError`.

    A round that comes due meanwhile waits, and is not skipped.
    """
    with workspace_lock(root, _FEEDBACK_LOCK, wait=1), workspace_lock(root, "run"):
        _refuse_during_a_save(root)
        yield


@contextmanager
def while_idle(root: Path) -> Iterator[None]:
    """Hold the workspace for a rollback, an upgrade or a clean-up. Raises `BusyError` during a run."""
    with run_lock(root):
        _refuse_during_a_save(root)
        yield
