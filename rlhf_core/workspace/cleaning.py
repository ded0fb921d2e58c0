"""Freeing space, without losing a round or the progress of an interrupted stage."""

from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from ..config.files import load_settings
from ..errors import InputError
from ..rounds.history import read_outcomes, tag_of
from ..runner.outputs import forget_recorded
from ..storage.access import probe_store
from ..storage.checkpoints import has_ended
from ..storage.journal import workspace_lock
from ..storage.runs import AREAS, WorkspaceStore, family_of, open_store
from ..storage.store import Store
from .dvc.input_hashes import input_hashes
from .dvc.versioning import collect_garbage, free_uploaded, has_remote, probe_remote
from .dvc.weight_links import share_weights
from .git import tags
from .locks import while_idle
from .scaffold import stage_names


@dataclass(frozen=True)
class Cleaned:
    #: The folders that were removed from the store, and those of other workspaces that stay there.
    folders: int
    folders_of_others: int
    cache_bytes: int


def _unwanted_runs(store: WorkspaceStore, stage: str, keeps_ended: bool) -> list[Store]:
    """The folders of the workspace's runs that can be neither resumed nor extended."""
    runs = store.own_runs(stage)
    ended = [run for run in runs if has_ended(run.place)]
    unwanted = [] if keeps_ended else list(ended)
    if unfinished := [run for run in runs if run not in ended]:
        with suppress(InputError):  # an input is missing, so it is not known which of them will be resumed
            family = family_of(input_hashes(store.root, stage))
            unwanted += [run for run in unfinished if family_of(run.inputs or {}) != family]
    return [run.place for run in unwanted]


def _of_other_workspaces(store: WorkspaceStore) -> list[Store]:
    if store.is_private:
        return []
    areas = [place for name in AREAS for place in (store.store / name).children() if place != store.area(name)]
    stages = [place.name for place in (store.store / "checkpoints").children()]
    runs = [run.place for stage in stages for run in store.runs(stage) if not run.is_own]
    return [place for place in areas + runs if place.has_files()]


def clean(root: Path, on_remote: bool, of_others: bool = False, spares_runs: bool = False) -> Cleaned:
    """Delete what nothing needs. With `of_others`, that includes all that other workspaces have in the store."""
    with while_idle(root), workspace_lock(root, "stage"):
        if untagged := sorted({tag_of(outcome.number) for outcome in read_outcomes(root)} - tags(root)):
            raise InputError(
                f"{untagged[0]} has no tag here, so its model would be deleted. "
                "`git fetch --tags` gets the tags of a clone, and `rlhf round` finishes a round that was cut short."
            )
        if on_remote:
            if not has_remote(root):
                raise InputError("DVC has no default remote to clean.")
            probe_remote(root)
        cluster = load_settings(root).cluster
        store = WorkspaceStore(root, open_store(root, cluster))
        probe_store(store.store)
        unwanted = [place for name in AREAS for place in store.area(name).children()]
        if not spares_runs:
            for stage in stage_names(root):
                unwanted += _unwanted_runs(store, stage, cluster.keep_last_checkpoint)
        others = _of_other_workspaces(store)
        if of_others:
            unwanted += others
        for place in unwanted:
            place.remove()
        forget_recorded(root)
        share_weights(root)
        return Cleaned(len(unwanted), 0 if of_others else len(others), collect_garbage(root, on_remote))


def free_old_rounds(root: Path) -> int:
    """Delete the local copies of earlier rounds that DVC's remote holds. Returns the bytes freed."""
    with while_idle(root), workspace_lock(root, "stage"):
        if not has_remote(root):
            return 0
        probe_remote(root)
        return free_uploaded(root)
