"""Maintains `data/links`: fixed paths that stand for the local models and code that the settings name.

A hub name cannot be a DVC dependency, and a local model has to be one. So `dvc.yaml` depends on these paths, each a
symbolic link or a placeholder. DVC hashes dependencies after the command, so a stage that mends a stale link is
recorded with the right content and need not run again.
"""

import os
import shutil
from pathlib import Path

from ...config.algorithms import PREFERENCE_LOSSES
from ...config.params import Params
from ...config.yaml_files import write_atomically
from ...errors import InputError
from ...models.files import local_path
from ...rewards.sources import local_files
from ...stage_inputs.snapshots import PLACEHOLDER, SNAPSHOTS
from ...stages.table import OUTPUTS
from .link_targets import write_targets
from .user_imports import IMPORT_LINKS, imported_files, scoring_sources

LINKS = "data/links"

#: What each path inside `data/links` should point at. None stands for a plain file: a placeholder or a snapshot.
Targets = dict[str, Path | None]


def _files_of(root: Path, source: str | None) -> Path | None:
    """Return the local file or folder of a reward, a judge or a user's function, if the setting names one."""
    if not source:
        return None
    return local_files(root, source)


def _single_links(root: Path, params: Params) -> Targets:
    """Return the targets of the links that each stand for one setting."""
    targets: Targets = {
        "model": local_path(root, params.sft.from_ or params.model.name),
        "template": None,
        "reward": _files_of(root, params.reward.from_),
        "judge": None,
        "dpo_loss": None,
        "ppo_loss": _files_of(root, params.ppo.loss),
        "ppo_advantage": _files_of(root, params.ppo.advantage),
        "ppo_environment": _files_of(root, params.ppo.environment),
        "ppo_teacher": None,
    }
    if params.model.chat_template:
        targets["template"] = local_path(root, params.model.chat_template)
    if params.evaluate.judge:
        targets["judge"] = local_files(root, params.evaluate.judge.model)
    if params.dpo.loss not in PREFERENCE_LOSSES:
        targets["dpo_loss"] = local_files(root, params.dpo.loss)
    if params.ppo.needs.teacher:
        targets["ppo_teacher"] = local_path(root, str(params.ppo.teacher))
    return targets


def _scoring_links(root: Path, params: Params) -> Targets:
    """Return the targets in the folder `scoring`, a link to each local file of an extra reward or a task's code."""
    targets: Targets = {"scoring/.placeholder": None}
    for number, name in enumerate(scoring_sources(params.model_dump())):
        source = local_files(root, name)
        if source is None:
            continue
        files = [source]
        if source.is_dir():  # inside a folder, DVC follows links to files only
            files = [path for path in source.iterdir() if path.is_file()]
        for file in files:
            targets[f"scoring/{number}-{file.name}"] = file
    return targets


def _import_links(root: Path, params: Params) -> Targets:
    """Return the targets for the modules that the user's functions import."""
    values = params.model_dump()
    targets: Targets = {}
    for link in IMPORT_LINKS:
        folder = Path(link).name
        files = imported_files(root, link, values)
        if not files:
            targets[folder] = None
        for name, file in files.items():
            targets[f"{folder}/{name}"] = file
    return targets


def _wanted_targets(root: Path, params: Params) -> Targets:
    """Return all paths that `data/links` should have under these settings, with their targets."""
    # A snapshot is made if it is missing, and otherwise left as it is.
    snapshots: Targets = {Path(snapshot).name: None for snapshot in SNAPSHOTS}
    return _single_links(root, params) | snapshots | _scoring_links(root, params) | _import_links(root, params)


def _link_text(root: Path, link: Path, target: Path) -> str:
    """Return the path to store in a symbolic link. Inside the workspace it is relative, so that it holds in a clone."""
    target = Path(os.path.normpath(target))
    contains_workspace = root.is_relative_to(target)
    is_in_an_output = any(target.is_relative_to(root / output) for output in OUTPUTS)
    if contains_workspace or is_in_an_output:
        raise InputError(f"The settings name {target} as an input, but stages write there. Copy it elsewhere first.")

    if target.is_relative_to(root):
        return os.path.relpath(target, link.parent)
    return str(target)


def check_links(root: Path, params: Params) -> None:
    """Refuse settings whose links could not be made. Writes nothing."""
    root = root.resolve()
    for name, target in _wanted_targets(root, params).items():
        if target:
            _link_text(root, root / LINKS / name, target)


def _prepare_subfolders(links_folder: Path, targets: Targets) -> list[str]:
    """Make the folders of links that `targets` needs. Delete the links in them that it lacks, and return those."""
    subfolders = {(links_folder / name).parent for name in targets} - {links_folder}

    deleted = []
    for subfolder in subfolders:
        if subfolder.is_file():  # it was a placeholder
            subfolder.unlink()
        subfolder.mkdir(parents=True, exist_ok=True)
        for path in subfolder.iterdir():
            name = f"{subfolder.name}/{path.name}"
            if name not in targets:
                path.unlink()
                deleted.append(f"{LINKS}/{name}")
    return deleted


def _is_up_to_date(link: Path, link_text: str | None) -> bool:
    """Return whether a path is a symbolic link with this text or, for None, a plain file."""
    if link.is_symlink():
        return str(link.readlink()) == link_text
    return link_text is None and link.is_file()


def _replace_link(link: Path, link_text: str | None) -> None:
    """Replace whatever is at a path by a symbolic link with this text or, for None, by a placeholder."""
    if link.is_dir() and not link.is_symlink():  # a copy of a workspace may have turned the link into a folder
        shutil.rmtree(link)
    link.unlink(missing_ok=True)

    if link_text:
        link.symlink_to(link_text)
    else:
        write_atomically(link, PLACEHOLDER)


def refresh_links(root: Path, params: Params) -> list[str]:
    """Make the links agree with the settings, and return those that now point elsewhere."""
    root = root.resolve()
    targets = _wanted_targets(root, params)
    changed = _prepare_subfolders(root / LINKS, targets)

    for name, target in targets.items():
        link = root / LINKS / name
        link_text = _link_text(root, link, target) if target else None
        if _is_up_to_date(link, link_text):
            continue
        if link_text or link.is_symlink():
            changed.append(f"{LINKS}/{name}")
        _replace_link(link, link_text)

    write_targets(root, params)
    return changed
