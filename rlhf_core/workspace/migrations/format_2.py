"""Converts to format 2, which added links for the user's functions and their imports, the teacher and judgements."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ...config.files import PARAMS_FILE
from ...stage_inputs.snapshots import PLACEHOLDER
from ..dvc.pipeline_file import add_missing
from ..dvc.run_records import Inputs
from ..inputs.user_imports import workspace_files
from .upgraded import UpgradedWorkspace

#: The links that each stage gained, by their names in `data/links`.
_ADDED_LINKS = {
    "reward": ["reward_imports", "judged_pairs"],
    "ppo": [
        "ppo_loss",
        "ppo_advantage",
        "ppo_imports",
        "scoring_imports",
        "ppo_teacher",
        "ppo_environment",
        "ppo_round",
    ],
    "evaluate_ppo": ["scoring_imports", "judge_imports", "ppo_round"],
    "rollout": ["scoring_imports"],
    "dpo": ["dpo_loss", "dpo_imports", "ratings"],
    "evaluate_dpo": ["scoring_imports", "judge_imports"],
}


def added_links(stage: str) -> list[str]:
    """Return the paths of the links that a stage gained in this format."""
    return [f"data/links/{name}" for name in _ADDED_LINKS.get(stage, [])]


def _md5(content: bytes) -> str:
    return hashlib.md5(content, usedforsecurity=False).hexdigest()


PLACEHOLDER_MD5 = _md5(PLACEHOLDER.encode())


def hash_of_link(files: Mapping[str, Path]) -> str:
    """Return the hash that DVC gives a folder of links to these files or, if there are none, the placeholder."""
    if not files:
        return PLACEHOLDER_MD5

    listing = [{"md5": _md5(file.read_bytes()), "relpath": name} for name, file in sorted(files.items())]
    return _md5(json.dumps(listing).encode()) + ".dir"


def migrate_entry(stage: str, entry: dict[str, Any]) -> None:
    """Add the new links to a stage's entry in `dvc.yaml`."""
    add_missing(entry, "deps", added_links(stage))


def migrate_inputs(stage: str, inputs: Inputs, workspace: UpgradedWorkspace) -> None:
    """Add the new links to a recorded run's inputs. Imported modules are taken as they are now."""
    for link in added_links(stage):
        if link not in inputs:
            inputs[link] = hash_of_link(workspace_files(workspace.root, link, inputs.get(PARAMS_FILE, {})))
