"""Frees space in the store and in DVC's cache, without losing a round, an experiment or an interrupted run."""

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
from . import side_jobs
from .dvc.input_hashes import input_hashes
from .dvc.keeper import wait_for_keeper
from .dvc.versioning import collect_garbage, free_uploaded, has_remote, probe_remote
from .dvc.weight_links import share_weights
from .experiments.cell_folders import remove_cell, unfinished_cells
from .git import tags
from .locks import while_idle
from .scaffold import stage_names


@dataclass(frozen=True)
class Cleaned:
    """What a clean-up did."""

    #: The folders that were removed from the store.
    folders: int
    #: The folders of other workspaces that stay there.
    folders_of_others: int
    #: The bytes freed in DVC's cache.
    cache_bytes: int


def _require_all_rounds_tagged(root: Path) -> None:
    """Refuse to clean while a round has no tag. Only its tag keeps a round's model in DVC's cache."""
    round_tags = {tag_of(outcome.number) for outcome in read_outcomes(root)}
    missing_tags = round_tags - tags(root)
    if missing_tags:
        raise InputError(
            f"{min(missing_tags)} has no tag here, so its model would be deleted. "
            "`git fetch --tags` gets the tags of a clone, and `rlhf round` finishes a round that was cut short."
        )


def _files_in_transit(store: WorkspaceStore) -> list[Store]:
    """List what this workspace's runs have left on its way to or from the nodes."""
    if side_jobs.is_any_running(store.root):  # its workers may still have to fetch a model
        return []
    folders = []
    for name in AREAS:
        folders += store.area(name).children()
    return folders


def _unwanted_runs(store: WorkspaceStore, stage: str, keeps_ended: bool) -> list[Store]:
    """List the folders of this workspace's runs of a stage that will be neither resumed nor extended."""
    runs = store.own_runs(stage)
    ended = [run for run in runs if has_ended(run.place)]
    unfinished = [run for run in runs if run not in ended]

    unwanted = []
    if not keeps_ended:
        unwanted += ended
    if unfinished:
        with suppress(InputError):  # an input is missing, so it is not known which of them will be resumed
            present_family = family_of(input_hashes(store.root, stage))
            unwanted += [run for run in unfinished if family_of(run.inputs or {}) != present_family]
    return [run.place for run in unwanted]


def _folders_of_other_workspaces(store: WorkspaceStore) -> list[Store]:
    """List the folders in the store that hold files of other workspaces."""
    if store.is_private:
        return []

    # The unfinished cells of a sweep are workspaces too, and count as this one's.
    ours = [store, *(WorkspaceStore(cell, store.store) for cell in unfinished_cells(store.root))]
    folders = []
    for name in AREAS:
        own_areas = [own.area(name) for own in ours]
        folders += [folder for folder in (store.store / name).children() if folder not in own_areas]
    for stage_folder in (store.store / "checkpoints").children():
        own_runs = [run.place for own in ours for run in own.own_runs(stage_folder.name)]
        folders += [place for place in stage_folder.children() if place not in own_runs]
    return [folder for folder in folders if folder.has_files()]


def clean(root: Path, on_remote: bool, of_others: bool = False, spares_runs: bool = False) -> Cleaned:
    """Delete what nothing needs from the store and from DVC's cache.

    With `on_remote`, DVC's remote is cleaned too. With `of_others`, all that other workspaces have in the store is
    deleted. With `spares_runs`, all of this workspace's checkpoints stay.
    """
    with while_idle(root), workspace_lock(root, "stage"):
        _require_all_rounds_tagged(root)
        if on_remote:
            if not has_remote(root):
                raise InputError("DVC has no default remote to clean.")
            probe_remote(root)
        cluster = load_settings(root).cluster
        store = WorkspaceStore(root, open_store(root, cluster))
        probe_store(store.store)

        unwanted = _files_in_transit(store)
        if not spares_runs:
            for stage in stage_names(root):
                unwanted += _unwanted_runs(store, stage, cluster.keep_last_checkpoint)
        left_for_others = _folders_of_other_workspaces(store)
        if of_others:
            unwanted += left_for_others
            left_for_others = []
        for folder in unwanted:
            folder.remove()

        forget_recorded(root)
        share_weights(root)
        cache_bytes = collect_garbage(root, on_remote, list(unfinished_cells(root)))
        return Cleaned(len(unwanted), len(left_for_others), cache_bytes)


def drop_unfinished_cells(root: Path) -> int:
    """Delete the failed and interrupted cells of sweeps, with their checkpoints, and return their number."""
    with while_idle(root):
        cells = list(unfinished_cells(root))
        for cell in cells:
            wait_for_keeper(cell)
            remove_cell(root, cell)
        return len(cells)


def free_old_rounds(root: Path) -> int:
    """Delete the local copies of earlier rounds that DVC's remote holds, and return the bytes freed."""
    with while_idle(root), workspace_lock(root, "stage"):
        if not has_remote(root):
            return 0
        probe_remote(root)
        return free_uploaded(root)
