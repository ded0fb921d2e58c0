"""Finds the checkpoints of formats 1 and 2, whose folders have no label and are named by a digest of their inputs."""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...config.files import PARAMS_FILE
from ...storage.checkpoints import read_manifest, steps_in
from ...storage.chunks import DamagedError
from ...storage.runs import WorkspaceStore, digest_of, family_of
from ...storage.store import Store
from ..dvc.run_records import Inputs
from .format_2 import ADDED_LINKS, PLACEHOLDER_MD5

#: Format 2 kept the hashes here that imported modules had when it began to track them.
ADOPTED_FILE = "data/links/adopted.json"

_NULL_KEYS = {
    "data.sources.columns": "responses scores ranks reasoning chosen_reasoning rejected_reasoning",
    "ppo": "teacher environment loss advantage clip_low clip_high averaging max_resamples overlong_share kl_penalty "
    "validate_every",
    "evaluate": "pass_part",
    **dict.fromkeys(("sft.lora", "reward.lora", "ppo.lora", "dpo.lora"), "quantize"),
}
#: The settings that format 2 brought. At these values, they stayed out of the digest.
_LEFT_OUT: dict[str, Any] = {
    **{f"{block}.{name}": None for block, names in _NULL_KEYS.items() for name in names.split()},
    "model.template_args": {},
    "ppo.start": "sft",
    "ppo.max_turns": 8,
    "ppo.max_staleness": 0,
    "ppo.extend": "auto",
    "ppo.overlong_penalty": 1.0,
    "ppo.entropy_coef": 0.0,
    "ppo.validation_prompts": 256,
    "ppo.keep": "last",
    "dpo.good_weight": 1.0,
    "dpo.bad_weight": 1.0,
    "dpo.only_ratings": False,
    "evaluate.samples_per_prompt": 1,
    "evaluate.pass_score": 1.0,
}


def _as_digested(values: Any, block: str = "") -> Any:
    if isinstance(values, list):
        return [_as_digested(item, block) for item in values]
    if not isinstance(values, Mapping):
        return values
    kept = {}
    for name, value in values.items():
        key = f"{block}.{name}".lstrip(".")
        if _LEFT_OUT.get(key, ...) != value:
            kept[name] = _as_digested(value, key)
    return kept


def _digested_inputs(root: Path, stage: str, inputs: Inputs) -> Inputs:
    adopted = json.loads((root / ADOPTED_FILE).read_bytes()) if (root / ADOPTED_FILE).exists() else {}
    unused = [link for link in ADDED_LINKS.get(stage, ()) if inputs.get(link) in (PLACEHOLDER_MD5, adopted.get(link))]
    kept = {path: value for path, value in inputs.items() if path not in unused}
    return kept | {PARAMS_FILE: _as_digested(kept.get(PARAMS_FILE, {}))}


def old_name(root: Path, stage: str, inputs: Inputs) -> str:
    """The name of the folders in which a run with these inputs kept its checkpoints and its samples."""
    return digest_of(_digested_inputs(root, stage, inputs))


def newest_state(place: Store) -> Any:
    """The driver's state in a folder's newest whole checkpoint, if it has one."""
    for step in reversed(steps_in(place)):
        with suppress(FileNotFoundError, DamagedError):
            return read_manifest(step)["state"]
    return None


def old_runs(store: WorkspaceStore, stage: str, known: Sequence[Inputs]) -> Iterator[tuple[Store, Inputs]]:
    """Yield the stage's folders that are those of runs with the `known` inputs, or with other steps, and the inputs."""
    root = store.root
    by_name = {old_name(root, stage, inputs): inputs for inputs in known}
    by_family = {digest_of(family_of(_digested_inputs(root, stage, inputs))): inputs for inputs in known}
    for run in store.runs(stage):
        if run.inputs:
            continue
        if run.place.name in by_name:
            yield run.place, by_name[run.place.name]
        elif stage == "ppo" and (family := (newest_state(run.place) or {}).get("family")) in by_family:
            inputs = copy.deepcopy(by_family[family])
            inputs[PARAMS_FILE]["ppo"]["steps"] = None  # not known, and it need not be
            yield run.place, inputs
