"""Format 3 writes every setting out, replaces three wrong defaults, and has each stage depend on its links' targets."""

from typing import Any

from ...config.documents import fill, value_at
from ...config.files import PARAMS_FILE
from ...config.migrations import migrate_params, migrate_round
from ...config.params import Params
from ...config.round import ROUND_FILE
from ...stages.table import STAGES
from ...storage.lineage import TARGETS_FILE
from ..dvc.pipeline_file import stage_entry
from ..dvc.run_records import Inputs
from ..inputs.link_targets import targets_of
from .entries import add_missing, own_list
from .upgraded import Upgraded

_ADDED_SETTINGS = dict.fromkeys(("evaluate_ppo", "evaluate_dpo"), ("ppo.validate_every", "ppo.validation_prompts"))


def has_targets(entry: dict[str, Any]) -> bool:
    """Whether a stage in `dvc.yaml` has this format."""
    return any(isinstance(item, dict) and TARGETS_FILE in item for item in entry.get("params", ()))


def migrate_entry(stage: str, entry: dict[str, Any]) -> None:
    if stage == "ppo" and "models/sft" in entry.get("deps", ()):
        deps = own_list(entry, "deps")
        deps[deps.index("models/sft")] = "models/${ppo.start}"
    targets = stage_entry(STAGES[stage])["params"][-1]
    add_missing(entry, "params", [*_ADDED_SETTINGS.get(stage, ()), targets])


def migrate_inputs(stage: str, inputs: Inputs, workspace: Upgraded) -> None:
    values = inputs.setdefault(PARAMS_FILE, {})
    migrate_params(values)
    defaults = Params().model_dump(mode="json")
    fill(values, {block: defaults[block] for block in values if block in defaults})
    for key in _ADDED_SETTINGS.get(stage, ()):
        values[key] = value_at(workspace.settings.params.model_dump(mode="json"), key)
    migrate_round(inputs.get(ROUND_FILE, {}).get("round"))
    targets = targets_of(workspace.root, values, workspace.commits)
    inputs[TARGETS_FILE] = {link: targets[link] for link in STAGES[stage].named_links}
