"""Finds the judgements that only DVC has, and adds them to the log.

They are in versions of `data/raw` that are not checked out: another tag's, the other side's of a merge, or one that
was never committed.
"""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

from ...config.yaml_files import write_whole
from ...datasets.io.split_names import is_data
from ...errors import InputError, NewerFormatError, RunError, first_line
from ...feedback import log
from ..dvc.repository import open_repository
from ..git import git

#: Reads one of DVC's objects by its hash. It gives None for one that is not there.
ReadObject = Callable[[str], bytes | None]

_POINTERS = ("data/raw.dvc", f"{log.FOLDER}.dvc")
_OWN_CACHE = ".dvc/cache"
#: A file of judgements, in a listing of `data/raw` or of its `feedback` alone.
_JUDGEMENTS = re.compile(r"feedback/[^/]+|\d{4}-\d\d-\d\d-[0-9a-f-]+\.jsonl")
#: In the log's folder: the hashes of the objects that have been read.
_SEEN_FILE = ".seen"


def _committed_listings(root: Path) -> set[str]:
    """Return the hash of each version of the raw data that any commit points to."""
    options = ("--all", "--full-history", "-m", "--patch", "--format=", "--no-color", "--no-textconv")
    changes = git(root, "log", *options, "--", *_POINTERS, check=False)
    return set(re.findall(r"md5: ([0-9a-f]{32}\.dir)", changes))


def _cached_listings(root: Path) -> set[str]:
    """Return the hash of each folder in the workspace's own cache. A shared cache holds other projects' judgements."""
    if (root / _OWN_CACHE).is_symlink():
        return set()
    return {path.parent.name + path.name for path in (root / _OWN_CACHE).glob("files/md5/*/*.dir")}


def _from_own_cache(root: Path, md5: str) -> bytes | None:
    path = root / _OWN_CACHE / "files/md5" / md5[:2] / md5[2:]
    return path.read_bytes() if path.exists() else None


def _from_stores(stores: list[Any], md5: str) -> bytes | None:
    for store in stores:
        with suppress(FileNotFoundError):
            return bytes(store.fs.cat_file(store.oid_to_path(md5)))
    return None


def _merge_listing(root: Path, listing: str, read: ReadObject, seen: set[str]) -> None:
    """Merge the judgements in one version of a folder, and add to `seen` each object that is done with."""
    try:
        entries = json.loads(read(listing) or "")
    except ValueError:  # it is not there, or DVC was killed while it wrote it
        return
    files = {entry["md5"]: entry["relpath"] for entry in entries if _JUDGEMENTS.fullmatch(entry["relpath"])}
    for md5, path in files.items():
        if md5 in seen or (content := read(md5)) is None:
            continue
        try:
            if is_data(path):
                log.merge_file(root, PurePosixPath(path).name, content)
        except NewerFormatError:  # it stays unseen, for the release that can read it
            continue
        except InputError:  # some other file once lay in that folder
            pass
        seen.add(md5)
    if seen.issuperset(files):
        seen.add(listing)


def _fetch(root: Path, listings: Iterable[str], seen: set[str]) -> None:
    """Merge these versions from a cache that lies elsewhere, and from the remote."""
    with open_repository(root) as repository:
        stores = [repository.cache.local]
        if "remote" in repository.config["core"]:
            stores.append(repository.cloud.get_remote_odb())
        for listing in listings:
            _merge_listing(root, listing, partial(_from_stores, stores), seen)


def recover_judgements(root: Path, fetch: bool = True, must_fetch: bool = False) -> None:
    """Merge every version of `data/raw/feedback` into the log. Without `fetch`, only the own cache is looked at.

    A remote that is out of reach is asked again next time, and is an error only with `must_fetch`.
    """
    log.merge_copy(root)
    seen_file = log.log_folder(root) / _SEEN_FILE
    before = set(seen_file.read_text(encoding="utf-8").split()) if seen_file.exists() else set()
    seen = set(before)
    for listing in sorted(_cached_listings(root) - seen):
        _merge_listing(root, listing, partial(_from_own_cache, root), seen)
    if fetch and (elsewhere := _committed_listings(root) - seen):
        try:
            _fetch(root, sorted(elsewhere), seen)
        except Exception as error:  # the remote's file system has its own errors
            if must_fetch:
                raise RunError(f"The remote's judgements could not be read first ({first_line(error)}).") from None
    with log.whole_copy(root):
        if seen != before:
            write_whole(seen_file, "\n".join(sorted(seen)))
