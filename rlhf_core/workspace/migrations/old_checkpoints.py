"""Finds the checkpoints of formats 1 and 2. Their folders have no label, and are named by a digest of the run's inputs.

That digest is computed here exactly as those formats did it.
"""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...config.files import PARAMS_FILE
from ...storage.checkpoints import checkpoints_in, read_manifest
from ...storage.chunks import DamagedError
from ...storage.runs import WorkspaceStore, digest_of, family_of
from ...storage.store import Store
from ..dvc.run_records import Inputs
from .format_2 import PLACEHOLDER_MD5, added_links

#: Format 2 kept the hashes here that imported modules had when it began to track them.
ADOPTED_FILE = "data/links/adopted.json"

#: The settings that format 2 added, with their defaults. A setting at its default stayed out of the digest.
_FORMAT_2_DEFAULTS: dict[str, Any] = {
    "data.sources.columns.responses": None,
    "data.sources.columns.scores": None,
    "data.sources.columns.ranks": None,
    "data.sources.columns.reasoning": None,
    "data.sources.columns.chosen_reasoning": None,
    "data.sources.columns.rejected_reasoning": None,
    "model.template_args": {},
    "sft.lora.quantize": None,
    "reward.lora.quantize": None,
    "ppo.lora.quantize": None,
    "ppo.teacher": None,
    "ppo.environment": None,
    "ppo.loss": None,
    "ppo.advantage": None,
    "ppo.clip_low": None,
    "ppo.clip_high": None,
    "ppo.averaging": None,
    "ppo.max_resamples": None,
    "ppo.overlong_share": None,
    "ppo.kl_penalty": None,
    "ppo.validate_every": None,
    "ppo.start": "sft",
    "ppo.max_turns": 8,
    "ppo.max_staleness": 0,
    "ppo.extend": "auto",
    "ppo.overlong_penalty": 1.0,
    "ppo.entropy_coef": 0.0,
    "ppo.validation_prompts": 256,
    "ppo.keep": "last",
    "dpo.lora.quantize": None,
    "dpo.good_weight": 1.0,
    "dpo.bad_weight": 1.0,
    "dpo.only_ratings": False,
    "evaluate.pass_part": None,
    "evaluate.samples_per_prompt": 1,
    "evaluate.pass_score": 1.0,
}


def _without_format_2_defaults(values: Any, block: str = "") -> Any:
    """Copy settings without those that stayed out of the digest. `block` is the dotted key of `values`."""
    if isinstance(values, list):
        return [_without_format_2_defaults(item, block) for item in values]
    if not isinstance(values, Mapping):
        return values

    kept = {}
    for name, value in values.items():
        key = f"{block}.{name}".lstrip(".")
        is_left_out = key in _FORMAT_2_DEFAULTS and _FORMAT_2_DEFAULTS[key] == value
        if not is_left_out:
            kept[name] = _without_format_2_defaults(value, key)
    return kept


def _digested_inputs(root: Path, stage: str, inputs: Inputs) -> Inputs:
    """Return the part of a run's inputs that went into the digest. What format 2 added counted only once it changed."""
    adopted_hashes = {}
    if (root / ADOPTED_FILE).exists():
        adopted_hashes = json.loads((root / ADOPTED_FILE).read_bytes())

    digested = dict(inputs)
    for link in added_links(stage):
        if link in inputs and inputs[link] in (PLACEHOLDER_MD5, adopted_hashes.get(link)):
            del digested[link]
    digested[PARAMS_FILE] = _without_format_2_defaults(inputs.get(PARAMS_FILE, {}))
    return digested


def old_name(root: Path, stage: str, inputs: Inputs) -> str:
    """Return the name of the folders in which a run with these inputs kept its checkpoints and its samples."""
    return digest_of(_digested_inputs(root, stage, inputs))


def newest_state(place: Store) -> Any:
    """Return the driver's state in a folder's newest complete checkpoint, or None if it has none."""
    for checkpoint in reversed(checkpoints_in(place)):
        with suppress(FileNotFoundError, DamagedError):
            return read_manifest(checkpoint)["state"]
    return None


def old_runs(store: WorkspaceStore, stage: str, known: Sequence[Inputs]) -> Iterator[tuple[Store, Inputs]]:
    """Yield each unlabelled folder of a stage that can be matched to one of the `known` inputs, with those inputs.

    A folder of `ppo` also matches inputs that differ only in the number of steps.
    """
    by_name = {}
    by_family = {}
    for inputs in known:
        digested = _digested_inputs(store.root, stage, inputs)
        by_name[digest_of(digested)] = inputs
        by_family[digest_of(family_of(digested))] = inputs

    for run in store.runs(stage):
        if run.inputs:  # it has a label
            continue
        if run.place.name in by_name:
            yield run.place, by_name[run.place.name]
        elif stage == "ppo":
            state = newest_state(run.place) or {}
            family = state.get("family")
            if family in by_family:
                inputs = copy.deepcopy(by_family[family])
                inputs[PARAMS_FILE]["ppo"]["steps"] = None  # not known, and it need not be
                yield run.place, inputs
