"""Reads the objects in DVC's cache and on its remote.

DVC stores each file under its MD5. A folder is stored as a *listing*: a JSON list of its files' paths and hashes, whose
own hash ends in `.dir`. In this module, `repository` is what `open_repository` yields.
"""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

#: Where the cache lies, unless the user has configured another place.
_WORKSPACE_CACHE = ".dvc/cache"


@dataclass(frozen=True)
class ObjectStore:
    """DVC's cache or its remote."""

    #: DVC's object database.
    database: Any

    def has(self, md5: str) -> bool:
        """Return whether the object is here."""
        return self.database.exists(md5)

    def read(self, md5: str) -> bytes:
        """Read an object. Raises `FileNotFoundError` if it is not here."""
        return bytes(self.database.fs.cat_file(self.database.oid_to_path(md5)))


def has_default_remote(repository: Any) -> bool:
    """Return whether DVC has a remote that `dvc push` would use."""
    return "remote" in repository.config["core"]


def cache_store(repository: Any) -> ObjectStore:
    """Return the cache, wherever it is configured to lie."""
    return ObjectStore(repository.cache.local)


def remote_store(repository: Any) -> ObjectStore | None:
    """Return the default remote, if there is one."""
    if not has_default_remote(repository):
        return None
    return ObjectStore(repository.cloud.get_remote_odb())


def cache_path(repository: Any, md5: str) -> Path:
    """Return the path that an object has in the cache, whether it is there or not."""
    return Path(repository.cache.local.oid_to_path(md5))


def parse_listing(listing: bytes) -> dict[str, str]:
    """Return the hash of each file in a folder's listing, by its path in the folder."""
    return {entry["relpath"]: entry["md5"] for entry in json.loads(listing)}


def cached_listing(repository: Any, md5: str) -> dict[str, str] | None:
    """Return the hash of each file of the folder with this hash, or None if its listing is not in the cache."""
    path = cache_path(repository, md5)
    if not path.exists():
        return None
    return parse_listing(path.read_bytes())


def file_hash(repository: Any, path: Path) -> str | None:
    """Return a file's MD5. DVC remembers it, and does not compute it again while the file is unchanged."""
    from dvc_data.hashfile.hash import hash_file

    _, hash_info = hash_file(str(path), repository.fs, "md5", repository.state)
    return hash_info.value


def listings_in_workspace_cache(root: Path) -> set[str]:
    """Return the hash of each folder in `.dvc/cache`, without starting DVC.

    If that is a link, it is taken for a cache that other projects share, and the result is empty.
    """
    cache = root / _WORKSPACE_CACHE
    if cache.is_symlink():
        return set()
    return {path.parent.name + path.name for path in cache.glob("files/md5/*/*.dir")}


def read_from_workspace_cache(root: Path, md5: str) -> bytes | None:
    """Read an object from `.dvc/cache`, without starting DVC. Returns None if it is not there."""
    path = root / _WORKSPACE_CACHE / "files/md5" / md5[:2] / md5[2:]
    if not path.exists():
        return None
    return path.read_bytes()
