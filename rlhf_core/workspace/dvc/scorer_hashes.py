"""Hashes what an evaluation stage is measured with, whether or not the model that it evaluates exists."""

import json
from pathlib import Path
from typing import Any

from ...config.files import PARAMS_FILE
from ...stage_inputs.model_locations import REWARD_MODEL, SFT_MODEL
from ...stage_inputs.snapshots import PPO_ROUND
from .repository import load_stages, open_repository


def scorer_hashes(root: Path, stage: str) -> dict[str, Any]:
    """Return DVC's hashes of an evaluation's prompts, scorers, benchmarks and SFT model, by path."""
    hashes = {}
    with open_repository(root) as repository:
        for dependency in load_stages(repository)[stage].deps:
            path = dependency.def_path
            is_evaluated = path.startswith("models/") and path not in (SFT_MODEL, REWARD_MODEL)
            if not is_evaluated and path not in (PARAMS_FILE, PPO_ROUND):
                hashes[path] = json.loads(json.dumps(dependency.get_hash().value, sort_keys=True))
    return hashes
