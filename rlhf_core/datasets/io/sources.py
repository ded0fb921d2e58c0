"""Finds the files of each kind of data: those of the sources in the settings, and those in `data/raw`."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from ...config.data import DataSettings, Kind, Source
from ...errors import InputError
from .locations import DataFile, Listing, list_local, list_s3, local_file, names_under
from .split_names import DATASET_DICT, is_data_file, named_as_held_out

KINDS: tuple[Kind, ...] = ("sft", "preference", "prompts", "pretrain")
RAW_FOLDER = "data/raw"


def list_files(root: Path, source: Source) -> Listing:
    """List the files that a source's path stands for, on the local disk, in S3 or on the hub."""
    if source.path.startswith("hf://"):
        from .hub_files import list_hub

        return list_hub(source)
    if source.path.startswith("s3://"):
        return list_s3(source)
    if re.match(r"\w+://", source.path):
        raise InputError(f"{source.path}: a source is a path, s3://bucket/key or hf://datasets/org/name.")
    return list_local(root, source)


def list_sources(root: Path, kind: Kind, settings: DataSettings) -> list[tuple[Source, Listing]]:
    """List a kind's sources with their files: those in the settings, then the rest of `data/raw/KIND` as one."""
    root = root.absolute()
    sources = [(source, list_files(root, source)) for source in settings.sources if source.kind == kind]

    configured_files = [file for _, listing in sources for file in listing.files]
    claimed = {Path(os.path.normpath(root / source.path)) for source, _ in sources}
    claimed |= {file.path for file in configured_files if file.path}

    rest = _list_unclaimed(root, kind, claimed)
    if rest.files:
        _hold_out_test_files(rest, configured_files, root / RAW_FOLDER / kind)
        sources.append((Source(kind=kind, path=f"{RAW_FOLDER}/{kind}"), rest))
    return sources


@contextmanager
def naming_task(task: str) -> Iterator[None]:
    """Put a task's name before any `InputError` of the block. Data that belongs to no task has the name ""."""
    try:
        yield
    except InputError as error:
        if not task:
            raise
        raise type(error)(f"tasks.{task}.prompts: {error}") from None


def prompts_outside_tasks(root: Path, settings: DataSettings, task_files: Sequence[DataFile]) -> list[str]:
    """Name the prompt sources, and the files in `data/raw/prompts`, that go unused because there are tasks."""
    root = root.absolute()
    sources = [source.path for source in settings.sources if source.kind == "prompts"]
    names = [f"{path} of data.sources" for path in sources]

    claimed = {file.path for file in task_files}
    claimed |= {Path(os.path.normpath(root / path)) for path in sources}
    folder = root / RAW_FOLDER / "prompts"
    for name in names_under(folder):
        if is_data_file(name) and folder / name not in claimed:
            names.append(f"{RAW_FOLDER}/prompts/{name}")
    return names


def _list_unclaimed(root: Path, kind: Kind, claimed: set[Path]) -> Listing:
    """List the files in `data/raw/KIND` that no source in the settings has `claimed`."""
    folder = root / RAW_FOLDER / kind
    rest = Listing()
    if folder in claimed or not folder.is_dir():
        return rest

    entries = sorted(path for path in folder.iterdir() if is_data_file(path.name))
    if (folder / DATASET_DICT).exists():  # the folder itself is one saved dataset
        entries = [folder]
    for path in entries:
        if path in claimed:
            continue
        if not path.is_dir():
            rest.files.append(local_file(root, path))
        elif any(is_data_file(name) and path / name not in claimed for name in names_under(path)):
            listing = list_files(root, Source(kind=kind, path=path.relative_to(root).as_posix()))
            rest.files += [file for file in listing.files if file.path not in claimed]
            rest.notes += listing.notes
    return rest


def _hold_out_test_files(rest: Listing, configured_files: list[DataFile], folder: Path) -> None:
    """Mark as held out the files of `rest`, in a kind's `folder`, that are named as a test or validation split."""

    def short_name(file: DataFile) -> str:
        if file.path and file.path.is_relative_to(folder):
            return file.path.relative_to(folder).as_posix()
        return file.name.rpartition("/")[2]

    held_out = named_as_held_out([short_name(file) for file in configured_files + rest.files])
    rest.files = [replace(file, held_out=short_name(file) in held_out) for file in rest.files]
    for file in rest.files:
        if file.held_out:
            rest.notes.append(f"{file.name} is held out, as it is named as a test or validation split.")
