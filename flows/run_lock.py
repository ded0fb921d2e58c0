"""Lets only one flow run use a workspace at a time.

If the workspace is busy, a command or a call from Python is refused, a scheduled run is skipped, and any other run of
a deployment waits.
"""

import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from rlhf_core.storage.journal import BusyError, workspace_lock
from rlhf_core.workspace.dvc.keeper import is_keeper_alive, wait_for_keeper
from rlhf_core.workspace.labelling.pair_sampling import served_page
from rlhf_core.workspace.locks import run_lock

from .messages import current_run, say, show_in_name

SKIPPED = "The workspace was busy when this run came due."
WAITING = "Another run is under way in the workspace. This one waits its turn, and can be cancelled meanwhile."
STILL_SAVING = "The stage of a run that was stopped is still saving. Waiting for it."
PAGE_IS_SAMPLING = "The labelling page is sampling new pairs. Waiting for it."
POLL_SECONDS = 1.0
#: How long a stage of plain `dvc repro` gets to end, before the workspace counts as busy.
STAGE_SECONDS = 10.0


class Skipped(Exception):
    """A scheduled run has found the workspace busy."""


@contextmanager
def _hold(root: Path, stage_seconds: float) -> Iterator[None]:
    """Hold the workspace, or raise `BusyError`. A stage of plain `dvc repro` gets `stage_seconds` to end."""
    with run_lock(root):
        if is_keeper_alive(root):  # the stage of an earlier run is still saving
            if current_run().auto_scheduled:
                raise BusyError(SKIPPED)
            say(STILL_SAVING)
            wait_for_keeper(root)

        with workspace_lock(root, "stage", wait=stage_seconds):  # plain `dvc repro` holds only this one
            pass
        yield


def _try_to_hold(root: Path, stack: ExitStack, stage_seconds: float = 0.0) -> bool:
    """Hold the workspace until `stack` closes, and return whether that worked."""
    try:
        stack.enter_context(_hold(root, stage_seconds))
    except BusyError:
        return False
    return True


def _wait_to_hold(root: Path, stack: ExitStack) -> None:
    """Wait until the workspace is free, and hold it until `stack` closes."""
    say(WAITING)
    show_in_name("waiting its turn")
    try:
        while not _try_to_hold(root, stack):
            time.sleep(POLL_SECONDS)
    finally:
        show_in_name(None)
    say("The workspace is free, and this run begins.")


@contextmanager
def hold_workspace(root: Path) -> Iterator[None]:
    """Hold the workspace for the current run. If it is busy, wait or raise `Skipped` or `BusyError`."""
    run = current_run()
    page = served_page(root)
    if page and page.awaited == "sampling":
        say(PAGE_IS_SAMPLING)

    with ExitStack() as stack:
        if run.deployment_id is None:
            stack.enter_context(_hold(root, STAGE_SECONDS))
        elif run.auto_scheduled:
            if not _try_to_hold(root, stack, STAGE_SECONDS):
                raise Skipped
        elif not _try_to_hold(root, stack):
            _wait_to_hold(root, stack)
        yield
