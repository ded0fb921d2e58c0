"""Makes a new workspace, and finds the one that a command runs in."""

import filecmp
import shutil
from collections.abc import Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, get_args

from ..config.data import Kind
from ..config.files import (
    CLUSTER_FILE,
    PARAMS_FILE,
    Settings,
    adopt_settings,
    build_settings,
    load_settings,
    workspace_format,
    write_settings,
)
from ..config.params import FORMAT
from ..config.round import ROUND_FILE
from ..config.yaml_files import read_yaml
from ..errors import InputError, require_format
from .dvc.pipeline_file import DVC_FILE, init_repository, write_dvc_file
from .git import author_options, git
from .inputs.links import check_links, refresh_links
from .recipes import recipe_copied

TEMPLATE = Path(__file__).parent / "template"
EXAMPLE = Path(__file__).parent / "example"


def find_workspace(start: Path) -> Path:
    """Return the workspace that `start` lies in. One that a later release has upgraded is refused."""
    start = start.resolve()
    for folder in (start, *start.parents):
        if (folder / DVC_FILE).exists() and (folder / ROUND_FILE).exists():
            stored_format = None
            with suppress(InputError):  # `rlhf explain` has to work beside a broken settings file
                stored_format = workspace_format(folder)
            require_format(PARAMS_FILE, stored_format, FORMAT)
            return folder
    raise InputError(f"{start} is not in a workspace. `rlhf init DIR` makes one.")


def _require_can_create(root: Path) -> None:
    if shutil.which("git") is None:
        raise InputError("git is not installed. Install the system package `git`.")
    if root.exists() and not root.is_dir():
        raise InputError(f"{root} is a file.")
    for name in (DVC_FILE, ROUND_FILE):
        if (root / name).exists():
            raise InputError(f"{root} already holds {name}. Name a new folder.")


def _write_raw_data(root: Path, with_example: bool) -> None:
    """Make a folder in `data/raw` for each kind of data, and copy the example's data there if it is wanted."""
    for kind in get_args(Kind):
        folder = root / "data/raw" / kind
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".gitkeep").touch()  # git would lose an empty folder, and DVC needs it

        example_file = EXAMPLE / f"{kind}.jsonl"
        if with_example and example_file.exists():
            shutil.copyfile(example_file, folder / example_file.name)
    if with_example:
        shutil.copyfile(EXAMPLE / "README.md", root / "data/raw/README.md")


def _extend_gitignore(root: Path) -> None:
    with (root / ".gitignore").open("a", encoding="utf-8") as gitignore:
        has_user_lines = gitignore.tell() > 0
        if has_user_lines:
            gitignore.write("\n")
        gitignore.write((TEMPLATE / "gitignore").read_text(encoding="utf-8"))


def _checked_settings(root: Path, blank: bool, changes: Mapping[str, Any]) -> Settings:
    """Return the settings of a new workspace: those in the folder, or else the defaults or the example's."""
    if _has_settings(root):
        settings = load_settings(root, changes)
    elif blank:
        settings = build_settings({}, changes)
    else:
        settings = build_settings(read_yaml(EXAMPLE / "settings.yaml"), changes)
    check_links(root, settings.params)
    return settings


def _has_settings(root: Path) -> bool:
    return (root / PARAMS_FILE).exists() or (root / CLUSTER_FILE).exists()


def create_workspace(root: Path, blank: bool, changes: Mapping[str, Any], recipe: str | None = None) -> bool:
    """Make a workspace in `root`, and return whether it got the example's data.

    `changes` are settings by dotted key. Settings and data that the folder already holds are kept, and take the
    example's place. So do those of a `recipe`, whose data is left out of a `blank` workspace.
    """
    _require_can_create(root)
    was_empty = not root.exists() or not any(root.iterdir())

    # Settings that are refused leave nothing behind.
    with ExitStack() as undone_on_error:
        if recipe is not None:
            undone_on_error.enter_context(recipe_copied(recipe, root, with_data=not blank))
        settings = _checked_settings(root, blank, changes)

    has_settings = _has_settings(root)
    with_example = not blank and not has_settings and not (root / "data/raw").exists()
    try:
        root.mkdir(parents=True, exist_ok=True)
        _write_raw_data(root, with_example)
        shutil.copyfile(TEMPLATE / "round.yaml", root / ROUND_FILE)
    except OSError as error:
        raise InputError(f"Cannot write to {root}: {error.strerror}.") from None

    if has_settings:
        settings = adopt_settings(root, changes)
    else:
        write_settings(root, settings)
    refresh_links(root, settings.params)

    _extend_gitignore(root)
    git(root, "init", "--quiet")
    if not (root / ".dvc").exists():
        init_repository(root)
    if not (root / "prefect.yaml").exists():
        shutil.copyfile(TEMPLATE / "prefect.yaml", root / "prefect.yaml")
    write_dvc_file(root)

    if was_empty:
        git(root, "add", "--all")
        git(root, *author_options(root), "commit", "--quiet", "--message", "Start an RLHF workspace")
    return with_example


def mixed_with_example(root: Path) -> list[str]:
    """List the unchanged example files that still lie beside the user's own data, which is rarely intended."""
    mixed = []
    for original in sorted(EXAMPLE.glob("*.jsonl")):
        copy = root / "data/raw" / original.stem / original.name
        has_other_files = any(path != copy for path in copy.parent.glob("[!.]*"))
        if has_other_files and copy.is_file() and filecmp.cmp(copy, original, shallow=False):
            mixed.append(str(copy.relative_to(root)))
    return mixed


def stage_names(root: Path) -> list[str]:
    """List the stages in `dvc.yaml`, including the user's own."""
    return list(read_yaml(root / DVC_FILE).get("stages", {}))
