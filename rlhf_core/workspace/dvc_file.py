"""`dvc.yaml`, as it follows from the table of stages.

A model that a later setting chooses is named through that setting, as `models/${ppo.start}`, so that DVC runs the
stages in the right order. DVC has no defaults, so that spelling is used only while `params.yaml` writes the key out.
"""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml.comments import CommentedMap, CommentedSeq

from ..config.files import PARAMS_FILE
from ..config.round import ROUND_FILE
from ..config.yaml_files import read_yaml, write_yaml
from ..stages.table import STAGES, StageDef
from .dvc_records import written_value

DVC_FILE = "dvc.yaml"
_HEADER = """The pipeline's only graph: `rlhf run` and `dvc repro` both follow it. Settings go in params.yaml.
data/links holds links to the local models and code that the settings name, so that DVC sees them change.
You can add stages and comments of your own. `rlhf upgrade` keeps them."""


def _listed(items: Any) -> CommentedSeq:
    """A list that is written on one line if it is short and plain."""
    listed = CommentedSeq(copy.deepcopy(items))
    if len(str(items)) < 90 and not {"$", "{"} & set(str(items)):
        listed.fa.set_flow_style()
    return listed


def _spellings(stage: StageDef, params: Mapping[str, Any]) -> dict[str, str]:
    """Map each spelling of a chosen dependency to the one that suits `params.yaml`."""
    spellings: dict[str, str] = {}
    for default, key in stage.chosen.items():
        variable = f"models/${{{key}}}"
        spellings |= dict.fromkeys((default, variable), default if written_value(params, key) is ... else variable)
    return spellings


def respell_chosen(entries: Mapping[str, Any], params: Mapping[str, Any]) -> list[str]:
    """Bring the chosen dependencies among the stages of `dvc.yaml` in line with `params.yaml`. Says what changed."""
    changes = []
    for name, stage in STAGES.items():
        spellings, listed = _spellings(stage, params), entries.get(name, {}).get("deps", [])
        for index, path in enumerate(listed):
            if spellings.get(path, path) != path:
                if getattr(listed, "anchor", None) and listed.anchor.value:  # other stages share that list
                    listed = entries[name]["deps"] = list(listed)
                listed[index] = spellings[path]
                changes.append(f"{name} depends on {spellings[path]}")
    return changes


def update_chosen(root: Path) -> None:
    document = read_yaml(root / DVC_FILE)
    if respell_chosen(document.get("stages", {}), read_yaml(root / PARAMS_FILE)):
        write_yaml(root / DVC_FILE, document, indent_lists=True)


def stage_entry(stage: StageDef, params: Mapping[str, Any]) -> dict[str, Any]:
    deps = [_spellings(stage, params).get(path, path) for path in stage.deps]
    lists = {"deps": deps, "params": stage.params, "outs": stage.outs, "metrics": [f"metrics/{stage.name}.json"]}
    if stage.plot:
        lists["plots"] = [{f"plots/{stage.name}.json": {"x": "step", "y": stage.plot}}]
    return {"cmd": f"rlhf stage {stage.name}", **{key: _listed(items) for key, items in lists.items()}}


def write_dvc_file(root: Path) -> None:
    params = read_yaml(root / PARAMS_FILE)
    stages = CommentedMap({name: stage_entry(stage, params) for name, stage in STAGES.items()})
    for name in list(stages)[1:]:
        stages.yaml_set_comment_before_after_key(name, before="\n")
    document = CommentedMap(vars=[ROUND_FILE], stages=stages)
    document.yaml_set_start_comment(_HEADER)
    write_yaml(root / DVC_FILE, document, indent_lists=True)
