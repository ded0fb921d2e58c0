"""Handing a finished stage's outputs to DVC, which takes minutes to record a large model and may be killed meanwhile.

The outputs stay under `.rlhf/finished`, as hard links that take no space, until `dvc.lock` has the run. A stage that
finds them there with the same inputs publishes them again.
"""

import json
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..config.yaml_files import read_yaml, write_whole
from ..storage.journal import FOLDER

FINISHED = f"{FOLDER}/finished"
RECORD = "record.json"
FORMAT = 1


def _lock_time(root: Path) -> int:
    return (root / "dvc.lock").stat().st_mtime_ns if (root / "dvc.lock").exists() else 0


def locked_inputs(root: Path, stage: str) -> dict[str, Any]:
    """The hashes and settings that `dvc.lock` has for the stage's last run."""
    record = read_yaml(root / "dvc.lock").get("stages", {}).get(stage, {}) if _lock_time(root) else {}
    hashes = {each["path"]: each["md5"] for each in record.get("deps", ())}
    return json.loads(json.dumps(hashes | dict(record.get("params", {}))))


def _awaiting_dvc(root: Path, stage: str) -> dict[str, Any] | None:
    """The inputs of a finished run that DVC has not recorded, if there is one."""
    if not (file := root / FINISHED / stage / RECORD).exists():
        return None
    record = json.loads(file.read_bytes())
    is_recorded = _lock_time(root) != record["lock_time"] and locked_inputs(root, stage) == record["inputs"]
    return None if is_recorded or record["format"] != FORMAT else record["inputs"]


def is_finished(root: Path, stage: str, inputs: Mapping[str, Any]) -> bool:
    return _awaiting_dvc(root, stage) == inputs


def forget(root: Path, stage: str) -> None:
    (root / FINISHED / stage / RECORD).unlink(missing_ok=True)
    shutil.rmtree(root / FINISHED / stage, ignore_errors=True)


def forget_recorded(root: Path) -> None:
    for folder in (root / FINISHED).glob("*"):
        if _awaiting_dvc(root, folder.name) is None:
            forget(root, folder.name)


def keep(root: Path, stage: str, staging: Path, inputs: Mapping[str, Any]) -> None:
    """Take the folder in which a stage has made its outputs."""
    forget(root, stage)
    write_whole(staging / RECORD, json.dumps({"format": FORMAT, "inputs": inputs, "lock_time": _lock_time(root)}))
    (root / FINISHED).mkdir(exist_ok=True)
    staging.rename(root / FINISHED / stage)


def _link(source: str | Path, target: str | Path) -> None:
    try:
        os.link(source, target)
    except OSError:  # another disk, or one without hard links
        shutil.copy2(source, target)


def publish(root: Path, stage: str, outputs: Sequence[str]) -> None:
    for output in outputs:
        source, target = root / FINISHED / stage / output, root / output
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():
            shutil.rmtree(target)
        target.unlink(missing_ok=True)
        if source.is_dir():
            shutil.copytree(source, target, copy_function=_link)
        else:
            _link(source, target)
