"""Refuses to run a stage again for a setting that has no effect on it."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..config.files import PARAMS_FILE
from ..config.params import Params
from ..config.unused import Unused, unused_in_parts
from ..errors import InputError
from ..runtime.events import Reporter
from ..stages.table import StageDef
from ..storage.lineage import read_record
from .outputs import locked_inputs


def _last_settings(root: Path, stage: StageDef) -> Mapping[str, Any]:
    """The settings of the stage's last run, by the keys that `dvc.yaml` names."""
    if stage.outs and (record := read_record(root / stage.outs[0])):
        return record["settings"]
    return locked_inputs(root, stage.name).get(PARAMS_FILE, {})


def _unused_by(stage: StageDef, params: Params) -> Iterator[Unused]:
    for unused in unused_in_parts(params):
        if unused.key in stage.settings or unused.key.partition(".")[0] in stage.settings:
            yield unused


def _flattened(values: Mapping[str, Any], block: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in values.items():
        if isinstance(value, Mapping) and value:
            yield from _flattened(value, f"{block}{name}.")
        else:
            yield block + name, value


def require_effect(root: Path, stage: StageDef, params: Params, report: Reporter) -> None:
    """Refuse a run whose only changed settings have no effect. Any other run names such settings."""
    last = dict(_flattened(_last_settings(root, stage)))
    present = dict(_flattened(params.model_dump(mode="json")))
    changed = {key for key, value in last.items() if present.get(key, value) != value}
    unused = {each.key: each for each in _unused_by(stage, params)}
    if changed and changed <= unused.keys():
        raise InputError("\n".join(f"{unused[key]} Set it back to {json.dumps(last[key])}." for key in sorted(changed)))
    for key, each in unused.items():
        if key in changed or key not in last:
            report.note(str(each))
