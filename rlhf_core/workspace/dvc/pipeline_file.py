"""`dvc.yaml`, as it follows from the table of stages."""

import copy
from pathlib import Path
from typing import Any

from ruamel.yaml.comments import CommentedMap, CommentedSeq

from ...config.round import ROUND_FILE
from ...config.yaml_files import write_yaml
from ...stages.table import STAGES, StageDef
from ...storage.lineage import TARGETS_FILE

DVC_FILE = "dvc.yaml"
_HEADER = """The pipeline's only graph: `rlhf run` and `dvc repro` both follow it. Settings go in params.yaml.
data/links holds links to the local models and code that the settings name, so that DVC sees them change.
You can add stages and comments of your own. `rlhf upgrade` keeps them."""


def _listed(items: Any) -> CommentedSeq:
    """A list that is written on one line if it is short and plain."""
    listed = CommentedSeq(copy.deepcopy(items))
    if len(str(items)) < 90 and not {"$", "{"} & set(str(items)):
        listed.fa.set_flow_style()
    for item in listed:
        if isinstance(item, dict):
            item.update({key: _listed(value) for key, value in item.items() if isinstance(value, list)})
    return listed


def stage_entry(stage: StageDef) -> dict[str, Any]:
    lists = {
        "deps": stage.deps,
        "params": [*stage.params, {TARGETS_FILE: stage.named_links}],
        "outs": stage.outs,
        "metrics": [f"metrics/{stage.name}.json"],
    }
    if stage.plot:
        lists["plots"] = [{f"plots/{stage.name}.json": {"x": "step", "y": stage.plot}}]
    return {"cmd": f"rlhf stage {stage.name}", **{key: _listed(items) for key, items in lists.items()}}


def write_dvc_file(root: Path) -> None:
    stages = CommentedMap({name: stage_entry(stage) for name, stage in STAGES.items()})
    for name in list(stages)[1:]:
        stages.yaml_set_comment_before_after_key(name, before="\n")
    document = CommentedMap(vars=[ROUND_FILE], stages=stages)
    document.yaml_set_start_comment(_HEADER)
    write_yaml(root / DVC_FILE, document, indent_lists=True)
