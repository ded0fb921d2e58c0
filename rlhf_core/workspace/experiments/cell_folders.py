"""Makes the folder in which one cell of a sweep runs.

It is a workspace of its own under `.rlhf/sweep`, so cells run side by side and the user's files stay as they are. It
has copies of the code and the settings, links to the data and the models, and the workspace's DVC cache. Through that
cache, a stage that one cell has run is restored in the others, as hard links.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from ...config.files import Settings, load_settings, update_settings
from ...config.params import Params
from ...errors import RlhfError
from ...feedback import log
from ...feedback.conversations import store_folder
from ...storage.journal import FOLDER
from ...storage.runs import AREAS, TOKEN_FILE, WorkspaceStore, digest_of, open_store
from ..dvc.keeper import wait_for_keeper
from ..dvc.run_records import LOCK_FILE
from ..dvc.sharing import output_paths, share_cache
from ..dvc.versioning import RAW
from ..git import git
from ..inputs.links import LINKS
from ..inputs.start_link import start_link
from ..inputs.user_imports import agent_files
from .grid import Combination

SWEEP_FOLDER = f"{FOLDER}/sweep"
_CELLS = f"{SWEEP_FOLDER}/cells"
#: The cells' store, if the workspace's is private. One cell can then resume a shared stage that another began.
_STORE = f"{SWEEP_FOLDER}/store"
#: Holds the path of a cell's workspace within its folder.
_ROOT_RECORD = "root"
#: What a cell makes for itself, besides the outputs of stages.
_NOT_MIRRORED = (".git", ".dvc", FOLDER, "metrics", "plots", "samples", "report.html")
#: Files of these kinds are copied if they are small, so that an edit during the sweep reaches no cell.
_COPIED_SUFFIXES = (".py", ".jinja", ".yaml", ".yml", ".lock", ".gitignore", ".dvcignore")
_LARGEST_COPY_BYTES = 2**20
_STEPS_UP = re.compile(r"(?:\.\./)+")


@dataclass(frozen=True)
class _Mirror:
    """Copies the structure of a workspace."""

    root: Path
    left_out: frozenset[Path]
    #: Files that are copied whatever their kind.
    agent_files: frozenset[Path]

    def fill(self, source: Path, target: Path) -> None:
        """Put a copy of, or a link to, each entry of `source` into `target`."""
        target.mkdir(parents=True, exist_ok=True)
        for path in source.iterdir():
            if self._is_left_out(path):
                continue
            if self._needs_own_folder(path):
                self.fill(path, target / path.name)
            elif self._is_copied(path):
                shutil.copyfile(path, target / path.name)
                if os.access(path, os.X_OK):  # as in `./agent.py`
                    shutil.copymode(path, target / path.name)
            else:
                (target / path.name).symlink_to(path)

    def _needs_own_folder(self, path: Path) -> bool:
        """Return whether a path is a folder that cannot be linked as a whole.

        Stages write in some folders, and code has to be copied. Inside a folder, DVC and globs follow no link to
        another folder.
        """
        if not path.is_dir():
            return False
        holds_fingerprints = path.parent == self.root / RAW or (self.root / RAW).is_relative_to(path)
        if holds_fingerprints or any(other.is_relative_to(path) for other in self.left_out | self.agent_files):
            return True
        if path.is_symlink() or (path / "pyvenv.cfg").exists():
            return False
        if path.parent != self.root:
            return True
        return not path.name.startswith(".") and any(path.rglob("*.py"))

    def _is_left_out(self, path: Path) -> bool:
        if path in self.left_out or path.name == "__pycache__":
            return True
        is_hashed_with_data = path.parent.parent.is_relative_to(self.root / RAW)
        return path.suffix == ".dvc" and not is_hashed_with_data

    def _is_copied(self, path: Path) -> bool:
        if not path.is_file():
            return False
        if path in self.agent_files:
            return True
        if path.is_relative_to(self.root / log.FOLDER):  # people may go on judging
            return True
        return path.name.endswith(_COPIED_SUFFIXES) and path.stat().st_size <= _LARGEST_COPY_BYTES


def _copy_links_folder(root: Path, cell: Path) -> None:
    """Copy the snapshots and the hub commits in `data/links`. The links themselves follow from the cell's settings."""
    (cell / LINKS).mkdir(parents=True)
    for path in (root / LINKS).iterdir():
        if path.is_file() and not path.is_symlink():
            shutil.copyfile(path, cell / LINKS / path.name)


def _steps_up(params: Params) -> int:
    """Return how many folders above the workspace its settings reach, as `../models/base` does by one."""
    runs = _STEPS_UP.findall(params.model_dump_json())
    return max((run.count("/") for run in runs), default=0)


def _mirror_surroundings(root: Path, cell: Path, steps: int) -> None:
    """Link what lies beside the workspace, and beside its parents, to the same places around the cell."""
    for _ in range(steps):
        for path in root.parent.iterdir():
            link = cell.parent / path.name
            if path != root and not os.path.lexists(link):
                link.symlink_to(path)
        root = root.parent
        cell = cell.parent


def _empty(cell: Path) -> None:
    """Delete what an earlier sweep has left in a cell, except for its progress."""
    wait_for_keeper(cell)  # its stage may still be saving
    for path in cell.iterdir():
        if path.name in (FOLDER, LOCK_FILE):  # the lock file keeps its finished stages from a clean-up
            continue
        if path.is_symlink() or path.is_file():
            path.unlink()
        else:
            shutil.rmtree(path)


def _share_experiments(root: Path, cell: Path) -> None:
    """Give the cell a git repository that sees the workspace's experiments, which `ppo.start` may name."""
    git(cell, "init", "--quiet")
    objects = root / git(root, "rev-parse", "--git-path", "objects")
    (cell / ".git/objects/info/alternates").write_text(f"{objects}\n", encoding="utf-8")
    git(cell, "fetch", "--quiet", "--no-tags", str(root), "refs/exps/*:refs/exps/*")


def _share_conversations(root: Path, cell: Path) -> None:
    """Let the cell read the workspace's recorded conversations, which its snapshots may list."""
    link = store_folder(cell)
    link.parent.mkdir(parents=True, exist_ok=True)
    link.symlink_to(store_folder(root).absolute())


def _store_url(root: Path, settings: Settings) -> str:
    store = WorkspaceStore(root, open_store(root, settings.cluster))
    if store.is_private:
        return str(root / _STORE)
    return store.store.url


def make_cell(root: Path, combination: Combination) -> Path:
    """Make the workspace of a cell, and return it. The same settings get the same folder, with its checkpoints."""
    params = combination.settings.params
    folder = root / _CELLS / digest_of(params.model_dump(mode="json"))
    steps = min(_steps_up(params), len(root.parents) - 1)
    cell = folder.joinpath("tree", *root.parts[-steps - 1 :])
    cell.mkdir(parents=True, exist_ok=True)
    (folder / _ROOT_RECORD).write_text(str(cell.relative_to(folder)), encoding="utf-8")
    _empty(cell)

    left_out = {root / path for path in (*_NOT_MIRRORED, LINKS, *output_paths(root))}
    left_out.add(start_link(root) or root / LINKS)
    if (cell / LOCK_FILE).exists():
        left_out.add(root / LOCK_FILE)
    _Mirror(root, frozenset(left_out), frozenset(agent_files(root, params.model_dump()))).fill(root, cell)
    _copy_links_folder(root, cell)
    _mirror_surroundings(root, cell, steps)
    _share_experiments(root, cell)
    _share_conversations(root, cell)
    share_cache(root, cell)

    # An experiment cannot be extended, so its last checkpoint would only take space.
    own_settings = {"store": _store_url(root, combination.settings), "keep_last_checkpoint": False}
    update_settings(cell, combination.changes | own_settings)
    return cell


def unfinished_cells(root: Path) -> Iterator[Path]:
    """Yield the workspace of each cell that a sweep has begun and not finished."""
    for record in sorted((root / _CELLS).glob(f"*/{_ROOT_RECORD}")):
        yield record.parent / record.read_text(encoding="utf-8")


def fresh_turns_folder(root: Path) -> Path:
    """Return an empty folder for the locks by which the cells of a sweep take turns."""
    folder = root / SWEEP_FOLDER / "turns"
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def _remove_from_store(cell: Path) -> None:
    """Delete a cell's checkpoints, such as those of a shared stage that it began and another cell finished."""
    impatient_store = replace(open_store(cell, load_settings(cell).cluster), patience=0)
    store = WorkspaceStore(cell, impatient_store)
    for stage_folder in (impatient_store / "checkpoints").children():
        for run in store.own_runs(stage_folder.name):
            run.place.remove()
    for name in AREAS:
        store.area(name).remove()


def remove_cell(root: Path, cell: Path) -> None:
    """Delete a cell's folder, and what it has in the store."""
    if (cell / TOKEN_FILE).exists():  # otherwise it has never used the store
        with suppress(RlhfError, OSError):  # `rlhf clean --others` finds what is left
            _remove_from_store(cell)
    folder = root / _CELLS / cell.relative_to(root / _CELLS).parts[0]
    (folder / _ROOT_RECORD).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
