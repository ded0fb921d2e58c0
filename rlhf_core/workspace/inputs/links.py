"""`data/links`: fixed paths that stand for the local models and code that the settings name.

A hub name cannot be a DVC dependency, and a local model has to be one. So `dvc.yaml` depends on these paths, each a
symbolic link or a placeholder. DVC hashes dependencies after the command, so a stage that mends a stale link is
recorded with the right content and need not run again.
"""

import os
import shutil
from pathlib import Path

from ...config.algorithms import PREFERENCE_LOSSES
from ...config.params import Params
from ...config.yaml_files import write_whole
from ...errors import InputError
from ...models.files import local_path
from ...rewards.sources import local_files
from ...stage_inputs.snapshots import PLACEHOLDER, SNAPSHOTS
from ...stages.table import OUTPUTS
from .link_targets import write_targets
from .user_imports import IMPORT_LINKS, imported_files

LINKS = "data/links"


def _targets(root: Path, params: Params) -> dict[str, Path | None]:
    template, judge = params.model.chat_template, params.evaluate.judge
    targets = {
        "model": local_path(root, params.sft.from_ or params.model.name),
        "template": local_path(root, template) if template else None,
        "reward": local_files(root, params.reward.from_) if params.reward.from_ else None,
        "judge": local_files(root, judge.model) if judge else None,
        "dpo_loss": None if params.dpo.loss in PREFERENCE_LOSSES else local_files(root, params.dpo.loss),
        "ppo_loss": local_files(root, params.ppo.loss) if params.ppo.loss else None,
        "ppo_advantage": local_files(root, params.ppo.advantage) if params.ppo.advantage else None,
        "ppo_environment": local_files(root, params.ppo.environment) if params.ppo.environment else None,
        "ppo_teacher": local_path(root, str(params.ppo.teacher)) if params.ppo.needs.teacher else None,
        "scoring/.placeholder": None,
        **dict.fromkeys(
            Path(pin).name for pin in SNAPSHOTS
        ),  # made if they are missing, and otherwise left as they are
    }
    for number, extra in enumerate(params.scoring.extra):
        # Inside a folder, DVC follows links to files only.
        if found := local_files(root, extra.source):
            files = [path for path in found.iterdir() if path.is_file()] if found.is_dir() else [found]
            targets.update({f"scoring/{number}-{path.name}": path for path in files})
    for link in IMPORT_LINKS:
        name, imported = Path(link).name, imported_files(root, link, params.model_dump())
        targets.update({f"{name}/{file}": path for file, path in imported.items()} or dict.fromkeys([name]))
    return targets


def _link_text(root: Path, link: Path, target: Path) -> str:
    """Relative inside the workspace, so that it holds in a clone."""
    target = Path(os.path.normpath(target))
    if root.is_relative_to(target) or any(target.is_relative_to(root / output) for output in OUTPUTS):
        raise InputError(f"The settings name {target} as an input, but stages write there. Copy it elsewhere first.")
    return os.path.relpath(target, link.parent) if target.is_relative_to(root) else str(target)


def check_links(root: Path, params: Params) -> None:
    """Refuse settings whose links could not be made. Writes nothing."""
    root = root.resolve()
    for name, target in _targets(root, params).items():
        if target:
            _link_text(root, root / LINKS / name, target)


def refresh_links(root: Path, params: Params) -> list[str]:
    """Make the links agree with the settings. Returns those that now point elsewhere."""
    root = root.resolve()
    folder, targets, changed = root / LINKS, _targets(root, params), []
    for inner in {(folder / name).parent for name in targets} - {folder}:
        if inner.is_file():
            inner.unlink()
        inner.mkdir(parents=True, exist_ok=True)
        for path in inner.iterdir():
            if f"{inner.name}/{path.name}" not in targets:
                path.unlink()
                changed.append(f"{LINKS}/{inner.name}/{path.name}")
    for name, target in targets.items():
        link = folder / name
        wanted = _link_text(root, link, target) if target else None
        if (str(link.readlink()) == wanted) if link.is_symlink() else (wanted is None and link.is_file()):
            continue
        if wanted or link.is_symlink():
            changed.append(f"{LINKS}/{name}")
        if link.is_dir() and not link.is_symlink():  # a copy of a workspace may have turned the link into a folder
            shutil.rmtree(link)
        link.unlink(missing_ok=True)
        if wanted:
            link.symlink_to(wanted)
        else:
            write_whole(link, PLACEHOLDER)
    write_targets(root, params)
    return changed
