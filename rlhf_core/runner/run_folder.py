"""The folder in the store that holds a run's checkpoints. Each set of a stage's inputs has its own."""

import time
from dataclasses import dataclass, replace

from ..config.files import Settings
from ..errors import RunError
from ..runtime.events import Reporter
from ..storage.checkpoints import checkpoints_in, has_ended, keep_as_ended
from ..storage.runs import ABANDONED_SECONDS, WorkspaceStore, open_store
from ..storage.store import Store
from . import forced_runs, outputs
from .job import Inputs, Job


@dataclass(frozen=True)
class RunFolder:
    """Where a run saves, and what it may resume."""

    store: WorkspaceStore
    place: Store
    #: Whether a finished run is being made anew on purpose.
    is_repeat: bool
    #: Unfinished checkpoints of this very run in other workspaces, such as a clone on a machine that was lost.
    left_by_others: list[Store]


def open_run_folder(job: Job, settings: Settings, inputs: Inputs) -> RunFolder:
    """Find and label the run's folder. It is emptied first if the run has to start over."""
    store = WorkspaceStore(job.root, open_store(job.root, settings.cluster))
    place = store.place_for(job.stage, inputs)
    is_repeat = job.is_forced or outputs.locked_inputs(job.home, job.stage) == inputs
    if has_ended(place):
        is_repeat = True
        place.remove()
    if job.is_forced and not forced_runs.is_unfinished(job.root, job.stage, inputs):
        place.remove()  # what DVC cannot see, such as a reward service, may have changed since those steps
        forced_runs.begin(job.root, job.stage, inputs)
    store.label(place, inputs)

    left_by_others = []
    if not is_repeat:
        for run in store.runs(job.stage):
            if run.inputs == inputs and not run.is_own and not has_ended(run.place):
                left_by_others += checkpoints_in(run.place)
    return RunFolder(store, place, is_repeat, left_by_others)


def _remove_abandoned(store: WorkspaceStore, side_job: str) -> None:
    """Delete a side job's old checkpoints. A run that has saved nothing yet may be under way beside this one."""
    for run in store.own_runs(side_job):
        if 0 < run.saved_at() < time.time() - ABANDONED_SECONDS:
            run.place.remove()


def remove_checkpoints(job: Job, settings: Settings, report: Reporter, inputs: Inputs) -> None:
    """Delete a finished stage's checkpoints, except the last one of a run that can be extended."""
    impatient_store = replace(open_store(job.root, settings.cluster), patience=0)
    store = WorkspaceStore(job.root, impatient_store)
    try:
        place = store.place_for(job.stage, inputs)
        if job.definition.can_be_extended and settings.cluster.keep_last_checkpoint:
            keep_as_ended(place)
        else:
            place.remove()
        if job.request:
            _remove_abandoned(store, job.stage)
        else:
            store.prune(job.stage, place)
    except (RunError, OSError) as error:  # the result is published, and must not be lost over this
        report.warn(f"The stage's checkpoints were not removed: {error} `rlhf clean` does that.")
