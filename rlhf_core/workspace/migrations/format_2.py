"""Format 2 brought links for the user's functions and their imports, the teacher, the environment and judgements."""

import hashlib
import json
from pathlib import Path
from typing import Any

from ...config.files import PARAMS_FILE
from ...stage_inputs.snapshots import PLACEHOLDER
from ..dvc.run_records import Inputs
from ..inputs.user_imports import imported_files
from .entries import add_missing
from .upgraded import Upgraded

_NAMES = {
    "reward": "reward_imports judged_pairs",
    "ppo": "ppo_loss ppo_advantage ppo_imports scoring_imports ppo_teacher ppo_environment ppo_round",
    "evaluate_ppo": "scoring_imports judge_imports ppo_round",
    "rollout": "scoring_imports",
    "dpo": "dpo_loss dpo_imports ratings",
    "evaluate_dpo": "scoring_imports judge_imports",
}
ADDED_LINKS = {stage: [f"data/links/{name}" for name in names.split()] for stage, names in _NAMES.items()}


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


PLACEHOLDER_MD5 = _md5(PLACEHOLDER.encode())


def _hash_of_link(root: Path, link: str, params: dict[str, Any]) -> str:
    """DVC's hash of a new link, for a run that used nothing there. Imported modules are taken as they are now."""
    files = sorted(imported_files(root, link, params).items())
    if not files:
        return PLACEHOLDER_MD5
    listing = json.dumps([{"md5": _md5(file.read_bytes()), "relpath": name} for name, file in files])
    return f"{_md5(listing.encode())}.dir"


def migrate_entry(stage: str, entry: dict[str, Any]) -> None:
    add_missing(entry, "deps", ADDED_LINKS.get(stage, []))


def migrate_inputs(stage: str, inputs: Inputs, workspace: Upgraded) -> None:
    for link in ADDED_LINKS.get(stage, ()):
        if link not in inputs:
            inputs[link] = _hash_of_link(workspace.root, link, inputs.get(PARAMS_FILE, {}))
