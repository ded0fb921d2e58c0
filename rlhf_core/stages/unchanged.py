"""Refuses to run a stage again for a setting that has no effect on it."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from ..config.documents import value_at
from ..config.files import PARAMS_FILE
from ..config.params import Params
from ..config.unused import Unused, unused_in_parts
from ..errors import InputError
from ..runtime.events import Reporter
from ..storage.lineage import read_record
from .handover import locked_inputs
from .table import StageDef


def _last_settings(root: Path, stage: StageDef) -> Mapping[str, Any]:
    """The settings of the stage's last run, by the keys that `dvc.yaml` names."""
    if stage.outs and (record := read_record(root / stage.outs[0])):
        return record["settings"]
    return locked_inputs(root, stage.name).get(PARAMS_FILE, {})


def _unused_by(stage: StageDef, params: Params) -> Iterator[Unused]:
    for unused in unused_in_parts(params):
        if unused.key in stage.settings or unused.key.partition(".")[0] in stage.settings:
            yield unused


def require_effect(root: Path, stage: StageDef, params: Params, report: Reporter) -> None:
    """Refuse a setting without effect that has changed since the last run. Before a first run, name such settings."""
    last = _last_settings(root, stage)
    for unused in _unused_by(stage, params):
        before = last.get(unused.key, value_at(last, unused.key))
        if before is ...:
            report.note(str(unused))
        elif before != unused.value:
            raise InputError(f"{unused} Set it back to {json.dumps(before)}.")
