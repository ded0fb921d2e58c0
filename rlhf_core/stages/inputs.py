"""A stage's inputs across releases. What a later release added counts only once it is used."""

import hashlib
import json
from collections.abc import Callable, Mapping
from operator import attrgetter
from pathlib import Path
from typing import Any

from ..config.files import PARAMS_FILE
from ..config.later_settings import without_unused
from ..config.params import Params
from ..errors import InputError
from .pins import PINS, PLACEHOLDER, read_pin
from .table import JOBS

PLACEHOLDER_MD5 = hashlib.md5(PLACEHOLDER.encode(), usedforsecurity=False).hexdigest()
#: The hashes that the links to imported modules had when an upgrade began to track them.
ADOPTED_FILE = "data/links/adopted.json"


def adopted_hashes(root: Path) -> dict[str, str]:
    return json.loads((root / ADOPTED_FILE).read_bytes()) if (root / ADOPTED_FILE).exists() else {}


def essential_inputs(stage: str, inputs: Mapping[str, Any], root: Path | None = None) -> dict[str, Any]:
    """Drop the unused later links and settings, so that every release files a checkpoint under the same name.

    Imported modules that are as the upgrade of the workspace in `root` found them are dropped too.
    """
    added = JOBS[stage].added if stage in JOBS else ()
    adopted = adopted_hashes(root) if root else {}
    unchanged = [path for path in added if inputs.get(path) in (PLACEHOLDER_MD5, adopted.get(path))]
    kept = {path: value for path, value in inputs.items() if path not in unchanged}
    if PARAMS_FILE in kept:
        kept[PARAMS_FILE] = without_unused(kept[PARAMS_FILE])
    return kept


def require_tracked(
    root: Path, stage: str, params: Params, inputs: Mapping[str, Any], warn: Callable[[str], None]
) -> None:
    """Refuse to use a file whose edits DVC would not see, as under the `dvc.yaml` of an earlier release.

    Imported modules get only a warning, since that release ran with them untracked.
    """
    for key in JOBS[stage].chosen.values():
        if (model := f"models/{attrgetter(key)(params)}") not in inputs:
            raise InputError(f"{stage} now uses {model}, which this dvc.yaml does not track. Run `rlhf upgrade` first.")
    for path in JOBS[stage].added:
        if path not in inputs and ((root / path).is_symlink() or (path in PINS and read_pin(root, path))):
            raise InputError(f"{stage} now uses {path}, which this dvc.yaml does not track. Run `rlhf upgrade` first.")
        if (root / path).is_dir() and path not in inputs:
            warn(f"An edit to the imported modules in {path} will not rerun {stage} until you run `rlhf upgrade`.")
