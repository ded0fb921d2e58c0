"""The sources of each kind of data, and the pins that let DVC notice a change in those outside `data/raw`."""

import hashlib
import json
import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from ...config.data import DataSettings, Kind, Source
from ...errors import InputError
from .listing import DataFile, Listing, Unreachable
from .locations import list_files, local_file, names_under
from .split_names import DATASET_DICT, is_data, named_as_held_out

KINDS: tuple[Kind, ...] = ("sft", "preference", "prompts", "pretrain")
RAW = "data/raw"
PINS = ".sources.json"
_HASH_CACHE = ".rlhf/source-hashes.json"


def sources_of(root: Path, kind: Kind, settings: DataSettings) -> list[tuple[Source, Listing]]:
    """List a kind's sources with their files: those in the settings, then the rest of `data/raw/KIND` as one."""
    root = root.absolute()
    sources = [(source, list_files(root, source)) for source in settings.sources if source.kind == kind]
    claimed = {Path(os.path.normpath(root / source.path)) for source, _ in sources}
    claimed |= {file.path for _, listing in sources for file in listing.files if file.path}
    folder = root / RAW / kind
    entries = sorted(path for path in folder.iterdir() if is_data(path.name)) if folder.is_dir() else []
    if folder in claimed or (folder / DATASET_DICT).exists():
        entries = [folder]  # skipped or read as a whole
    rest = Listing()
    for path in entries:
        if path in claimed:
            continue
        if not path.is_dir():
            rest.files.append(local_file(root, path))
        elif any(is_data(name) and path / name not in claimed for name in names_under(path)):
            listing = list_files(root, Source(kind=kind, path=path.relative_to(root).as_posix()))
            rest.files += [file for file in listing.files if file.path not in claimed]
            rest.notes += listing.notes
    _hold_out_test_files(rest, sources, folder)
    return [*sources, (Source(kind=kind, path=f"{RAW}/{kind}"), rest)] if rest.files else sources


def _hold_out_test_files(rest: Listing, sources: list[tuple[Source, Listing]], folder: Path) -> None:
    """Mark as held out the files of `rest`, in a kind's `folder`, that are named as a test or validation split."""

    def short_name(file: DataFile) -> str:
        if file.path and file.path.is_relative_to(folder):
            return file.path.relative_to(folder).as_posix()
        return file.name.rpartition("/")[2]

    named_in_settings = [file for _, listing in sources for file in listing.files]
    held_out = named_as_held_out([short_name(file) for file in [*named_in_settings, *rest.files]])
    rest.files = [replace(file, held_out=short_name(file) in held_out) for file in rest.files]
    for file in rest.files:
        if file.held_out:
            rest.notes.append(f"{file.name} is held out, as it is named as a test or validation split.")


def refresh_fingerprints(root: Path, settings: DataSettings) -> list[str]:
    """Pin in `data/raw/KIND` the content hashes of the kind's sources that lie elsewhere. Returns a line per change."""
    root = root.absolute()
    changes = []
    for kind in KINDS:
        file = root / RAW / kind / PINS
        before, pins = _read(file), {}
        for source in (source for source in settings.sources if source.kind == kind):
            try:
                files = list_files(root, source).files
            except Unreachable as error:
                if source.path not in before:
                    raise
                pins[source.path] = before[source.path]
                changes.append(f"{source.path} is taken to be unchanged. {error}")
                continue
            if outside := [item for item in files if not (item.path and item.path.is_relative_to(file.parent))]:
                pins[source.path] = pins.get(source.path, {}) | _versions(root, outside)
        for path in {**before, **pins}:
            if before.get(path) != pins.get(path):
                event = "is new" if path not in before else "has changed" if path in pins else "is no longer a source"
                changes.append(f"{path} {event} ({kind} data).")
        if pins != before:
            _write(file, pins)
    return changes


def _versions(root: Path, files: list[DataFile]) -> dict[str, str]:
    """Map each file's name to its content hash. Hashing is slow, so a local file's is cached until it is touched."""
    before = _read(root / _HASH_CACHE)
    cache, versions = dict(before), {}
    for file in files:
        if file.path is None:
            versions[file.name] = str(file.version)
            continue
        try:
            status = file.path.stat()
            stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
            if cache.get(file.name, [])[:-1] != stamp:
                with file.path.open("rb") as content:
                    cache[file.name] = [*stamp, "sha256:" + hashlib.file_digest(content, "sha256").hexdigest()]
        except OSError as error:
            raise InputError(f"Cannot read {file.name}: {error.strerror}.") from None
        # Named from the workspace, as the pin must stay the same when both are moved together.
        versions[file.path.name if len(files) == 1 else os.path.relpath(file.path, root)] = cache[file.name][-1]
    if cache != before:
        _write(root / _HASH_CACHE, cache)
    return versions


def _read(file: Path) -> dict[str, Any]:
    try:
        content = json.loads(file.read_bytes())
    except (FileNotFoundError, NotADirectoryError, ValueError):
        return {}
    return content if isinstance(content, dict) else {}


def _write(file: Path, content: dict[str, Any]) -> None:
    if not content:
        file.unlink(missing_ok=True)
        return
    file.parent.mkdir(parents=True, exist_ok=True)
    partial = file.with_name(f".{file.name}.partial")
    partial.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n", encoding="utf-8")
    partial.replace(file)
