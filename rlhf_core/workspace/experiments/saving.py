"""Keeps a run's result as an experiment.

`dvc exp save` would record every stage as up to date, whether it ran or not, and stash the user's changes meanwhile.
So the commit is built here, in an index of its own, and its `dvc.lock` holds only the stages of the run.
"""

import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from ...config.files import CLUSTER_FILE, PARAMS_FILE
from ...config.round import ROUND_FILE
from ...config.yaml_files import write_yaml
from ..dvc import versioning
from ..dvc.pipeline_file import DVC_FILE
from ..dvc.run_records import LOCK_FILE, read_lock
from ..git import author_options, commit_only, git, head_commit, untrack
from ..inputs.links import LINKS
from ..inputs.user_imports import AGENT_LINKS
from .refs import add_ref

#: What defines the pipeline, apart from the settings of a run.
_PIPELINE_FILES = (DVC_FILE, CLUSTER_FILE, ROUND_FILE, ".gitignore", ".dvcignore", ".dvc/config", ".dvc/.gitignore")
#: The files that a run's settings name are committed up to this size. They are code and templates.
_LARGEST_CODE_BYTES = 2**20


@dataclass(frozen=True)
class CodeSnapshot:
    """The workspace's files at the start of a run."""

    #: The commit that the workspace was at.
    parent: str
    #: git's hash of the files, with the changes that were not committed.
    tree: str


@contextmanager
def _index_of(root: Path, tree: str) -> Iterator[Path]:
    """Make a temporary git index that holds this tree or commit."""
    with tempfile.TemporaryDirectory() as folder:
        index = Path(folder) / "index"
        git(root, "read-tree", tree, index=index)
        yield index


def _add(root: Path, index: Path, folder: Path, paths: Sequence[str]) -> None:
    """Put these paths into an index as they are in `folder`, which is the workspace or stands for it."""
    existing = [path for path in paths if (folder / path).exists()]
    git_folder = git(root, "rev-parse", "--absolute-git-dir")
    git(folder, f"--git-dir={git_folder}", f"--work-tree={folder}", "add", "--force", "--", *existing, index=index)


def _is_private(root: Path, path: str) -> bool:
    """Return whether the user keeps a file out of git, and it is not Python code. It may then hold keys."""
    if path.endswith(".py"):
        return False
    return bool(git(root, "ls-files", "--others", "--ignored", "--exclude-standard", "--", path))


def _named_code(root: Path, folder: Path) -> list[str]:
    """List the small files that the settings name, such as a reward function and what it imports.

    `folder` is the workspace, or a cell that stands for it. An agent's config file that git ignores is left out.
    """
    agents_targets = {link.resolve() for name in AGENT_LINKS for link in (folder / name).glob("*")}
    targets = {link.resolve() for link in (folder / LINKS).rglob("*") if link.is_symlink()}
    paths = []
    for target in sorted(targets):
        is_small_file = target.is_file() and target.stat().st_size <= _LARGEST_CODE_BYTES
        if is_small_file and target.is_relative_to(folder) and not (target.parent / "config.json").exists():
            path = str(target.relative_to(folder))
            if not (target in agents_targets and _is_private(root, path)):
                paths.append(path)
    return paths


def _resolve_outside_links(cell: Path) -> None:
    """Point a cell's links that leave it straight at their targets. They may pass through folders that go with it."""
    for link in (cell / LINKS).rglob("*"):
        if link.is_symlink() and link.readlink().is_absolute():
            target = link.resolve()
            link.unlink()
            link.symlink_to(target)


def _version_raw_data(root: Path, index: Path) -> None:
    """If DVC tracks the raw data, have it record the present state. `dvc exp apply` would put an older one back."""
    targets = versioning.raw_targets(root)
    pointers = [f"{target}.dvc" for target in targets]
    if any((root / pointer).exists() for pointer in pointers):
        versioning.add_raw_data(root)
        untrack(root, targets, index)
        _add(root, index, root, pointers)


def take_snapshot(root: Path) -> CodeSnapshot:
    """Record in git the files that it tracks and those that the settings name, as they are now."""
    if not head_commit(root):  # an experiment needs a parent
        commit_only(root, [*_PIPELINE_FILES, PARAMS_FILE], [], "Start an RLHF workspace")
    parent = str(head_commit(root))

    with _index_of(root, parent) as index:
        _version_raw_data(root, index)
        git(root, "add", "--update", index=index)
        model_pointers = [f"models/{pointer.name}" for pointer in root.glob("models/*.dvc")]
        _add(root, index, root, [*_PIPELINE_FILES, PARAMS_FILE, *model_pointers, *_named_code(root, root)])
        return CodeSnapshot(parent, git(root, "write-tree", index=index))


def save_experiment(
    root: Path, name: str, snapshot: CodeSnapshot, stages: Collection[str], cell: Path | None = None, note: str = ""
) -> None:
    """Keep the results of these stages under a name. `note` goes into the commit's message.

    The stages ran in the workspace or, for a sweep, in the folder `cell`, which has settings of its own.
    """
    folder = cell or root
    lock = read_lock(folder)
    lock["stages"] = {stage: record for stage, record in lock["stages"].items() if stage in stages}

    with _index_of(root, snapshot.tree) as index:
        if cell:
            _resolve_outside_links(cell)
            _add(root, index, cell, [PARAMS_FILE, *_named_code(root, cell)])
        untrack(root, [LINKS], index)
        _add(root, index, folder, [LINKS])
        write_yaml(index.parent / LOCK_FILE, lock)
        _add(root, index, index.parent, [LOCK_FILE])
        tree = git(root, "write-tree", index=index)

    message = f"Experiment {name}\n\n{note}"
    commit = git(
        root, *author_options(root), "commit-tree", "--no-gpg-sign", "-p", snapshot.parent, "-m", message, tree
    )
    add_ref(root, name, snapshot.parent, commit)
