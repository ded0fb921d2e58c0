"""Bringing DVC's records of finished stages up to this release, so that DVC still takes those stages for done."""

import copy
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..config.files import PARAMS_FILE
from ..config.later_settings import LATER_DEFAULTS, spelled_like
from ..config.yaml_files import read_yaml, write_yaml
from ..stages.table import StageDef
from .graph import open_repository
from .imported import lock_entry

LOCK_FILE = "dvc.lock"


def written_value(params: Mapping[str, Any], key: str) -> Any:
    """Look a dotted key up in `params.yaml`. One that is left out gives `...`."""
    return functools.reduce(
        lambda block, name: block.get(name, ...) if isinstance(block, Mapping) else ..., key.split("."), params
    )


def upgraded_record(
    root: Path, record: Mapping[str, Any], stage: StageDef, params: Mapping[str, Any]
) -> dict[str, Any]:
    """Return a stage's entry of `dvc.lock` as this release would have written it for the same run.

    That run used none of the links and settings that came later, so they get their placeholders and defaults.
    The modules that its functions imported are taken to have been as they are now.
    """
    record = copy.deepcopy(dict(record))
    known = {dependency["path"] for dependency in record.get("deps", ())}
    for path in stage.added:
        if path in stage.deps and path not in known:
            entry = lock_entry(root, path, record.get("params", {}).get(PARAMS_FILE, {}))
            record["deps"] = sorted([*record.get("deps", ()), entry], key=lambda dependency: dependency["path"])
    if locked := record.get("params", {}).get(PARAMS_FILE):
        written = {key: written_value(params, key) for key in {*locked, *stage.settings}}
        # One that `dvc.yaml` names is always written, though the upgrade may not have got that far.
        written = {key: LATER_DEFAULTS.get(key) if value is ... else value for key, value in sorted(written.items())}
        record["params"][PARAMS_FILE] = spelled_like(locked, written)
    return record


def upgrade_run_cache(root: Path, stage: StageDef, command: str, params: Mapping[str, Any]) -> None:
    """File a stage's earlier runs under their upgraded inputs too, so that their settings still restore them."""
    from dvc.stage.cache import _get_cache_hash

    with open_repository(root) as repository:
        folder = Path(repository.stage_cache.cache_dir)
    # DVC takes the newest of the runs that have the same inputs, so their order is kept.
    for path in sorted(folder.glob("*/*/[!.]*"), key=lambda path: path.stat().st_mtime):
        if path.suffix or (old := read_yaml(path)).get("cmd") != command:
            continue
        record = upgraded_record(root, old, stage, params)
        inputs = _get_cache_hash(dict(record), key=True)
        target = folder / inputs[:2] / inputs / _get_cache_hash(record)
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            write_yaml(target, record)
