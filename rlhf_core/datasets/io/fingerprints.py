"""Records the content hashes of data outside `data/raw`, so that DVC notices when a source or a task's file changes.

DVC watches only `data/raw/KIND`. So the fingerprints are kept in that folder, as `{source's path: {file: hash}}`.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import Any

from ...config.data import Kind, Source
from ...config.params import Params
from ...config.tasks import UNNAMED
from ...errors import InputError
from .locations import DataFile, Unreachable
from .sources import KINDS, RAW_FOLDER, list_files, naming_task

FINGERPRINTS_FILE = ".sources.json"
#: For each local file: its size, its two times of change and its inode, and then its hash.
_HASH_CACHE = ".rlhf/source-hashes.json"


def refresh_fingerprints(root: Path, params: Params) -> list[str]:
    """Bring the fingerprints of every kind of data up to date, and return a line for each change."""
    changes = []
    for kind in KINDS:
        changes += _refresh_kind(root.absolute(), kind, params)
    return changes


def _sources_in_use(kind: Kind, params: Params) -> list[tuple[str, Source]]:
    """List the sources that the settings name for a kind of data, each after its task's name."""
    if kind == "prompts" and params.task_sources:
        return list(params.task_sources.items())
    return [(UNNAMED, source) for source in params.data.sources if source.kind == kind]


def _refresh_kind(root: Path, kind: Kind, params: Params) -> list[str]:
    folder = root / RAW_FOLDER / kind
    before = _read_json(folder / FINGERPRINTS_FILE)
    after: dict[str, Any] = {}
    changes = []
    for task, source in _sources_in_use(kind, params):
        try:
            with naming_task(task):
                files = list_files(root, source).files
        except Unreachable as error:
            if source.path not in before:
                raise
            after[source.path] = before[source.path]
            changes.append(f"{source.path} is taken to be unchanged. {error}")
            continue
        outside = [file for file in files if file.path is None or not file.path.is_relative_to(folder)]
        if outside:
            after[source.path] = after.get(source.path, {}) | _content_hashes(root, outside)

    for path in before | after:
        if before.get(path) == after.get(path):
            continue
        if path not in before:
            changes.append(f"{path} is new ({kind} data).")
        elif path in after:
            changes.append(f"{path} has changed ({kind} data).")
        else:
            changes.append(f"{path} is no longer a source ({kind} data).")

    if after != before:
        _write_json(folder / FINGERPRINTS_FILE, after)
    return changes


def _content_hashes(root: Path, files: list[DataFile]) -> dict[str, str]:
    """Map each file's name to the hash of its content."""
    stored_cache = _read_json(root / _HASH_CACHE)
    cache = dict(stored_cache)
    hash_by_name = {}
    for file in files:
        if file.path is None:
            hash_by_name[file.name] = str(file.version)
            continue
        # The name is not absolute, as the fingerprint must stay the same when workspace and data are moved together.
        name = file.path.name if len(files) == 1 else os.path.relpath(file.path, root)
        hash_by_name[name] = _cached_hash(file.path, file.name, cache)

    if cache != stored_cache:
        _write_json(root / _HASH_CACHE, cache)
    return hash_by_name


def _cached_hash(path: Path, name: str, cache: dict[str, Any]) -> str:
    """Return a local file's hash. Hashing is slow, so it is taken from `cache` until the file is touched."""
    try:
        status = path.stat()
        stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
        cached_stamp = cache.get(name, [])[:-1]
        if cached_stamp != stamp:
            with path.open("rb") as content:
                digest = hashlib.file_digest(content, "sha256").hexdigest()
            cache[name] = [*stamp, f"sha256:{digest}"]
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    return cache[name][-1]


def _read_json(file: Path) -> dict[str, Any]:
    """Read a JSON object. A file that is missing or damaged counts as empty."""
    try:
        content = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _write_json(file: Path, content: dict[str, Any]) -> None:
    """Replace a file in one step, or delete it if there is no content."""
    if not content:
        file.unlink(missing_ok=True)
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.partial")
    partial.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    partial.replace(file)
