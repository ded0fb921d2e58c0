"""DVC's records of finished runs: those in `dvc.lock`, and those in its run cache."""

import copy
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...config.yaml_files import read_yaml, write_yaml
from .repository import open_repository

LOCK_FILE = "dvc.lock"

#: A stage's entry in `dvc.lock`, or a file of the run cache.
Record = Mapping[str, Any]
#: Each dependency's hash by its path, and for each settings file the values that were read.
Inputs = dict[str, Any]


def read_lock(root: Path) -> dict[str, Any]:
    return read_yaml(root / LOCK_FILE) if (root / LOCK_FILE).exists() else {}


def inputs_in(record: Record) -> Inputs:
    hashes = {dependency["path"]: dependency["md5"] for dependency in record.get("deps", ())}
    return json.loads(json.dumps(hashes | dict(record.get("params", {}))))


def with_inputs(record: Record, inputs: Inputs) -> dict[str, Any]:
    """Copy a record, with other inputs."""
    known = {dependency["path"]: dependency for dependency in record.get("deps", ())}
    deps = [
        known.get(path) or {"path": path, "hash": "md5", "md5": value}
        for path, value in sorted(inputs.items())
        if isinstance(value, str)
    ]
    params = {path: dict(sorted(values.items())) for path, values in inputs.items() if not isinstance(values, str)}
    return copy.deepcopy({"cmd": record["cmd"], "deps": deps, "params": params, "outs": list(record.get("outs", ()))})


@dataclass(frozen=True)
class DvcCache:
    """DVC's cache, of files and of runs."""

    files: Any
    runs_folder: Path
    #: The files on DVC's remote, if those that are not here are to be read there.
    remote_files: Any = None

    def _read(self, md5: str) -> bytes | None:
        for files in (self.files, self.remote_files):
            if files is not None and files.exists(md5):
                return files.fs.cat_file(files.oid_to_path(md5))
        return None

    def read_output(self, record: Record, path: str) -> bytes | None:
        """Read an output of a recorded run, or a file directly inside one. None if the cache does not have it."""
        hashes = {output["path"]: output["md5"] for output in record.get("outs", ())}
        if path in hashes:
            return self._read(hashes[path])
        folder, _, name = path.rpartition("/")
        listing = self._read(hashes[folder]) if folder in hashes else None
        inside = {entry["relpath"]: entry["md5"] for entry in json.loads(listing or "[]")}
        return self._read(inside[name]) if name in inside else None

    def runs(self) -> Iterator[Record]:
        """Yield the cached runs, the oldest first. Of those with the same inputs, DVC restores the newest."""
        paths = [path for path in self.runs_folder.glob("*/*/[!.]*") if not path.suffix]
        yield from map(read_yaml, sorted(paths, key=lambda path: path.stat().st_mtime))

    def add_run(self, record: Record) -> None:
        from dvc.stage.cache import _get_cache_hash

        key = _get_cache_hash(dict(record), key=True)
        target = self.runs_folder / key[:2] / key / _get_cache_hash(record)
        target.parent.mkdir(parents=True, exist_ok=True)
        write_yaml(target, record)


def open_cache(root: Path) -> DvcCache:
    with open_repository(root) as repository:
        remote_files = repository.cloud.get_remote_odb() if "remote" in repository.config["core"] else None
        return DvcCache(repository.cache.local, Path(repository.stage_cache.cache_dir), remote_files)
