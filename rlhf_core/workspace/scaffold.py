"""Making a workspace, and finding one."""

import logging
import shutil
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, get_args

from ..config.data import Kind
from ..config.files import (
    CLUSTER_FILE,
    PARAMS_FILE,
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
from .dvc.pipeline_file import write_dvc_file
from .git import git, identity
from .inputs.links import check_links, refresh_links

TEMPLATE = Path(__file__).parent / "template"
EXAMPLE = Path(__file__).parent / "example"


def find_workspace(start: Path) -> Path:
    """Return the workspace that `start` lies in. One that a later release has upgraded is refused."""
    start = start.resolve()
    for folder in (start, *start.parents):
        if (folder / "dvc.yaml").exists() and (folder / ROUND_FILE).exists():
            stated = None
            with suppress(InputError):  # `rlhf explain` has to work beside a broken settings file
                stated = workspace_format(folder)
            require_format(PARAMS_FILE, stated, FORMAT)
            return folder
    raise InputError(f"{start} is not in a workspace. `rlhf init DIR` makes one.")


def _start_dvc(root: Path) -> None:
    from dvc.repo import Repo

    logging.getLogger("dvc").setLevel(logging.CRITICAL)
    with Repo.init(str(root)) as repository, repository.config.edit() as config:
        config["core"].update(analytics=False, check_update=False)


def _write_data(root: Path, example: bool) -> None:
    for kind in get_args(Kind):
        folder = root / "data/raw" / kind
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".gitkeep").touch()  # git would lose an empty folder, and DVC needs it
        if example and (EXAMPLE / f"{kind}.jsonl").exists():
            shutil.copyfile(EXAMPLE / f"{kind}.jsonl", folder / f"{kind}.jsonl")
    if example:
        shutil.copyfile(EXAMPLE / "README.md", root / "data/raw/README.md")
    shutil.copyfile(TEMPLATE / "round.yaml", root / ROUND_FILE)


def create_workspace(root: Path, blank: bool, changes: Mapping[str, Any]) -> bool:
    """Make a workspace in `root`, and return whether it got the example.

    Settings and data that the folder already holds are kept, and take the example's place.
    """
    if shutil.which("git") is None:
        raise InputError("git is not installed. Install the system package `git`.")
    if root.exists() and not root.is_dir():
        raise InputError(f"{root} is a file.")
    for name in ("dvc.yaml", ROUND_FILE):
        if (root / name).exists():
            raise InputError(f"{root} already holds {name}. Name a new folder.")
    has_settings = (root / PARAMS_FILE).exists() or (root / CLUSTER_FILE).exists()
    example = not blank and not has_settings and not (root / "data/raw").exists()
    if has_settings:
        settings = load_settings(root, changes)
    else:
        settings = build_settings({} if blank else read_yaml(EXAMPLE / "settings.yaml"), changes)
    check_links(root, settings.params)
    was_empty = not root.exists() or not any(root.iterdir())
    try:
        root.mkdir(parents=True, exist_ok=True)
        _write_data(root, example)
    except OSError as error:
        raise InputError(f"Cannot write to {root}: {error.strerror}.") from None
    if has_settings:
        settings = adopt_settings(root, changes)
    else:
        write_settings(root, settings)
    refresh_links(root, settings.params)
    with (root / ".gitignore").open("a", encoding="utf-8") as ignored:
        if ignored.tell():
            ignored.write("\n")
        ignored.write((TEMPLATE / "gitignore").read_text(encoding="utf-8"))
    git(root, "init", "--quiet")
    if not (root / ".dvc").exists():
        _start_dvc(root)
    if not (root / "prefect.yaml").exists():
        shutil.copyfile(TEMPLATE / "prefect.yaml", root / "prefect.yaml")
    write_dvc_file(root)
    if was_empty:
        git(root, "add", "--all")
        git(root, *identity(root), "commit", "--quiet", "--message", "Start an RLHF workspace")
    return example


def mixed_with_example(root: Path) -> list[str]:
    """Example files that still lie beside the user's own, which is rarely meant."""
    mixed = []
    for original in sorted(EXAMPLE.glob("*.jsonl")):
        copy = root / "data/raw" / original.stem / original.name
        beside = [path for path in copy.parent.glob("[!.]*") if path != copy]
        may_be_mixed = beside and copy.is_file() and copy.stat().st_size == original.stat().st_size
        if may_be_mixed and copy.read_bytes() == original.read_bytes():
            mixed.append(str(copy.relative_to(root)))
    return mixed


def stage_names(root: Path) -> list[str]:
    return list(read_yaml(root / "dvc.yaml").get("stages", {}))
