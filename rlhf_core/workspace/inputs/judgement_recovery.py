"""Finds the judgements that only DVC has, and adds them to the log of judgements.

They are in versions of `data/raw` that are not checked out: another tag's, the other side's of a merge, or one that
was never committed. DVC stores each version as a listing of the folder's files.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePosixPath

from ...config.yaml_files import write_atomically
from ...datasets.io.split_names import is_data_file
from ...errors import InputError, NewerFormatError, RunError, first_line
from ...feedback import log
from ..dvc import objects
from ..dvc.repository import open_repository
from ..git import git

#: Reads one of DVC's objects by its hash. It gives None for one that is not there.
ReadObject = Callable[[str], bytes | None]

#: The `.dvc` files that can track the judgements.
_POINTER_FILES = ("data/raw.dvc", f"{log.FOLDER}.dvc")
#: The path of a file of judgements, in a listing of `data/raw` or of its `feedback` alone.
_JUDGEMENTS_PATH = re.compile(r"feedback/[^/]+|\d{4}-\d\d-\d\d-[0-9a-f-]+\.jsonl")
#: In the log's folder: the hashes of the objects that need not be read again.
_SEEN_FILE = ".seen"


def _committed_listings(root: Path) -> set[str]:
    """Return the hash of each version of the raw data that any commit points to."""
    options = ("--all", "--full-history", "-m", "--patch", "--format=", "--no-color", "--no-textconv")
    patches = git(root, "log", *options, "--", *_POINTER_FILES, check=False)
    return set(re.findall(r"md5: ([0-9a-f]{32}\.dir)", patches))


def _from_stores(stores: list[objects.ObjectStore], md5: str) -> bytes | None:
    """Read an object from the first store that has it."""
    for store in stores:
        with suppress(FileNotFoundError):
            return store.read(md5)
    return None


def _merge_listing(root: Path, listing_md5: str, read: ReadObject, seen: set[str]) -> None:
    """Merge the judgements in one version of a folder, and add to `seen` each object that need not be read again."""
    try:
        listing = objects.parse_listing(read(listing_md5) or b"")
    except ValueError:  # it is not there, or DVC was killed while it wrote it
        return

    paths_by_md5 = {md5: path for path, md5 in listing.items() if _JUDGEMENTS_PATH.fullmatch(path)}
    for md5, path in paths_by_md5.items():
        if md5 in seen:
            continue
        content = read(md5)
        if content is None:
            continue
        try:
            if is_data_file(path):
                log.merge_file(root, PurePosixPath(path).name, content)
        except NewerFormatError:  # it stays unseen, for the release that can read it
            continue
        except InputError:  # some other file once lay in that folder
            pass
        seen.add(md5)

    if seen.issuperset(paths_by_md5):
        seen.add(listing_md5)


def _merge_through_dvc(root: Path, listings: Iterable[str], seen: set[str]) -> None:
    """Merge these versions from a cache that lies outside the workspace, and from the remote."""
    with open_repository(root) as repository:
        stores = [objects.cache_store(repository)]
        remote = objects.remote_store(repository)
        if remote is not None:
            stores.append(remote)
        for listing in listings:
            _merge_listing(root, listing, partial(_from_stores, stores), seen)


def recover_judgements(root: Path, fetch: bool = True, must_fetch: bool = False) -> None:
    """Merge every version of `data/raw/feedback` into the log.

    Without `fetch`, only the cache inside the workspace is searched. A remote that is out of reach is asked again next
    time, and is an error only with `must_fetch`.
    """
    log.merge_copy(root)
    seen_file = log.log_folder(root) / _SEEN_FILE
    seen_before: set[str] = set()
    if seen_file.exists():
        seen_before = set(seen_file.read_text(encoding="utf-8").split())
    seen = set(seen_before)

    # Only the workspace's own cache is searched in full. A shared one holds other projects' judgements.
    for listing in sorted(objects.listings_in_workspace_cache(root) - seen):
        _merge_listing(root, listing, partial(objects.read_from_workspace_cache, root), seen)

    if fetch:
        unseen_listings = sorted(_committed_listings(root) - seen)
        try:
            if unseen_listings:
                _merge_through_dvc(root, unseen_listings, seen)
        except Exception as error:  # the remote's file system has its own errors
            if must_fetch:
                raise RunError(f"The remote's judgements could not be read first ({first_line(error)}).") from None

    with log.frozen_copy(root):
        if seen != seen_before:
            write_atomically(seen_file, "\n".join(sorted(seen)))
