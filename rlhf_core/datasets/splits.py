"""Which files of a dataset folder hold data, and of which split. Decided from names, so it works on any store."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from ..config.data import Source
from ..errors import InputError

_SPLIT_WORD = re.compile(r"(?:^|[-_./ ])(train|training|validation|valid|val|dev|test|testing|eval)(?=[-_./ 0-9])")
_SAME_SPLIT = {"training": "train", "valid": "validation", "val": "validation", "testing": "test"}
_SHARD = re.compile(r"(?:^|/)data/(\w+)-\d{5}-of-\d{5}")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice)(\.(md|txt|rst))?|thumbs\.db|desktop\.ini|_success|~\$.*|.*\.(dvc|md|py)"
    r"|dataset_(infos?|dict)\.json|state\.json|cache-[0-9a-f_of]+\.arrow",
    re.IGNORECASE,
)
DATASET_DICT = "dataset_dict.json"


def is_data(name: str) -> bool:
    """Whether a file is data, and not a placeholder, a note, or something left by an editor or `datasets`."""
    parts = PurePosixPath(name).parts
    return not any(part.startswith((".", "__MACOSX")) for part in parts) and not _NOT_DATA.fullmatch(parts[-1])


def split_of(name: str) -> str | None:
    if shard := _SHARD.search(name):
        return shard[1]
    word = _SPLIT_WORD.search(name.lower())
    return _SAME_SPLIT.get(word[1], word[1]) if word else None


def by_split(names: Sequence[str]) -> dict[str, list[str]]:
    """Group the data files among `names`, relative to one folder, by split. A file that names none is `train`."""
    saved = [PurePosixPath(name).parent for name in names if PurePosixPath(name).name == DATASET_DICT]
    splits: dict[str, list[str]] = {}
    for name in sorted(filter(is_data, names)):
        folder = PurePosixPath(name).parent
        split = folder.name if folder.name and folder.parent in saved else split_of(name)
        splits.setdefault(split or "train", []).append(name)
    return splits


def choose(splits: Mapping[str, list[str]], source: Source) -> tuple[list[tuple[str, bool]], list[str]]:
    """The files to read, each with whether it is held out, and a note on each split that is not read."""
    only = next(iter(splits)) if len(splits) == 1 else "train"
    wanted = {source.split or only: False} | ({source.held_out_split: True} if source.held_out_split else {})
    if not splits:
        raise InputError(f"{source.path} holds no data files.")
    if all(wanted.values()):
        raise InputError(f"{source.path}: `split` and `held_out_split` are both {source.held_out_split!r}.")
    for split in wanted:
        if split not in splits:
            raise InputError(
                f"{source.path} has no split {split!r}. Its splits are: {', '.join(splits)}. Name one: `split` in "
                "data.sources, --split on the command line."
            )
    files = [(name, held_out) for split, held_out in wanted.items() for name in splits[split]]
    unread = [split for split in splits if split not in wanted]
    notes = [f"{source.path}: not reading the split {split}; `held_out_split` would hold it out." for split in unread]
    return files, notes
