"""Keeps one copy of each model's weights on disk, by making the files in `models/` hard links into DVC's cache.

DVC can do that only for all of a repository's files, and raw data and metrics have to stay writable.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...config.yaml_files import read_yaml
from .objects import cache_path, cached_listing
from .repository import open_repository
from .run_records import locked_records

#: Linking makes a file read-only, which is not worth it for smaller ones.
SMALLEST_BYTES = 2**20


@dataclass(frozen=True)
class _CachedWeights:
    """A large file of weights that DVC's cache holds."""

    #: Where it belongs in the workspace.
    path: Path
    cached: Path
    md5: str


def _weights_in_cache(repository: Any, folder: Path, folder_md5: str) -> Iterator[_CachedWeights]:
    """Yield the large weight files of one version of a folder, as far as the cache holds them."""
    listing = cached_listing(repository, folder_md5) or {}
    for name, md5 in listing.items():
        cached = cache_path(repository, md5)
        if name.endswith(".safetensors") and cached.exists() and cached.stat().st_size >= SMALLEST_BYTES:
            yield _CachedWeights(folder / name, cached, md5)


def _link(repository: Any, weights: _CachedWeights) -> None:
    """Replace the workspace's file by a hard link to the cached one, in one step."""
    from dvc_data.hashfile.hash_info import HashInfo

    new_link = Path(repository.tmp_dir) / "weight-link"
    new_link.unlink(missing_ok=True)
    with suppress(OSError):  # the cache is on another disk, or that has no hard links
        os.link(weights.cached, new_link)
        weights.path.parent.mkdir(parents=True, exist_ok=True)
        new_link.replace(weights.path)
        # Otherwise DVC would hash the file again.
        repository.state.save(str(weights.path), repository.fs, HashInfo("md5", weights.md5))


def link_before_checkout(repository: Any, folder: Path, pointer: Mapping[str, Any]) -> None:
    """Link a folder's weights into place, so that DVC's checkout has only the small files to copy."""
    for weights in _weights_in_cache(repository, folder, pointer["md5"]):
        is_linked = weights.path.exists() and weights.path.samefile(weights.cached)
        if not is_linked:
            _link(repository, weights)


def _has_unlinked_weights(root: Path) -> bool:
    for file in root.glob("models/**/*.safetensors"):
        status = file.stat()
        if status.st_nlink == 1 and status.st_size >= SMALLEST_BYTES:
            return True
    return False


def _versioned_models(root: Path) -> list[tuple[Path, str]]:
    """List each folder in `models/` that a stage made or a `.dvc` file tracks, with its hash."""
    versioned = []
    for record in locked_records(root).values():
        for output in record.get("outs", ()):
            versioned.append((root / output["path"], output["md5"]))
    for pointer_file in root.glob("models/*.dvc"):
        output = read_yaml(pointer_file)["outs"][0]
        versioned.append((pointer_file.with_suffix(""), output["md5"]))
    return [(path, md5) for path, md5 in versioned if path.is_relative_to(root / "models") and md5.endswith(".dir")]


def share_weights(root: Path) -> None:
    """Replace each weight file that DVC knows to be unchanged by a link to its copy in the cache."""
    if not _has_unlinked_weights(root):
        return

    models = _versioned_models(root)
    with open_repository(root) as repository:
        for folder, folder_md5 in models:
            for weights in _weights_in_cache(repository, folder, folder_md5):
                _, known_hash = repository.state.get(str(weights.path), repository.fs)
                is_unchanged = known_hash and known_hash.value == weights.md5
                if is_unchanged and not weights.path.samefile(weights.cached):
                    _link(repository, weights)
