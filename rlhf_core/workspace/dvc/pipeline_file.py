"""Sets up DVC in a new workspace, writes `dvc.yaml` from the table of stages, and edits the entries in it."""

import copy
import logging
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


def init_repository(root: Path) -> None:
    """Run `dvc init`, and turn off DVC's analytics and its check for updates."""
    from dvc.repo import Repo

    logging.getLogger("dvc").setLevel(logging.CRITICAL)
    with Repo.init(str(root)) as repository, repository.config.edit() as config:
        config["core"].update(analytics=False, check_update=False)


def _yaml_list(items: Any) -> CommentedSeq:
    """Copy a list for writing. It goes on one line if it is short, and holds no mapping and no `${...}`."""
    yaml_list = CommentedSeq(copy.deepcopy(items))
    text = str(items)
    if len(text) < 90 and "$" not in text and "{" not in text:
        yaml_list.fa.set_flow_style()

    for item in yaml_list:
        if isinstance(item, dict):
            inner_lists = {key: _yaml_list(value) for key, value in item.items() if isinstance(value, list)}
            item.update(inner_lists)
    return yaml_list


def stage_entry(stage: StageDef) -> dict[str, Any]:
    """Return a stage's entry in `dvc.yaml`. The last of its `params` names the links whose targets it depends on."""
    entry = {
        "cmd": f"rlhf stage {stage.name}",
        "deps": _yaml_list(stage.deps),
        "params": _yaml_list([*stage.params, {TARGETS_FILE: stage.named_links}]),
        "outs": _yaml_list(stage.outs),
        "metrics": _yaml_list([f"metrics/{stage.name}.json"]),
    }
    if stage.plot:
        entry["plots"] = _yaml_list([{f"plots/{stage.name}.json": {"x": "step", "y": stage.plot}}])
    return entry


def write_dvc_file(root: Path) -> None:
    """Write the `dvc.yaml` of a new workspace."""
    stages = CommentedMap({name: stage_entry(stage) for name, stage in STAGES.items()})
    for name in list(stages)[1:]:
        stages.yaml_set_comment_before_after_key(name, before="\n")  # a blank line between two stages

    document = CommentedMap(vars=[ROUND_FILE], stages=stages)
    document.yaml_set_start_comment(_HEADER)
    write_yaml(root / DVC_FILE, document, indent_lists=True)


def editable_list(entry: dict[str, Any], key: str) -> list[Any]:
    """Return a list in a stage's entry, such as `deps`, to be changed in place. That keeps the user's comments.

    A list that other stages share through a YAML anchor is copied first.
    """
    items = entry.setdefault(key, [])
    anchor = getattr(items, "anchor", None)
    if anchor and anchor.value:
        entry[key] = list(items)
    return entry[key]


def add_missing(entry: dict[str, Any], key: str, items: list[Any]) -> None:
    """Append to a list in a stage's entry the items that it lacks."""
    missing = [item for item in items if item not in entry.get(key, ())]
    if missing:
        editable_list(entry, key).extend(missing)
