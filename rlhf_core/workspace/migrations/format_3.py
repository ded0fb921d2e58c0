"""Converts to format 3.

It writes every setting out, replaces three wrong defaults, and has each stage depend on the targets of its links.
"""

from pathlib import Path
from typing import Any

from ...config.documents import fill_missing, value_at
from ...config.files import PARAMS_FILE
from ...config.migrations import migrate_params, migrate_round
from ...config.params import Params
from ...config.round import ROUND_FILE
from ...stages.table import STAGES
from ...storage.lineage import TARGETS_FILE
from ..dvc.pipeline_file import add_missing, editable_list, stage_entry
from ..dvc.run_records import Inputs
from ..inputs.link_targets import targets_of
from ..inputs.user_imports import IMPORT_LINKS, imported_files, workspace_files
from .format_2 import hash_of_link
from .upgraded import UpgradedWorkspace

_VALIDATION_SETTINGS = ("ppo.validate_every", "ppo.validation_prompts")
_TURN_SETTINGS = ("ppo.max_turns", "ppo.max_turn_tokens")
#: The settings that each stage newly depends on, in the order of the table of stages.
_ADDED_SETTINGS = {
    "prepare": ("tasks",),
    "ppo": ("tasks",),
    "evaluate_ppo": (*_VALIDATION_SETTINGS, "tasks"),
    "rollout": ("tasks", *_TURN_SETTINGS),
    "evaluate_dpo": (*_VALIDATION_SETTINGS, "tasks", *_TURN_SETTINGS),
}


def has_targets(entry: dict[str, Any]) -> bool:
    """Return whether a stage's entry in `dvc.yaml` depends on `targets.yaml`, which shows that it has this format."""
    return any(isinstance(item, dict) and TARGETS_FILE in item for item in entry.get("params", ()))


def migrate_entry(stage: str, entry: dict[str, Any]) -> None:
    """Add the new settings and `targets.yaml` to a stage's entry in `dvc.yaml`, and let `ppo` follow `ppo.start`."""
    if stage == "ppo" and "models/sft" in entry.get("deps", ()):
        deps = editable_list(entry, "deps")
        deps[deps.index("models/sft")] = "models/${ppo.start}"

    targets = stage_entry(STAGES[stage])["params"][-1]
    add_missing(entry, "params", [*_ADDED_SETTINGS.get(stage, ()), targets])


def _add_importable_modules(inputs: Inputs, root: Path) -> None:
    """Count the modules from outside the workspace as the run's inputs, as they are now. A stale link stays stale."""
    values = inputs[PARAMS_FILE]
    for link in IMPORT_LINKS:
        if inputs.get(link) == hash_of_link(workspace_files(root, link, values)):
            inputs[link] = hash_of_link(imported_files(root, link, values))


def migrate_inputs(stage: str, inputs: Inputs, workspace: UpgradedWorkspace) -> None:
    """Convert the settings among a recorded run's inputs, and add the targets of its links."""
    values = inputs.setdefault(PARAMS_FILE, {})
    migrate_params(values)

    defaults = Params().model_dump(mode="json")
    defaults_of_its_blocks = {block: defaults[block] for block in values if block in defaults}
    fill_missing(values, defaults_of_its_blocks)
    for key in _ADDED_SETTINGS.get(stage, ()):
        values[key] = value_at(workspace.settings.params.model_dump(mode="json"), key)

    _add_importable_modules(inputs, workspace.root)
    migrate_round(inputs.get(ROUND_FILE, {}).get("round"))

    targets = targets_of(workspace.root, values, workspace.commits)
    inputs[TARGETS_FILE] = {link: targets[link] for link in STAGES[stage].named_links}
