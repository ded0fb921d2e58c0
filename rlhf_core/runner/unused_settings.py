"""Refuses to run a stage again for a setting that has no effect on it."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..config.files import PARAMS_FILE
from ..config.params import Params
from ..config.unused import UnusedSetting, unused_in_parts
from ..errors import InputError
from ..runtime.events import Reporter
from ..stages.table import StageDef
from ..storage.lineage import read_record
from .outputs import locked_inputs


def _last_settings(root: Path, stage: StageDef) -> Mapping[str, Any]:
    """Return the settings of the stage's last run, by the keys that `dvc.yaml` names."""
    if stage.outs:
        record = read_record(root / stage.outs[0])
        if record:
            return record["settings"]
    return locked_inputs(root, stage.name).get(PARAMS_FILE, {})


def _unused_by(stage: StageDef, params: Params) -> dict[str, UnusedSetting]:
    """Return the stage's settings that have no effect under the others, by key."""
    by_key = {}
    for unused in unused_in_parts(params):
        block = unused.key.partition(".")[0]
        if unused.key in stage.settings or block in stage.settings:
            by_key[unused.key] = unused
    return by_key


def _by_dotted_key(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping) and value:
            flat |= _by_dotted_key(value, f"{prefix}{name}.")
        else:
            flat[prefix + name] = value
    return flat


def require_effect(root: Path, stage: StageDef, params: Params, report: Reporter) -> None:
    """Refuse a run whose only changed settings have no effect. Any other run names such settings in a note."""
    last = _by_dotted_key(_last_settings(root, stage))
    present = _by_dotted_key(params.model_dump(mode="json"))
    changed = {key for key, value in last.items() if key in present and present[key] != value}
    unused = _unused_by(stage, params)

    if changed and changed <= unused.keys():
        lines = [f"{unused[key]} Set it back to {json.dumps(last[key])}." for key in sorted(changed)]
        raise InputError("\n".join(lines))
    for key, setting in unused.items():
        if key in changed or key not in last:
            report.note(str(setting))
