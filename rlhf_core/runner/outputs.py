"""Hands a finished stage's outputs to DVC, which takes minutes to record a large model and may be killed meanwhile.

The outputs stay under `.rlhf/finished`, as hard links that take no space, until `dvc.lock` has the run. A stage that
finds them there with the same inputs publishes them again.
"""

import json
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..config.yaml_files import read_yaml, write_atomically
from ..storage.journal import FOLDER
from ..storage.links import link_or_copy

FINISHED = f"{FOLDER}/finished"
RECORD = "record.json"
FORMAT = 1


def _lock_time(root: Path) -> int:
    """Return when `dvc.lock` was last written, or 0 if there is none."""
    lock = root / "dvc.lock"
    if not lock.exists():
        return 0
    return lock.stat().st_mtime_ns


def locked_inputs(root: Path, stage: str) -> dict[str, Any]:
    """Return the hashes and settings that `dvc.lock` has for the stage's last run."""
    lock = root / "dvc.lock"
    if not lock.exists():
        return {}
    record = read_yaml(lock).get("stages", {}).get(stage, {})
    inputs = {dependency["path"]: dependency["md5"] for dependency in record.get("deps", ())}
    inputs.update(record.get("params", {}))
    return json.loads(json.dumps(inputs))  # as plain JSON values, like those that they are compared with


def _unrecorded_inputs(root: Path, stage: str) -> dict[str, Any] | None:
    """Return the inputs of a finished run that DVC has not recorded, if there is one."""
    file = root / FINISHED / stage / RECORD
    if not file.exists():
        return None
    record = json.loads(file.read_bytes())
    if record["format"] != FORMAT:
        return None
    lock_has_changed = _lock_time(root) != record["lock_time"]
    if lock_has_changed and locked_inputs(root, stage) == record["inputs"]:
        return None
    return record["inputs"]


def is_finished(root: Path, stage: str, inputs: Mapping[str, Any]) -> bool:
    """Return whether the outputs for these inputs are waiting for DVC."""
    return _unrecorded_inputs(root, stage) == inputs


def forget(root: Path, stage: str) -> None:
    """Delete the stage's kept outputs. The record goes first, so that a kill cannot leave half of them as valid."""
    (root / FINISHED / stage / RECORD).unlink(missing_ok=True)
    shutil.rmtree(root / FINISHED / stage, ignore_errors=True)


def forget_recorded(root: Path) -> None:
    """Delete the kept outputs of every run that DVC has recorded."""
    for folder in (root / FINISHED).glob("*"):
        if _unrecorded_inputs(root, folder.name) is None:
            forget(root, folder.name)


def keep(root: Path, stage: str, staging: Path, inputs: Mapping[str, Any]) -> None:
    """Move the folder in which a stage has made its outputs to `.rlhf/finished`."""
    forget(root, stage)
    record = {"format": FORMAT, "inputs": inputs, "lock_time": _lock_time(root)}
    write_atomically(staging / RECORD, json.dumps(record))
    (root / FINISHED).mkdir(exist_ok=True)
    staging.rename(root / FINISHED / stage)


def publish(root: Path, stage: str, outputs: Sequence[str]) -> None:
    """Link the kept outputs to their places in the workspace, in place of any earlier ones."""
    for output in outputs:
        source = root / FINISHED / stage / output
        target = root / output
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():
            shutil.rmtree(target)
        target.unlink(missing_ok=True)
        if source.is_dir():
            shutil.copytree(source, target, copy_function=link_or_copy)
        else:
            link_or_copy(source, target)
