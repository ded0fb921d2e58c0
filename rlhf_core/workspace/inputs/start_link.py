"""Puts the model that `ppo.start` names where `dvc.yaml` expects it.

The stage `ppo` depends on `models/${ppo.start}`. For `sft`, `dpo` and `champion` that is the model itself. For any
other model it is a symbolic link, so DVC's staleness, the lineage and the evaluation's baseline work alike for all.
"""

import os
import shutil
from contextlib import suppress
from pathlib import Path

from ...config.params import Params
from ...config.ppo import OWN_STARTS
from ...config.yaml_files import write_atomically
from ...errors import InputError
from ...models.files import ModelSource, find_model, is_hub_name, local_path
from ...models.hub_commits import pin_commits
from ...stages.table import OUTPUTS
from ...storage.journal import FOLDER
from ..experiments.stored_models import StoredModel, find_stored_model

#: Holds the files of a round's or an experiment's model, as links into DVC's cache.
_STORED = f"{FOLDER}/start"
#: Holds the path of the link, which tells it from those that the user made.
_LINK_RECORD = f"{FOLDER}/start-link"


def start_link(root: Path) -> Path | None:
    """Return the link that was made for `ppo.start`, if there is one."""
    record = root / _LINK_RECORD
    if not record.exists():
        return None
    link = root / record.read_text(encoding="utf-8")
    if not link.is_symlink():
        return None
    return link


def _remove_link(root: Path) -> None:
    """Delete the link, with the folders that were made only to hold it."""
    link = start_link(root)
    if link is None:
        return
    link.unlink()
    folder = link.parent
    while folder != root / "models" and not any(folder.iterdir()):
        folder.rmdir()
        folder = folder.parent


def _unlink_start(root: Path) -> None:
    _remove_link(root)
    shutil.rmtree(root / _STORED, ignore_errors=True)


def _stored_folder(root: Path, model: StoredModel) -> Path:
    """Return a folder with the files of a stored model. It appears whole or not at all."""
    folder = root / _STORED / model.md5
    if not (folder / "config.json").exists():
        shutil.rmtree(root / _STORED, ignore_errors=True)
        partial = root / _STORED / "partial"
        partial.mkdir(parents=True)
        model.link_into(root, partial)
        partial.rename(folder)
    return folder


def _find_start(root: Path, name: str, path: Path) -> Path:
    """Return the folder of the model that `name` means, which `dvc.yaml` expects at `path`."""
    if path.exists() and path != start_link(root):  # a folder of the user's in `models`
        return find_model(root, ModelSource("ppo.start", str(path)))

    source = ModelSource("ppo.start", name)
    folder = local_path(root, name)
    if folder and (folder / "config.json").exists():
        return find_model(root, source)

    stored = find_stored_model(root, name)
    if stored:
        return _stored_folder(root, stored)

    if not folder:
        if "/" not in name:
            raise InputError(f"ppo.start: there is no model {name}. `rlhf experiments` lists the experiments.")
        if is_hub_name(name):
            pin_commits(root, [f"{name}@main"], are_loaded=True)
    return find_model(root, source)


def _refuse_output(root: Path, name: str, path: Path) -> None:
    if any(path.is_relative_to(root / output) for output in OUTPUTS):
        raise InputError(
            f"ppo.start: the pipeline writes to {name}. Name sft, dpo or champion, or keep that model as an "
            "experiment with `rlhf run --name`, and name the experiment."
        )


def _link_start(root: Path, name: str) -> None:
    path = root / f"models/{name}"
    _refuse_output(root, name, path)
    _refuse_output(root, name, (root / Path(name).expanduser()).resolve())
    if start_link(root) != path:
        _remove_link(root)

    folder = _find_start(root, name, path)
    if path.resolve() == folder.resolve():
        return
    _remove_link(root)
    path.parent.mkdir(parents=True, exist_ok=True)
    (root / FOLDER).mkdir(exist_ok=True)
    write_atomically(root / _LINK_RECORD, str(path.relative_to(root)))
    if folder.is_relative_to(root):  # so that it holds in a copy of the workspace
        folder = Path(os.path.relpath(folder, path.parent))
    path.symlink_to(folder)


def link_start(root: Path, params: Params) -> None:
    """Make `models/${ppo.start}` the model that the setting names, or refuse the setting."""
    if params.ppo.start in OWN_STARTS:
        _unlink_start(root)
        return
    try:
        _link_start(root, params.ppo.start)
    except InputError:
        _unlink_start(root)  # it may point at an experiment that has been removed
        raise


def link_start_if_found(root: Path, params: Params) -> None:
    """Link `ppo.start` if its model is there. This is for work that may not reach RL, and need not stop for it."""
    with suppress(InputError):
        link_start(root, params)
