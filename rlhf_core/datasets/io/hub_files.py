"""Datasets on the Hugging Face hub. Only data files are fetched; a dataset's own script is never run."""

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
from .listing import DataFile, Listing, Unreachable
from .split_names import DATASET_DICT, by_split, choose, is_data

_ADDRESS = re.compile(r"hf://(?:datasets/)?(?P<repository>[^/@]+(?:/[^/@]+)?)(?P<rest>[/@].*)?")
#: The branch on which the hub keeps every dataset as Parquet files, under SUBSET/SPLIT/.
_CONVERTED = "refs/convert/parquet"
_DATA_SUFFIX = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|xlsx|parquet|arrow|txt)(\.(gz|bz2|xz|zst))?", re.IGNORECASE)


class _Address(NamedTuple):
    repository: str
    revision: str | None
    #: A file, folder or pattern inside the repository, or nothing.
    inner: str


def _parse_address(path: str) -> _Address:
    """Split `hf://datasets/org/name@revision/inner`. A revision ends at a slash, unless it is one of the hub's own."""
    address = _ADDRESS.fullmatch(path)
    if not address:
        raise InputError(f"{path}: a dataset on the hub is written hf://datasets/org/name.")
    rest = address["rest"] or ""
    if not rest.startswith("@"):
        return _Address(address["repository"], None, rest.strip("/"))
    rest = rest.removeprefix("@")
    special = SPECIAL_REFS_REVISION_REGEX.match(rest)
    revision = special[0] if special else rest.partition("/")[0]
    if not revision:
        raise InputError(f"{path}: a branch, tag or commit has to follow the @.")
    return _Address(address["repository"], unquote(revision), rest.removeprefix(revision).strip("/"))


@contextlib.contextmanager
def _hub_errors(name: str) -> Iterator[None]:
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


@contextlib.contextmanager
def _download(api: HfApi, repository: str, commit: str | None, file: str) -> Iterator[Path]:
    with _hub_errors(f"hf://datasets/{repository}/{file}"):
        path = api.hf_hub_download(repository, file, repo_type="dataset", revision=commit)
    yield Path(path)


def list_hub(source: Source) -> Listing:
    """List the files of the splits that `source` asks for, all at one commit."""
    repository, revision, inner = _parse_address(source.path)
    revision = source.revision or revision
    api = HfApi()
    with _hub_errors(source.path):
        info = api.dataset_info(repository, revision=revision, files_metadata=True, timeout=30)
    entries = {entry.rfilename: entry for entry in info.siblings or ()}
    names = sorted(name for name in entries if _DATA_SUFFIX.fullmatch(name))
    configs = (info.card_data.to_dict() if info.card_data else {}).get("configs")
    if revision == _CONVERTED:
        configs = _converted_configs(names)
        if any(config["config_name"] == inner for config in configs):
            source = source.model_copy(update={"subset": inner})
            inner = ""
    if inner in names:
        splits = {"train": [inner]}
    elif inner and (matches := _matching(inner, names, source)):
        splits = {"train": matches}
    elif configs and not inner:
        splits = _declared_splits(configs, names, source)
    else:
        splits = _splits_under(inner or source.subset, names)
    files, notes = choose(splits, source)
    for split in (source.split or "train", source.held_out_split):
        if split in splits and not splits[split]:
            raise InputError(f"{source.path}: no data file matches what its card gives for the split {split!r}.")
    if not files:
        raise InputError(f"{source.path} holds no data files.")
    listing = Listing(notes=notes)
    for name, held_out in files:
        entry = entries[name]
        version = f"sha256:{entry.lfs.sha256}" if entry.lfs else f"blob:{entry.blob_id or info.sha}"
        fetch = partial(_download, api, repository, info.sha, name)
        url = f"hf://datasets/{repository}/{name}"
        listing.files.append(DataFile(url, entry.size or 0, fetch, held_out, version=version))
    return listing


def _matching(pattern: str, names: Sequence[str], source: Source) -> list[str]:
    """The data files that a pattern matches, as in `datasets`: `*` stays within a folder, and `**` crosses folders."""
    pattern = posixpath.normpath(pattern)
    try:
        expression = re.compile(glob_translate(pattern))
    except ValueError as error:
        raise InputError(f"{source.path}: cannot use the pattern {pattern!r}. {error}.") from None
    return [name for name in names if expression.match(name) and _is_wanted(name, pattern)]


def _is_wanted(name: str, pattern: str) -> bool:
    """Whether a file that matches is data. `datasets` passes over `config.json` and `__folders` unless asked for."""
    if posixpath.basename(name) == "config.json" != posixpath.basename(pattern):
        return False
    return is_data(name) and _special_folders(name) == _special_folders(pattern)


def _special_folders(path: str) -> int:
    return sum(folder.startswith("__") for folder in path.split("/")[:-1])


def _converted_configs(names: Sequence[str]) -> list[dict[str, Any]]:
    """Describe the hub's Parquet branch as a card would. A large split lies in `partial-SPLIT` or `SPLIT-part0`."""
    subsets: dict[str, dict[str, list[str]]] = {}
    for folder in dict.fromkeys(posixpath.dirname(name) for name in names if name.count("/") == 2):
        subset, split_folder = folder.split("/")
        split = re.sub(r"^partial-|-part\d+$", "", split_folder)
        subsets.setdefault(subset, {}).setdefault(split, []).append(f"{folder}/*")
    return [{"config_name": subset, "data_files": files} for subset, files in subsets.items()]


def _splits_under(folder: str | None, names: Sequence[str]) -> dict[str, list[str]]:
    return by_split([name for name in names if not folder or name.startswith(folder + "/") or name == DATASET_DICT])


def _declared_splits(configs: list[dict[str, Any]], names: Sequence[str], source: Source) -> dict[str, list[str]]:
    """The files that the dataset's card gives to each split."""
    by_name = {str(config.get("config_name", "default")): config for config in configs}
    defaults = [name for name, config in by_name.items() if config.get("default") or len(by_name) == 1]
    subset = source.subset or next(iter(defaults), "default")
    if subset not in by_name:
        raise InputError(
            f"{source.path} has the subsets {', '.join(by_name)}. Name one: `subset` in data.sources, --subset on "
            "the command line."
        )
    folder = posixpath.normpath(by_name[subset].get("data_dir") or ".")
    declared = by_name[subset].get("data_files")
    if not declared:
        return _splits_under(folder if folder != "." else None, names)
    if isinstance(declared, dict):
        declared = [{"split": split, "path": path} for split, path in declared.items()]
    splits: dict[str, list[str]] = {}
    for item in as_list(declared):
        split, paths = (item["split"], item["path"]) if isinstance(item, dict) else ("train", item)
        for path in as_list(paths):
            splits.setdefault(split, []).extend(_matching(f"{folder}/{path}", names, source))
    return splits
