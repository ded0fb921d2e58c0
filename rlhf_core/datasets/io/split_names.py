"""Which files of a dataset folder hold data, and of which split. Decided from names, so it works on any store."""

import re
from collections.abc import Mapping, Sequence
from pathlib import PurePosixPath

from ...config.data import Source
from ...errors import InputError

_SPLIT_WORD = re.compile(
    r"(?:^|[-_./ ])(train|training|validation|valid|val|dev|test|testing|eval|evaluation)(?=[-_./ 0-9])"
)
_SAME_SPLIT = {"training": "train", "valid": "validation", "val": "validation", "testing": "test", "evaluation": "test"}
_SHARD_NUMBER = re.compile(r"[-_ ]?\d+(-of-\d+.*)?$")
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


def named_as_held_out(names: Sequence[str]) -> set[str]:
    """Pick the files that their names set aside for testing or validation, from files that were put side by side.

    Beside a file that is named for training, any word for such a split counts. Otherwise the word must be all that
    the name has, or all that it adds to another's: `test.csv` and `chats_test.csv` beside `chats.csv`, but not
    `unit_test_questions.csv`. Something is always left to train on.
    """
    splits = {name: _innermost_split(name) for name in names}
    candidates = {name for name, split in splits.items() if split not in (None, "train")}
    if "train" in splits.values():
        return candidates
    others = {_stem(name) for name in names if name not in candidates}
    if not others:
        return set()
    return {name for name in candidates if _stem(name) == "" or _stem(name) in others or _is_in_split_folder(name)}


def _innermost_split(name: str) -> str | None:
    """The split that a file's own name gives, or else the nearest of its folders."""
    splits = (split_of(part + "/") for part in reversed(PurePosixPath(name).parts))
    return next(filter(None, splits), None)


def _stem(name: str) -> str:
    """A file's or folder's own name without its suffixes, its word for a split and its shard's number."""
    bare = _SPLIT_WORD.sub("", PurePosixPath(name).name.lower().partition(".")[0] + ".")
    return _SHARD_NUMBER.sub("", bare.rstrip(".")).strip("-_ ")


def _is_in_split_folder(name: str) -> bool:
    return any(split_of(folder + "/") and not _stem(folder) for folder in PurePosixPath(name).parts[:-1])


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
