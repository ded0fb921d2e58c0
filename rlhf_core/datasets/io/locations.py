"""Lists the files that a source's path stands for: local, in S3 or, through `hub_files`, on the hub."""

import contextlib
import glob
import os
import re
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from ...config.data import Source
from ...errors import InputError, first_line
from .listing import DataFile, Listing, Unreachable
from .split_names import by_split, choose, is_data


def list_files(root: Path, source: Source) -> Listing:
    if source.path.startswith("hf://"):
        from .hub_files import list_hub

        return list_hub(source)
    if source.path.startswith("s3://"):
        return _list_s3(source)
    if re.match(r"\w+://", source.path):
        raise InputError(f"{source.path}: a source is a path, s3://bucket/key or hf://datasets/org/name.")
    return _list_local(root, source)


def local_file(root: Path, path: Path, held_out: bool = False) -> DataFile:
    path = Path(os.path.normpath(path))
    name = path.relative_to(root).as_posix() if path.is_relative_to(root) else str(path)
    try:
        return DataFile(name, path.stat().st_size, lambda: contextlib.nullcontext(path), held_out, path)
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None


def names_under(folder: Path) -> list[str]:
    names = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        names += [(Path(parent) / name).relative_to(folder).as_posix() for name in files]
    return sorted(names)


def _refuse_split_settings(source: Source) -> None:
    if source.held_out_split or source.split not in (None, "train"):
        raise InputError(
            f"{source.path} has no splits: `split` and `held_out_split` are for a folder or a hub dataset."
        )


def _list_local(root: Path, source: Source) -> Listing:
    pattern = os.path.expanduser(source.path)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    path = root / pattern
    if path.is_dir():
        files, notes = choose(by_split(names_under(path)), source)
        return Listing([local_file(root, path / name, held) for name, held in files], notes)
    matches = [path]
    if not path.exists():
        names = sorted(glob.glob(pattern, root_dir=root, recursive=True))  # noqa: PTH207 (it may be absolute)
        matches = [root / name for name in names if (root / name).is_file() and is_data(Path(name).name)]
    if not matches:
        on_hub = re.fullmatch(r"[\w.-]+/[\w-]+", source.path)
        hint = f" A dataset on the hub is written hf://datasets/{source.path}." if on_hub else ""
        raise InputError(f"{source.path} does not exist.{hint}")
    _refuse_split_settings(source)
    return Listing([local_file(root, match) for match in matches])


@contextlib.contextmanager
def _s3_errors(url: str) -> Iterator[None]:
    from botocore import exceptions

    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{url} does not exist.") from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise Unreachable(f"Cannot reach {url}: {first_line(error)}") from None
    except (OSError, ValueError, exceptions.BotoCoreError, exceptions.ClientError) as error:
        raise InputError(f"Cannot read {url}: {first_line(error)}") from None


@contextlib.contextmanager
def _download(store: Any, key: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="rlhf-") as folder:
        with _s3_errors(f"s3://{key}"):
            store.get_file(key, str(Path(folder) / "download"))
        yield Path(folder) / "download"


def _list_s3(source: Source) -> Listing:
    import fsspec

    key = source.path.removeprefix("s3://").rstrip("/")
    listing = Listing()
    with _s3_errors(source.path):
        store = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
        found = store.glob(key, detail=True) if "*" in key else store.find(key, detail=True)
        found = {name: info for name, info in found.items() if info["type"] == "file" and not name.endswith("/")}
        if not found:
            store.info(key)  # `find` hides a refusal
            raise FileNotFoundError(key)
    if "*" in key or key in found:
        _refuse_split_settings(source)
        files = [(name, False) for name in sorted(found) if name == key or is_data(name.rpartition("/")[2])]
    else:
        files, listing.notes = choose(by_split([name.removeprefix(key + "/") for name in found]), source)
        files = [(f"{key}/{name}", held_out) for name, held_out in files]
    for name, held_out in files:
        size, version = found[name]["size"], "etag:" + found[name]["ETag"].strip('"')
        listing.files.append(DataFile(f"s3://{name}", size, partial(_download, store, name), held_out, None, version))
    return listing
