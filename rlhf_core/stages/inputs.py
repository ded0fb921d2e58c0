"""A stage's inputs across releases. What a later release added counts only once it is used."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..config.files import PARAMS_FILE
from ..config.later_settings import without_unused
from ..errors import InputError
from .table import STAGES

#: What a path in `data/links` holds while the settings name no local file for it, and DVC's hash of that.
PLACEHOLDER = "The settings name nothing local here.\n"
PLACEHOLDER_MD5 = hashlib.md5(PLACEHOLDER.encode(), usedforsecurity=False).hexdigest()


def essential_inputs(stage: str, inputs: Mapping[str, Any]) -> dict[str, Any]:
    """Drop the unused later links and settings, so that every release files a checkpoint under the same name."""
    added = STAGES[stage].added if stage in STAGES else ()
    kept = {path: value for path, value in inputs.items() if not (path in added and value == PLACEHOLDER_MD5)}
    if PARAMS_FILE in kept:
        kept[PARAMS_FILE] = without_unused(kept[PARAMS_FILE])
    return kept


def require_tracked_links(root: Path, stage: str, inputs: Mapping[str, Any]) -> None:
    """Refuse to use a file whose edits DVC would not see, as under the `dvc.yaml` of an earlier release."""
    for path in STAGES[stage].added:
        if (root / path).is_symlink() and path not in inputs:
            raise InputError(f"{stage} now uses {path}, which this dvc.yaml does not track. Run `rlhf upgrade` first.")
