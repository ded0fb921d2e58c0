"""Datasets on the Hugging Face hub. Only data files are fetched; a dataset's own script is never run."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, errors

from ..config.data import Source
from ..errors import InputError, first_line
from .listing import DataFile, Listing, Unreachable
from .rows import as_list
from .splits import DATASET_DICT, by_split, choose, is_data

_ADDRESS = re.compile(r"hf://(?:datasets/)?([^/@]+(?:/[^/@]+)?)(?:@([^/]+))?(?:/(.*?))?/?")
_DATA_SUFFIX = re.compile(r".*\.(jsonl?|ndjson|csv|tsv|xlsx|parquet|arrow|txt)(\.(gz|bz2|xz|zst))?", re.IGNORECASE)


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
    address = _ADDRESS.fullmatch(source.path)
    if not address:
        raise InputError(f"{source.path}: a dataset on the hub is written hf://datasets/org/name.")
    repository, revision, inner = address.groups()
    api = HfApi()
    with _hub_errors(source.path):
        info = api.dataset_info(repository, revision=source.revision or revision, files_metadata=True, timeout=30)
    entries = {entry.rfilename: entry for entry in info.siblings or ()}
    names = sorted(name for name in entries if _DATA_SUFFIX.fullmatch(name))
    configs = (info.card_data.to_dict() if info.card_data else {}).get("configs")
    if inner and (matches := [name for name in names if is_data(name) and fnmatchcase(name, inner)]):
        splits = {"train": matches}
    elif configs and not inner:
        splits = _declared_splits(configs, names, source)
    else:
        splits = _splits_under(inner or source.subset, names)
    files, notes = choose(splits, source)
    listing = Listing(notes=notes)
    for name, held_out in files:
        entry = entries[name]
        version = f"sha256:{entry.lfs.sha256}" if entry.lfs else f"blob:{entry.blob_id or info.sha}"
        fetch = partial(_download, api, repository, info.sha, name)
        url = f"hf://datasets/{repository}/{name}"
        listing.files.append(DataFile(url, entry.size or 0, fetch, held_out, version=version))
    return listing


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
    folder, declared = by_name[subset].get("data_dir"), by_name[subset].get("data_files")
    if not declared:
        return _splits_under(folder, names)
    if isinstance(declared, dict):
        declared = [{"split": split, "path": path} for split, path in declared.items()]
    splits: dict[str, list[str]] = {}
    for item in as_list(declared):
        split, paths = (item["split"], item["path"]) if isinstance(item, dict) else ("train", item)
        for path in as_list(paths):
            pattern = (f"{folder}/{path}" if folder else path).removeprefix("./").replace("**/", "*")
            splits.setdefault(split, []).extend(name for name in names if is_data(name) and fnmatchcase(name, pattern))
    return {split: files for split, files in splits.items() if files}
