"""Describes the files of a source, and lists those on the local disk and in S3. `hub_files` lists those on the hub."""

import contextlib
import glob
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ...config.data import Source
from ...errors import InputError, first_line
from .split_names import choose_splits, group_by_split, is_data_file


class Unreachable(InputError):
    """A server did not answer, so nothing is known about its files."""


@dataclass(frozen=True)
class DataFile:
    """One file of a source, wherever it is kept."""

    #: The file's name in messages and fingerprints.
    name: str
    size: int
    #: Gives the content as a local file for the time of a `with` block.
    fetch: Callable[[], contextlib.AbstractContextManager[Path]]
    held_out: bool = False
    #: A local file has a `path`. A remote one has a `version`, its store's content hash.
    path: Path | None = None
    version: str | None = None


@dataclass
class Listing:
    """The files of a source, with notes for the user on how they were chosen."""

    files: list[DataFile] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def list_local(root: Path, source: Source) -> Listing:
    """List the files of a source whose path is a local file, folder or glob pattern."""
    pattern = os.path.expanduser(source.path)  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    path = root / pattern
    if path.is_dir():
        chosen, notes = choose_splits(group_by_split(names_under(path)), source)
        return Listing([local_file(root, path / name, held_out) for name, held_out in chosen], notes)

    matches = [path] if path.exists() else _glob_data_files(root, pattern)
    if not matches:
        problem = f"{source.path} does not exist."
        if re.fullmatch(r"[\w.-]+/[\w-]+", source.path):
            problem += f" A dataset on the hub is written hf://datasets/{source.path}."
        raise InputError(problem)
    _refuse_split_settings(source)
    return Listing([local_file(root, match) for match in matches])


def local_file(root: Path, path: Path, held_out: bool = False) -> DataFile:
    """Describe a local file. One inside the workspace is named from `root`."""
    path = Path(os.path.normpath(path))
    name = str(path)
    if path.is_relative_to(root):
        name = path.relative_to(root).as_posix()
    try:
        size = path.stat().st_size
    except OSError as error:
        raise InputError(f"Cannot read {name}: {error.strerror}.") from None
    return DataFile(name, size, lambda: contextlib.nullcontext(path), held_out, path)


def names_under(folder: Path) -> list[str]:
    """Return the sorted relative names of the files below a folder. Hidden folders are not entered."""
    names = []
    for parent, folders, files in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith(".")]
        names += [(Path(parent) / name).relative_to(folder).as_posix() for name in files]
    return sorted(names)


def _glob_data_files(root: Path, pattern: str) -> list[Path]:
    names = glob.glob(pattern, root_dir=root, recursive=True)  # noqa: PTH207 (the pattern may be absolute)
    paths = [root / name for name in sorted(names)]
    return [path for path in paths if path.is_file() and is_data_file(path.name)]


def _refuse_split_settings(source: Source) -> None:
    if source.held_out_split or source.split not in (None, "train"):
        raise InputError(
            f"{source.path} has no splits: `split` and `held_out_split` are for a folder or a hub dataset."
        )


def list_s3(source: Source) -> Listing:
    """List the files of a source whose path is an object, a folder or a glob pattern in S3."""
    import fsspec

    key = source.path.removeprefix("s3://").rstrip("/")
    with _s3_errors(source.path):
        store = fsspec.filesystem("s3", skip_instance_cache=True, use_listings_cache=False)
        objects = _find_objects(store, key)

    listing = Listing()
    is_folder = "*" not in key and key not in objects
    if is_folder:
        names = [name.removeprefix(key + "/") for name in objects]
        chosen, listing.notes = choose_splits(group_by_split(names), source)
        chosen = [(f"{key}/{name}", held_out) for name, held_out in chosen]
    else:
        _refuse_split_settings(source)
        chosen = [(name, False) for name in sorted(objects) if name == key or is_data_file(name.rpartition("/")[2])]

    for name, held_out in chosen:
        version = "etag:" + objects[name]["ETag"].strip('"')
        fetch = partial(_download, store, name)
        listing.files.append(DataFile(f"s3://{name}", objects[name]["size"], fetch, held_out, version=version))
    return listing


def _find_objects(store: Any, key: str) -> dict[str, Any]:
    """Return the details of the files that a key stands for, by name. Raises `FileNotFoundError` if there are none."""
    search = store.glob if "*" in key else store.find
    entries = search(key, detail=True)
    objects = {name: info for name, info in entries.items() if info["type"] == "file" and not name.endswith("/")}
    if not objects:
        store.info(key)  # `find` hides a refusal, and this raises it
        raise FileNotFoundError(key)
    return objects


@contextlib.contextmanager
def _download(store: Any, key: str) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix="rlhf-") as folder:
        path = Path(folder) / "download"
        with _s3_errors(f"s3://{key}"):
            store.get_file(key, str(path))
        yield path


@contextlib.contextmanager
def _s3_errors(url: str) -> Iterator[None]:
    """Turn the errors of S3 into `InputError`, or into `Unreachable` if the server did not answer."""
    from botocore import exceptions

    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{url} does not exist.") from None
    except (exceptions.ConnectionError, exceptions.HTTPClientError) as error:
        raise Unreachable(f"Cannot reach {url}: {first_line(error)}") from None
    except (OSError, ValueError, exceptions.BotoCoreError, exceptions.ClientError) as error:
        raise InputError(f"Cannot read {url}: {first_line(error)}") from None
