"""One copy of each model's weights: the files in `models/` become hard links to those in DVC's cache.

DVC can do that only for all of a repository's files, and raw data and metrics have to stay writable.
"""

import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...config.yaml_files import read_yaml
from .repository import open_repository

#: Smaller files are not worth their becoming read-only.
SMALLEST_BYTES = 2**20


def _weights_in_cache(repository: Any, folder: Path, md5: str) -> Iterator[tuple[Path, Path, str]]:
    """Yield each large weight file of a versioned folder: its path, its copy in the cache, and its hash."""
    cache = repository.cache.local
    listing = Path(cache.oid_to_path(md5))
    for entry in json.loads(listing.read_bytes()) if listing.exists() else ():
        cached = Path(cache.oid_to_path(entry["md5"]))
        if entry["relpath"].endswith(".safetensors") and cached.exists() and cached.stat().st_size >= SMALLEST_BYTES:
            yield folder / entry["relpath"], cached, entry["md5"]


def _link(repository: Any, path: Path, cached: Path, md5: str) -> None:
    from dvc_data.hashfile.hash_info import HashInfo

    fresh = Path(repository.tmp_dir) / "weight-link"
    fresh.unlink(missing_ok=True)
    with suppress(OSError):  # the cache is on another disk, or that has no hard links
        os.link(cached, fresh)
        path.parent.mkdir(parents=True, exist_ok=True)
        fresh.replace(path)
        repository.state.save(str(path), repository.fs, HashInfo("md5", md5))  # or DVC would hash it again


def link_before_checkout(repository: Any, folder: Path, pointer: Mapping[str, Any]) -> None:
    """Put a folder's weights in place, so that DVC's checkout has only the small files to copy."""
    for path, cached, md5 in _weights_in_cache(repository, folder, pointer["md5"]):
        if not (path.exists() and path.samefile(cached)):
            _link(repository, path, cached, md5)


def share_weights(root: Path) -> None:
    """Replace each weight file that DVC knows to be unchanged by a link."""
    files = (file.stat() for file in root.glob("models/**/*.safetensors"))
    if not any(file.st_nlink == 1 and file.st_size >= SMALLEST_BYTES for file in files):
        return
    records = list(read_yaml(root / "dvc.lock").get("stages", {}).values()) if (root / "dvc.lock").exists() else []
    folders = [(root / out["path"], out["md5"]) for record in records for out in record.get("outs", ())]
    folders += [(file.with_suffix(""), read_yaml(file)["outs"][0]["md5"]) for file in root.glob("models/*.dvc")]
    with open_repository(root) as repository:
        for folder, listing in folders:
            is_model = folder.is_relative_to(root / "models") and listing.endswith(".dir")
            for path, cached, md5 in _weights_in_cache(repository, folder, listing) if is_model else ():
                _, known = repository.state.get(str(path), repository.fs)
                if known and known.value == md5 and not path.samefile(cached):
                    _link(repository, path, cached, md5)
