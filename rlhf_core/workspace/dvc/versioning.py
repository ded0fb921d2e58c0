"""What is versioned with DVC outside the stages: raw data and pinned models, in its cache and on its remote."""

import re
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
from .repository import open_repository
from .weight_links import link_before_checkout

RAW = "data/raw"
_SECRET = re.compile(
    r"^\s*(\w*(?:secret|password|passphrase|token|connection_string|account_key|customer_key)\w*)\s*=|://[^/\s]*:[^/\s]*@",
    re.MULTILINE,
)


def raw_targets(root: Path, path: str = RAW) -> list[str]:
    """List the paths to `dvc add`: `data/raw` as a whole, or its parts if the user has put `.dvc` files in it."""
    if not any((root / path).rglob("*.dvc")):
        return [path]
    names = {child.name.removesuffix(".dvc") for child in (root / path).iterdir()} - {".gitignore"}
    return [target for name in sorted(names) for target in raw_targets(root, f"{path}/{name}")]


def _changed(root: Path, repository: Any, target: str) -> bool:
    pointer = root / f"{target}.dvc"
    return not pointer.exists() or any(each.status() for each in repository.stage.load_one(str(pointer)).outs)


def raw_data_stamps(root: Path) -> dict[Path, tuple[int, int]]:
    """The size and time of each raw file, to notice an edit by. Judgements may come at any time, and are left out."""
    files = [path for path in (root / RAW).rglob("*") if path.is_file() and not path.is_relative_to(root / log.FOLDER)]
    data = [path for path in files if path.suffix != ".dvc" and path.name != ".gitignore"]
    return {path: (path.stat().st_size, path.stat().st_mtime_ns) for path in data}


def add_raw_data(root: Path) -> None:
    """Version the raw data with DVC, and with it all judgements that have been made so far."""
    recover_judgements(root)
    targets = raw_targets(root)
    if missing := [target for target in targets if not (root / target).exists()]:
        raise InputError(f"{missing[0]} is missing. In a fresh clone, run `dvc pull --allow-missing` first.")
    untrack(root, targets)
    with open_repository(root) as repository, log.whole_copy(root):
        repository.scm_context.quiet = True
        if changed := [str(root / target) for target in targets if _changed(root, repository, target)]:
            repository.add(changed, relink=False)


def pin(root: Path, path: str, pointer: Pointer | None) -> None:
    """Point `path.dvc` at this content and check it out, from the cache or the remote. None removes the folder."""
    from dvc.exceptions import DvcException

    file = root / f"{path}.dvc"
    if pointer is None:
        if file.exists():
            with open_repository(root) as repository:
                repository.remove(str(file), outs=True)
        return
    document = {"outs": [{**pointer, "path": Path(path).name}]}
    if not file.exists() or read_yaml(file) != document:
        file.parent.mkdir(exist_ok=True)
        write_yaml(file, document)
    with open_repository(root) as repository:
        link_before_checkout(repository, root / path, pointer)
        with suppress(DvcException):
            repository.checkout([str(file)], force=True)
            return
        try:
            repository.pull([str(file)], force=True)
        except Exception as error:  # the remote's file system has its own errors
            reason = f"it is not in DVC's cache, and no remote gave it ({first_line(error)})"
            raise InputError(f"Cannot restore {path}: {reason}.") from None


def has_remote(root: Path) -> bool:
    with open_repository(root) as repository:
        return "remote" in repository.config["core"]


def probe_remote(root: Path) -> None:
    if found := _SECRET.search((root / ".dvc/config").read_text(encoding="utf-8")):
        raise InputError(
            f".dvc/config holds a credential ({found[1] or 'in a URL'}), and a round would commit it. "
            "Move it to .dvc/config.local, where `dvc remote modify --local` writes."
        )
    if has_remote(root):
        with open_repository(root) as repository:
            name = repository.config["core"]["remote"]
            url = re.sub(r"://[^/]*@", "://", repository.config["remote"].get(name, {}).get("url", "no URL"))
            with probing(f"The DVC remote {name} ({url})") as trial:
                remote = repository.cloud.get_remote()
                remote.fs.makedirs(remote.path, exist_ok=True)
                remote.fs.pipe_file(path := remote.fs.join(remote.path, trial), b"")
                remote.fs.rm_file(path)


def push(root: Path, commit: str) -> None:
    """Upload the data of this commit to the DVC remote. What the remote already has is not sent again."""
    with open_repository(root) as repository:
        try:
            repository.push(revs=[commit], workspace=False)
        except Exception as error:  # the remote's file system has its own errors
            raise RunError(f"The upload to the DVC remote failed ({first_line(error)}).") from None


def collect_garbage(root: Path, on_remote: bool) -> int:
    """Delete DVC's data that no workspace, branch, tag or experiment needs. Returns the bytes freed in the cache."""
    recover_judgements(root, must_fetch=on_remote)
    with open_repository(root) as repository:
        cache = Path(repository.cache.local_cache_dir)

        def size() -> int:
            return sum(path.stat().st_size for path in cache.rglob("*") if path.is_file())

        before = size()
        repository.gc(workspace=True, all_tags=True, all_branches=True, all_experiments=True, cloud=on_remote)
        return before - size()


def _used_hashes(repository: Any, **scope: bool) -> set[str]:
    used = repository.used_objs(force=True, **scope)
    return {each.value for hashes in used.values() for each in hashes if each.name == "md5" and not each.isdir}


def free_uploaded(root: Path) -> int:
    """Delete from the cache the files of earlier commits that the remote holds whole. Returns the bytes freed."""
    with open_repository(root) as repository:
        cache, remote = repository.cache.local, repository.cloud.get_remote_odb()
        freed = 0
        for md5 in _used_hashes(repository, all_tags=True, all_branches=True) - _used_hashes(repository):
            file, uploaded = Path(cache.oid_to_path(md5)), remote.oid_to_path(md5)
            if file.exists() and remote.fs.exists(uploaded) and remote.fs.size(uploaded) == file.stat().st_size:
                freed += file.stat().st_size
                file.unlink()
        return freed
