"""Lists the files of a dataset on the Hugging Face hub. Only data files are fetched; a dataset's script never runs."""

import contextlib
import posixpath
import re
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from fsspec.utils import glob_translate
from huggingface_hub import HfApi, errors
from huggingface_hub.hf_api import SPECIAL_REFS_REVISION_REGEX

from ...config.data import Source
from ...errors import InputError, first_line
from ..rows import as_list
from .locations import DataFile, Listing, Unreachable
from .split_names import DATASET_DICT, FilesBySplit, choose_splits, group_by_split, is_data_file

#: One subset of a dataset, as an entry of `configs` in its card describes it.
CardConfig = dict[str, Any]

_ADDRESS = re.compile(r"hf://(?:datasets/)?(?P<repository>[^/@]+(?:/[^/@]+)?)(?P<rest>[/@].*)?")
#: The branch on which the hub keeps every dataset as Parquet files, under SUBSET/SPLIT/.
_PARQUET_BRANCH = "refs/convert/parquet"
_DATA_SUFFIX = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|xlsx|parquet|arrow|txt)(\.(gz|bz2|xz|zst))?", re.IGNORECASE)


class _HubAddress(NamedTuple):
    repository: str
    revision: str | None
    #: A file, folder or pattern inside the repository, or "".
    inner_path: str


def list_hub(source: Source) -> Listing:
    """List the files of the splits that `source` asks for, all at one commit."""
    address = _parse_address(source.path)
    revision = source.revision or address.revision
    api = HfApi()
    with _hub_errors(source.path):
        info = api.dataset_info(address.repository, revision=revision, files_metadata=True, timeout=30)
    entries = {entry.rfilename: entry for entry in info.siblings or ()}
    names = sorted(name for name in entries if _DATA_SUFFIX.fullmatch(name))

    inner_path = address.inner_path
    configs = None
    if revision == _PARQUET_BRANCH:
        configs = _parquet_branch_configs(names)
        if any(config["config_name"] == inner_path for config in configs):
            source = source.model_copy(update={"subset": inner_path})
            inner_path = ""
    elif info.card_data:
        configs = info.card_data.to_dict().get("configs")

    splits = _find_splits(inner_path, configs, names, source)
    chosen, notes = choose_splits(splits, source)
    for split in (source.split or "train", source.held_out_split):
        if split in splits and not splits[split]:
            raise InputError(f"{source.path}: no data file matches what its card gives for the split {split!r}.")
    if not chosen:
        raise InputError(f"{source.path} holds no data files.")

    listing = Listing(notes=notes)
    for name, held_out in chosen:
        entry = entries[name]
        version = f"sha256:{entry.lfs.sha256}" if entry.lfs else f"blob:{entry.blob_id or info.sha}"
        fetch = partial(_download, api, address.repository, info.sha, name)
        url = f"hf://datasets/{address.repository}/{name}"
        listing.files.append(DataFile(url, entry.size or 0, fetch, held_out, version=version))
    return listing


def _parse_address(path: str) -> _HubAddress:
    """Split `hf://datasets/org/name@revision/inner`. A revision ends at a slash, unless it is one of the hub's own."""
    address = _ADDRESS.fullmatch(path)
    if not address:
        raise InputError(f"{path}: a dataset on the hub is written hf://datasets/org/name.")
    rest = address["rest"] or ""
    if not rest.startswith("@"):
        return _HubAddress(address["repository"], None, rest.strip("/"))

    rest = rest.removeprefix("@")
    special_revision = SPECIAL_REFS_REVISION_REGEX.match(rest)
    revision = special_revision[0] if special_revision else rest.partition("/")[0]
    if not revision:
        raise InputError(f"{path}: a branch, tag or commit has to follow the @.")
    return _HubAddress(address["repository"], unquote(revision), rest.removeprefix(revision).strip("/"))


def _find_splits(
    inner_path: str, configs: list[CardConfig] | None, names: Sequence[str], source: Source
) -> FilesBySplit:
    """Group a dataset's files by split: as the path in the address says, or else its card, or else their names."""
    if inner_path in names:
        return {"train": [inner_path]}
    if inner_path:
        matches = _glob(inner_path, names, source)
        if matches:
            return {"train": matches}
        return _splits_by_name(inner_path, names)
    if configs:
        return _splits_in_card(_choose_subset(configs, source), names, source)
    return _splits_by_name(source.subset, names)


def _splits_by_name(folder: str | None, names: Sequence[str]) -> FilesBySplit:
    """Group the files of a folder, or of the whole repository, by the splits that their names give."""
    if folder:
        names = [name for name in names if name.startswith(folder + "/") or name == DATASET_DICT]
    return group_by_split(names)


def _choose_subset(configs: list[CardConfig], source: Source) -> CardConfig:
    """Return the subset that the source names, or else the card's default."""
    by_name = {str(config.get("config_name", "default")): config for config in configs}
    defaults = [name for name, config in by_name.items() if config.get("default") or len(by_name) == 1]
    subset = source.subset or next(iter(defaults), "default")
    if subset not in by_name:
        raise InputError(
            f"{source.path} has the subsets {', '.join(by_name)}. Name one: `subset` in data.sources, --subset on "
            "the command line."
        )
    return by_name[subset]


def _splits_in_card(config: CardConfig, names: Sequence[str], source: Source) -> FilesBySplit:
    """Return the files that the dataset's card gives to each split of one subset."""
    folder = posixpath.normpath(config.get("data_dir") or ".")
    declared = config.get("data_files")
    if not declared:
        return _splits_by_name(None if folder == "." else folder, names)
    if isinstance(declared, dict):
        declared = [{"split": split, "path": path} for split, path in declared.items()]

    splits: FilesBySplit = {}
    for entry in as_list(declared):
        if not isinstance(entry, dict):
            entry = {"split": "train", "path": entry}
        for pattern in as_list(entry["path"]):
            matches = _glob(f"{folder}/{pattern}", names, source)
            splits.setdefault(entry["split"], []).extend(matches)
    return splits


def _parquet_branch_configs(names: Sequence[str]) -> list[CardConfig]:
    """Describe the hub's Parquet branch as a card would. A large split lies in `partial-SPLIT` or `SPLIT-part0`."""
    folders = dict.fromkeys(posixpath.dirname(name) for name in names if name.count("/") == 2)
    subsets: dict[str, dict[str, list[str]]] = {}
    for folder in folders:
        subset, split_folder = folder.split("/")
        split = re.sub(r"^partial-|-part\d+$", "", split_folder)
        patterns_by_split = subsets.setdefault(subset, {})
        patterns_by_split.setdefault(split, []).append(f"{folder}/*")
    return [{"config_name": subset, "data_files": patterns} for subset, patterns in subsets.items()]


def _glob(pattern: str, names: Sequence[str], source: Source) -> list[str]:
    """Return the data files that a pattern matches. fsspec defines the patterns, as it does for `datasets`."""
    pattern = posixpath.normpath(pattern)
    try:
        expression = re.compile(glob_translate(pattern))
    except ValueError as error:
        raise InputError(f"{source.path}: cannot use the pattern {pattern!r}. {error}.") from None
    matches = [name for name in names if expression.match(name)]
    return [name for name in matches if is_data_file(name) and not _is_ignored_by_datasets(name, pattern)]


def _is_ignored_by_datasets(name: str, pattern: str) -> bool:
    """Whether `datasets` passes over a match: `config.json` and `__folders`, unless the pattern spells them out."""
    if posixpath.basename(name) == "config.json" and posixpath.basename(pattern) != "config.json":
        return True
    return _count_special_folders(name) != _count_special_folders(pattern)


def _count_special_folders(path: str) -> int:
    folders = path.split("/")[:-1]
    return len([folder for folder in folders if folder.startswith("__")])


@contextlib.contextmanager
def _download(api: HfApi, repository: str, commit: str | None, file: str) -> Iterator[Path]:
    with _hub_errors(f"hf://datasets/{repository}/{file}"):
        path = api.hf_hub_download(repository, file, repo_type="dataset", revision=commit)
    yield Path(path)


@contextlib.contextmanager
def _hub_errors(name: str) -> Iterator[None]:
    """Turn the errors of the hub into `InputError`, or into `Unreachable` if the server failed or did not answer."""
    try:
        yield
    except errors.GatedRepoError:
        raise InputError(f"{name} is gated. Accept its terms on the hub, then run `hf auth login`.") from None
    except errors.RevisionNotFoundError:
        raise InputError(f"{name} has no such revision.") from None
    except errors.RepositoryNotFoundError:
        raise InputError(f"{name} is not on the hub, or it is private and needs `hf auth login`.") from None
    except errors.HfHubHTTPError as error:
        failure = Unreachable if error.response.status_code >= 500 else InputError
        raise failure(f"Cannot read {name}: {first_line(error)}") from None
    except errors.HFValidationError as error:
        raise InputError(f"{name}: {first_line(error)}") from None
    except Exception as error:  # the hub's HTTP client, and so its exceptions, differ between releases
        raise Unreachable(f"Cannot reach {name}: {first_line(error)}") from None
