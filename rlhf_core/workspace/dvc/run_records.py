"""Reads and writes DVC's records of finished runs: those in `dvc.lock`, and those in its run cache."""

import copy
import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...config.yaml_files import read_yaml, write_yaml
from .objects import ObjectStore, cache_store, parse_listing, remote_store
from .repository import open_repository

LOCK_FILE = "dvc.lock"

#: A stage's entry in `dvc.lock`, or a file of the run cache. It holds `cmd`, `deps`, `params` and `outs`.
RunRecord = Mapping[str, Any]
#: Each dependency's hash by its path, and for each settings file the values that were read.
Inputs = dict[str, Any]


def read_lock(root: Path) -> dict[str, Any]:
    """Read `dvc.lock`. The result is empty if no stage has run yet."""
    if not (root / LOCK_FILE).exists():
        return {}
    return read_yaml(root / LOCK_FILE)


def locked_records(root: Path) -> dict[str, Any]:
    """Return the record of each stage's last run in `dvc.lock`, by the stage's name."""
    return read_lock(root).get("stages", {})


def inputs_in(record: RunRecord) -> Inputs:
    """Return the inputs of a recorded run, as plain JSON values that share nothing with the record."""
    inputs = {dependency["path"]: dependency["md5"] for dependency in record.get("deps", ())}
    inputs.update(record.get("params", {}))
    return json.loads(json.dumps(inputs))


def with_inputs(record: RunRecord, inputs: Inputs) -> dict[str, Any]:
    """Copy a record with other inputs. The dependencies that it has already keep their entries."""
    recorded_deps = {dependency["path"]: dependency for dependency in record.get("deps", ())}
    deps = []
    for path, value in sorted(inputs.items()):
        if isinstance(value, str):
            deps.append(recorded_deps.get(path) or {"path": path, "hash": "md5", "md5": value})

    params = {}
    for path, values in inputs.items():
        if not isinstance(values, str):
            params[path] = dict(sorted(values.items()))

    outs = list(record.get("outs", ()))
    return copy.deepcopy({"cmd": record["cmd"], "deps": deps, "params": params, "outs": outs})


@dataclass(frozen=True)
class DvcCache:
    """DVC's cache of files, and its cache of runs."""

    local: ObjectStore
    runs_folder: Path
    #: Where to read the files that are not in the local cache, if anywhere.
    remote: ObjectStore | None = None

    def _read(self, md5: str) -> bytes | None:
        for store in (self.local, self.remote):
            if store is not None and store.has(md5):
                return store.read(md5)
        return None

    def read_output(self, record: RunRecord, path: str) -> bytes | None:
        """Read an output of a recorded run, or a file directly inside one. Returns None if it is not stored."""
        output_hashes = {output["path"]: output["md5"] for output in record.get("outs", ())}
        if path in output_hashes:
            return self._read(output_hashes[path])

        folder, _, name = path.rpartition("/")
        if folder not in output_hashes:
            return None
        listing = self._read(output_hashes[folder])
        if not listing:
            return None
        file_hashes = parse_listing(listing)
        if name not in file_hashes:
            return None
        return self._read(file_hashes[name])

    def runs(self) -> Iterator[RunRecord]:
        """Yield the cached runs, the oldest first. Of those with the same inputs, DVC restores the newest."""
        paths = [path for path in self.runs_folder.glob("*/*/[!.]*") if not path.suffix]
        for path in sorted(paths, key=lambda path: path.stat().st_mtime):
            yield read_yaml(path)

    def add_run(self, record: RunRecord) -> None:
        """Add a run to the run cache, so that DVC restores its outputs when a stage has its inputs."""
        from dvc.stage.cache import _get_cache_hash

        inputs_hash = _get_cache_hash(dict(record), key=True)
        target = self.runs_folder / inputs_hash[:2] / inputs_hash / _get_cache_hash(record)
        target.parent.mkdir(parents=True, exist_ok=True)
        write_yaml(target, record)


def open_cache(root: Path) -> DvcCache:
    """Return the workspace's cache. It reads from the default remote what it does not hold itself."""
    with open_repository(root) as repository:
        return DvcCache(cache_store(repository), Path(repository.stage_cache.cache_dir), remote_store(repository))
