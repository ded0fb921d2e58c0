"""Versions with DVC what no stage makes: the raw data and the tracked models. Also uploads, and frees the cache."""

import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...config.yaml_files import read_yaml, write_yaml
from ...errors import InputError, RunError, first_line
from ...feedback import log
from ...rounds.history import Pointer
from ...storage.access import probing
from ..git import untrack
from ..inputs.judgement_recovery import recover_judgements
from .objects import cache_path, has_default_remote
from .repository import open_repository
from .weight_links import link_before_checkout

RAW = "data/raw"
#: A credential in `.dvc/config`: an option whose name says so, or a password in a URL.
_CREDENTIAL = re.compile(
    r"^\s*(?P<option>\w*(?:secret|password|passphrase|token|connection_string|account_key|customer_key)\w*)\s*="
    r"|://[^/\s]*:[^/\s]*@",
    re.MULTILINE,
)


def raw_targets(root: Path, path: str = RAW) -> list[str]:
    """List the paths to `dvc add`: `data/raw` as a whole, or its parts if the user has put `.dvc` files in it."""
    if not any((root / path).rglob("*.dvc")):
        return [path]

    names = {child.name.removesuffix(".dvc") for child in (root / path).iterdir()}
    names.discard(".gitignore")
    targets = []
    for name in sorted(names):
        targets += raw_targets(root, f"{path}/{name}")
    return targets


def raw_data_stamps(root: Path) -> dict[Path, tuple[int, int]]:
    """Return the size and modification time of each raw data file, so that an edit can be noticed.

    Judgements may come at any time, and are left out.
    """
    stamps = {}
    for path in (root / RAW).rglob("*"):
        is_judgements = path.is_relative_to(root / log.FOLDER)
        is_bookkeeping = path.suffix == ".dvc" or path.name == ".gitignore"
        if path.is_file() and not is_judgements and not is_bookkeeping:
            status = path.stat()
            stamps[path] = (status.st_size, status.st_mtime_ns)
    return stamps


def _needs_adding(root: Path, repository: Any, target: str) -> bool:
    """Return whether a path has no `.dvc` file yet, or differs from what that file says."""
    pointer_file = root / f"{target}.dvc"
    if not pointer_file.exists():
        return True
    outputs = repository.stage.load_one(str(pointer_file)).outs
    return any(output.status() for output in outputs)


def add_raw_data(root: Path) -> None:
    """Version the raw data with DVC, and with it all judgements that have been made so far."""
    recover_judgements(root)
    targets = raw_targets(root)
    for target in targets:
        if not (root / target).exists():
            raise InputError(f"{target} is missing. In a fresh clone, run `dvc pull --allow-missing` first.")

    untrack(root, targets)  # DVC refuses a path that git tracks
    with open_repository(root) as repository, log.frozen_copy(root):
        repository.scm_context.quiet = True
        changed = [str(root / target) for target in targets if _needs_adding(root, repository, target)]
        if changed:
            repository.add(changed, relink=False)


def track_model(root: Path, path: str, pointer: Pointer | None) -> None:
    """Track a model at `path`: write `path.dvc` to point at it, and check it out from the cache or the remote.

    A `pointer` of None removes both the folder and its `.dvc` file.
    """
    from dvc.exceptions import DvcException

    pointer_file = root / f"{path}.dvc"
    if pointer is None:
        if pointer_file.exists():
            with open_repository(root) as repository:
                repository.remove(str(pointer_file), outs=True)
        return

    document = {"outs": [{**pointer, "path": Path(path).name}]}
    if not pointer_file.exists() or read_yaml(pointer_file) != document:
        pointer_file.parent.mkdir(exist_ok=True)
        write_yaml(pointer_file, document)

    with open_repository(root) as repository:
        link_before_checkout(repository, root / path, pointer)
        with suppress(DvcException):  # the cache lacks some of it, so the remote is tried next
            repository.checkout([str(pointer_file)], force=True)
            return
        try:
            repository.pull([str(pointer_file)], force=True)
        except Exception as error:  # the remote's file system has its own errors
            reason = f"it is not in DVC's cache, and no remote gave it ({first_line(error)})"
            raise InputError(f"Cannot restore {path}: {reason}.") from None


def has_remote(root: Path) -> bool:
    """Return whether DVC has a default remote."""
    with open_repository(root) as repository:
        return has_default_remote(repository)


def _require_no_credentials(root: Path) -> None:
    credential = _CREDENTIAL.search((root / ".dvc/config").read_text(encoding="utf-8"))
    if credential:
        where = credential["option"] or "in a URL"
        raise InputError(
            f".dvc/config holds a credential ({where}), and a round would commit it. "
            "Move it to .dvc/config.local, where `dvc remote modify --local` writes."
        )


def probe_remote(root: Path) -> None:
    """Check that `.dvc/config` is safe to commit, and that the default remote, if any, can be written to."""
    _require_no_credentials(root)
    with open_repository(root) as repository:
        if not has_default_remote(repository):
            return

        name = repository.config["core"]["remote"]
        url = repository.config["remote"].get(name, {}).get("url", "no URL")
        url_without_login = re.sub(r"://[^/]*@", "://", url)
        with probing(f"The DVC remote {name} ({url_without_login})") as test_name:
            remote = repository.cloud.get_remote()
            remote.fs.makedirs(remote.path, exist_ok=True)
            test_file = remote.fs.join(remote.path, test_name)
            remote.fs.pipe_file(test_file, b"")
            remote.fs.rm_file(test_file)


def push(root: Path, commit: str) -> None:
    """Upload the data of this commit to the DVC remote. What the remote already has is not sent again."""
    with open_repository(root) as repository:
        try:
            repository.push(revs=[commit], workspace=False)
        except Exception as error:  # the remote's file system has its own errors
            raise RunError(f"The upload to the DVC remote failed ({first_line(error)}).") from None


def _folder_bytes(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def collect_garbage(root: Path, on_remote: bool, sharers: Sequence[Path] = ()) -> int:
    """Delete DVC's data that no workspace, branch, tag or experiment needs. Returns the bytes freed in the cache.

    `sharers` are other repositories that use this cache. What they need stays too.
    """
    # What is about to be deleted may hold the only copy of some judgements.
    recover_judgements(root, must_fetch=on_remote)

    with open_repository(root) as repository:
        cache = Path(repository.cache.local_cache_dir)
        bytes_before = _folder_bytes(cache)
        others = [str(folder) for folder in sharers if (folder / ".dvc/config.local").exists()]
        revisions = {"all_tags": True, "all_branches": True, "all_experiments": True}
        repository.gc(workspace=True, **revisions, cloud=on_remote, repos=others)
        return bytes_before - _folder_bytes(cache)


def _used_file_hashes(repository: Any, **revisions: bool) -> set[str]:
    """Return the hashes of the files that the workspace uses, and those that the `revisions` use."""
    hashes = set()
    for objects in repository.used_objs(force=True, **revisions).values():
        for hash_info in objects:
            if hash_info.name == "md5" and not hash_info.isdir:
                hashes.add(hash_info.value)
    return hashes


def free_uploaded(root: Path) -> int:
    """Delete from the cache the files of earlier commits that the remote holds whole. Returns the bytes freed.

    The files of experiments stay.
    """
    with open_repository(root) as repository:
        remote = repository.cloud.get_remote_odb()
        used_anywhere = _used_file_hashes(repository, all_tags=True, all_branches=True)
        used_now = _used_file_hashes(repository, all_experiments=True)

        freed_bytes = 0
        for md5 in used_anywhere - used_now:
            cached = cache_path(repository, md5)
            if not cached.exists():
                continue
            size = cached.stat().st_size
            uploaded = remote.oid_to_path(md5)
            if remote.fs.exists(uploaded) and remote.fs.size(uploaded) == size:
                cached.unlink()
                freed_bytes += size
        return freed_bytes
