"""Makes a folder that DVC has stored readable, without copying the files that its cache holds."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .objects import cache_path, cached_listing, parse_listing, remote_store
from .repository import open_repository

_NOT_STORED = "it is not in DVC's cache, and there is no remote"


def _listing(repository: Any, md5: str) -> dict[str, str]:
    """Return the hash of each file of a folder, from the cache or else from the remote."""
    listing = cached_listing(repository, md5)
    if listing is not None:
        return listing
    remote = remote_store(repository)
    if remote is None:
        raise OSError(_NOT_STORED)
    return parse_listing(remote.read(md5))


def _download(repository: Any, md5: str, target: Path) -> None:
    remote = remote_store(repository)
    if remote is None:
        raise OSError(_NOT_STORED)
    remote.database.fs.get_file(remote.database.oid_to_path(md5), str(target))


def link_stored_folder(root: Path, md5: str, target: Path, only: Sequence[str] = ()) -> None:
    """Link into `target` the files that lie directly in the folder with this hash. They must not be written to.

    A file that the cache lacks is downloaded from the remote. `only` limits it all to the files with these names.
    """
    with open_repository(root) as repository:
        for name, file_md5 in _listing(repository, md5).items():
            if "/" in name or (only and name not in only):
                continue
            cached = cache_path(repository, file_md5)
            if not cached.exists():
                _download(repository, file_md5, target / name)
                continue
            try:
                (target / name).hardlink_to(cached)
            except OSError:  # the cache is on another disk, or that has no hard links
                (target / name).symlink_to(cached)
