"""Who holds the workspace: a run, or the labelling page and the commands for feedback between two runs."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..storage.journal import BusyError, workspace_lock
from .keeper import is_keeper_alive


@contextmanager
def run_lock(root: Path) -> Iterator[None]:
    """Take the workspace's `run` lock. If a command for feedback has it, that is waited for."""
    with ExitStack() as stack:
        with workspace_lock(root, "feedback run", wait=math.inf):
            stack.enter_context(workspace_lock(root, "run"))
        yield


@contextmanager
def between_runs(root: Path) -> Iterator[None]:
    """Hold the workspace, or raise `BusyError`. A round that comes due meanwhile waits, and is not skipped."""
    with workspace_lock(root, "feedback run", wait=1), workspace_lock(root, "run"):
        if is_keeper_alive(root):  # the stage's earlier outputs are not back yet
            raise BusyError("The stage of a run that was stopped is still saving.")
        yield
