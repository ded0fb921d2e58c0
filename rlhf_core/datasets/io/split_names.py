"""Decides which files of a dataset hold data, and of which split. It goes by names alone, so it works on any store."""

import re
from collections.abc import Sequence
from pathlib import PurePosixPath

from ...config.data import Source
from ...errors import InputError

#: The names of the files of each split, such as `{"train": ["a.csv"], "test": ["test.csv"]}`.
FilesBySplit = dict[str, list[str]]

#: The file that `DatasetDict.save_to_disk` writes beside its folder for each split.
DATASET_DICT = "dataset_dict.json"

_SPLIT_WORD = re.compile(
    r"(?:^|[-_./ ])(train|training|validation|valid|val|dev|test|testing|eval|evaluation)(?=[-_./ 0-9])"
)
_SYNONYMS = {"training": "train", "valid": "validation", "val": "validation", "testing": "test", "evaluation": "test"}
_SHARD_NUMBER = re.compile(r"[-_ ]?\d+(-of-\d+.*)?$")
#: How the hub names a shard, such as `data/train_sft-00000-of-00003.parquet`. The group is the split.
_HUB_SHARD = re.compile(r"(?:^|/)data/(\w+)-\d{5}-of-\d{5}")
_NOT_DATA = re.compile(
    r"(readme|licen[cs]e|notice)(\.(md|txt|rst))?|thumbs\.db|desktop\.ini|_success|~\$.*|.*\.(dvc|md|py)"
    r"|dataset_(infos?|dict)\.json|state\.json|cache-[0-9a-f_of]+\.arrow",
    re.IGNORECASE,
)


def is_data_file(name: str) -> bool:
    """Check that a file is data, and not a placeholder, a note, or something left by an editor or `datasets`."""
    parts = PurePosixPath(name).parts
    is_hidden = any(part.startswith((".", "__MACOSX")) for part in parts)
    return not is_hidden and not _NOT_DATA.fullmatch(parts[-1])


def group_by_split(names: Sequence[str]) -> FilesBySplit:
    """Group the data files among `names`, relative to one folder, by split. A file that names none is `train`."""
    paths = [PurePosixPath(name) for name in names]
    saved_datasets = [path.parent for path in paths if path.name == DATASET_DICT]

    splits: FilesBySplit = {}
    for name in sorted(names):
        if not is_data_file(name):
            continue
        split = _split_in_name(name) or "train"
        folder = PurePosixPath(name).parent
        if folder.name and folder.parent in saved_datasets:  # there, each folder is a split
            split = folder.name
        splits.setdefault(split, []).append(name)
    return splits


def choose_splits(splits: FilesBySplit, source: Source) -> tuple[list[tuple[str, bool]], list[str]]:
    """Return the files to read, each as (name, whether it is held out), and a note on each split that is not read."""
    if not splits:
        raise InputError(f"{source.path} holds no data files.")

    default_split = next(iter(splits)) if len(splits) == 1 else "train"
    train_split = source.split or default_split
    if train_split == source.held_out_split:
        raise InputError(f"{source.path}: `split` and `held_out_split` are both {source.held_out_split!r}.")
    wanted = [train_split]
    if source.held_out_split:
        wanted.append(source.held_out_split)

    files = []
    for split in wanted:
        if split not in splits:
            raise InputError(
                f"{source.path} has no split {split!r}. Its splits are: {', '.join(splits)}. Name one: `split` in "
                "data.sources, --split on the command line."
            )
        files += [(name, split == source.held_out_split) for name in splits[split]]

    unread = [split for split in splits if split not in wanted]
    notes = [f"{source.path}: not reading the split {split}; `held_out_split` would hold it out." for split in unread]
    return files, notes


def named_as_held_out(names: Sequence[str]) -> set[str]:
    """Pick the files whose names set them aside for testing or validation, from files that were put side by side.

    Beside a file that is named for training, any word for such a split counts. Otherwise the word must be all that
    the name has, or all that it adds to another file's: `test.csv` and `chats_test.csv` beside `chats.csv`, but not
    `unit_test_questions.csv`. Something is always left to train on.
    """
    splits = {name: _innermost_split(name) for name in names}
    candidates = {name for name, split in splits.items() if split not in (None, "train")}
    if "train" in splits.values():
        return candidates

    other_stems = {_stem(name) for name in names if name not in candidates}
    if not other_stems:
        return set()
    return {name for name in candidates if not _stem(name) or _stem(name) in other_stems or _is_in_split_folder(name)}


def _split_in_name(name: str) -> str | None:
    shard = _HUB_SHARD.search(name)
    if shard:
        return shard[1]
    word = _SPLIT_WORD.search(name.lower())
    if word:
        return _SYNONYMS.get(word[1], word[1])
    return None


def _innermost_split(name: str) -> str | None:
    """Return the split that a file's own name gives, or else the nearest of its folders that gives one."""
    for part in reversed(PurePosixPath(name).parts):
        split = _split_in_name(part + "/")
        if split:
            return split
    return None


def _stem(name: str) -> str:
    """Return a file's or folder's own name without its suffixes, its word for a split and its shard's number."""
    without_suffixes = PurePosixPath(name).name.lower().partition(".")[0]
    without_split = _SPLIT_WORD.sub("", without_suffixes + ".").rstrip(".")  # the pattern needs a mark after the word
    return _SHARD_NUMBER.sub("", without_split).strip("-_ ")


def _is_in_split_folder(name: str) -> bool:
    """Whether one of a file's folders is named for a split and nothing else, such as `test/`."""
    folders = PurePosixPath(name).parts[:-1]
    return any(_split_in_name(folder + "/") and not _stem(folder) for folder in folders)
