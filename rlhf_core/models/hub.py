"""Downloading a model from the Hugging Face hub.

Each file is asked for by name, as `from_pretrained` does, because some mirrors serve files but no listing.
"""

import functools
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from .remote_code import code_is_trusted, runs_own_code

#: Files that only some models have. LLaMA-Factory keeps a reward model's head in the last two.
_OPTIONAL_FILES = ("generation_config.json", "value_head.safetensors", "value_head.bin")


def weight_names(folder: Path) -> list[str]:
    """The files in which `transformers` looks for weights, in its order. An index stands for its shards."""
    with suppress(OSError, ValueError, KeyError, TypeError):  # loading the config says what is wrong with it
        return [json.loads((folder / "config.json").read_bytes())["transformers_weights"]]
    return [name + index for name in ("model.safetensors", "pytorch_model.bin") for index in ("", ".index.json")]


def shards_of(folder: Path, name: str) -> list[str]:
    if not name.endswith(".index.json"):
        return [name]
    return sorted(set(json.loads((folder / name).read_bytes())["weight_map"].values()))


@functools.cache
def _download_tokenizer_and_code(name: str, revision: str, folder: Path) -> None:
    """`transformers` knows which files a tokenizer or a module needs, and puts them into `folder`."""
    from transformers import AutoTokenizer
    from transformers.dynamic_module_utils import get_cached_module_file

    if runs_own_code(folder, name):
        classes = json.loads((folder / "config.json").read_bytes())["auto_map"].values()
        for module in {each.partition(".")[0] for each in classes if isinstance(each, str) and "--" not in each}:
            get_cached_module_file(name, f"{module}.py", revision=revision)
    AutoTokenizer.from_pretrained(name, revision=revision, trust_remote_code=code_is_trusted())


def _download_weights(name: str, revision: str, folder: Path) -> None:
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    def fetch(file: str) -> None:
        if not (folder / file).exists():
            hf_hub_download(name, file, revision=revision)

    def fetch_if_there(file: str) -> bool:
        # The cache also remembers the files that a commit does not have.
        if try_to_load_from_cache(name, file, revision=folder.name) is None:
            try:
                fetch(file)
            except errors.LocalEntryNotFoundError as error:
                # A failed request is no proof that there is no such file, but a cached model has to load offline.
                if not was_cached and getattr(getattr(error.__cause__, "response", None), "status_code", 0) != 404:
                    raise
            except errors.RemoteEntryNotFoundError:
                pass
        return (folder / file).exists()

    was_cached = any((folder / file).exists() for file in weight_names(folder))
    for file in _OPTIONAL_FILES:
        fetch_if_there(file)
    if found := next(filter(fetch_if_there, weight_names(folder)), None):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(fetch, shards_of(folder, found)))


def download(name: str, revision: str, needs: str) -> Path:
    """Download the `config`, or also the `tokenizer`, or also the `weights`. Returns their folder in the cache."""
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, "config.json", revision=revision)
    if needs == "config" and isinstance(cached, str):
        return Path(cached).parent
    try:
        folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
    except errors.RemoteEntryNotFoundError:
        with suppress(errors.EntryNotFoundError):
            return Path(hf_hub_download(name, "adapter_config.json", revision=revision)).parent
        raise
    if needs != "config":
        _download_tokenizer_and_code(name, revision, folder)
    if needs == "weights":
        _download_weights(name, revision, folder)
    return folder
