"""Downloading a model from the Hugging Face hub.

Each file is asked for by name, as `from_pretrained` does, because some mirrors serve files but no listing. A branch can
move between two requests. The file then lands in another commit's folder, and is asked for again at the first commit.
"""

import functools
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from .remote_code import code_is_trusted, runs_own_code

#: LLaMA-Factory keeps a reward model's head in one of these.
_HEAD_FILES = ("value_head.safetensors", "value_head.bin")
#: They say how a model with towers reads images and sound.
PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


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
    was_cached = any(folder.glob("tokenizer*"))
    for wanted in (revision, folder.name):
        AutoTokenizer.from_pretrained(name, revision=wanted, trust_remote_code=code_is_trusted())
        if any(folder.glob("tokenizer*")):
            break
    _fetch_if_there(name, revision, folder, was_cached, "generation_config.json")  # it names stop tokens


def _fetch(name: str, revision: str, folder: Path, file: str) -> None:
    from huggingface_hub import hf_hub_download

    for wanted in (revision, folder.name):
        if not (folder / file).exists():
            hf_hub_download(name, file, revision=wanted)


def _fetch_if_there(name: str, revision: str, folder: Path, was_cached: bool, file: str) -> bool:
    from huggingface_hub import errors, try_to_load_from_cache

    # The cache also remembers the files that a commit does not have.
    if try_to_load_from_cache(name, file, revision=folder.name) is None:
        try:
            _fetch(name, revision, folder, file)
        except errors.LocalEntryNotFoundError as error:
            # A failed request is no proof that there is no such file, but a cached model has to load offline.
            if not was_cached and getattr(getattr(error.__cause__, "response", None), "status_code", 0) != 404:
                raise
        except errors.RemoteEntryNotFoundError:
            pass
    return (folder / file).exists()


def _download_weights(name: str, revision: str, folder: Path) -> None:
    was_cached = any((folder / file).exists() for file in weight_names(folder))
    fetch_if_there = functools.partial(_fetch_if_there, name, revision, folder, was_cached)
    has_towers = b'"text_config"' in (folder / "config.json").read_bytes()
    for file in (*_HEAD_FILES, *(PROCESSOR_FILES if has_towers else ())):
        fetch_if_there(file)
    if found := next(filter(fetch_if_there, weight_names(folder)), None):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(functools.partial(_fetch, name, revision, folder), shards_of(folder, found)))


def refusal(error: BaseException | None) -> str | None:
    """Say why the hub refused a model, and what to do, if that is what an error or its cause means."""
    from huggingface_hub import errors

    login = "run `hf auth login` or set HF_TOKEN"
    while error:
        if isinstance(error, errors.GatedRepoError):
            return f"it is gated. Accept its terms on its page on the hub, and then {login}"
        if isinstance(error, errors.RevisionNotFoundError):
            return "the hub has no such revision of it"
        if isinstance(error, errors.RepositoryNotFoundError):
            return f"it is no folder, and the hub did not give it. Check its name. If it is private, {login}"
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403):
            return f"the hub refused it ({status}). If it is gated or private, get access to it, and then {login}"
        error = error.__cause__
    return None


def current_commit(name: str, revision: str) -> str:
    """The commit that a branch or a tag is at. Where the hub cannot be reached, it is the one that was last fetched."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, "config.json", revision=revision)).parent.name


def cached_folder(name: str, revision: str) -> Path | None:
    """The files of this revision as this machine last fetched them. The folder's name is their commit."""
    from huggingface_hub import try_to_load_from_cache

    cached = try_to_load_from_cache(name, "config.json", revision=revision)
    return Path(cached).parent if isinstance(cached, str) else None


def _name_for(name: str, revision: str, commit: str) -> str:
    """What to ask the hub for, to get this commit. Some mirrors know only the branch, so that goes first."""
    with suppress(Exception):  # the branch may be gone. If the hub is, asking for the commit says so
        if current_commit(name, revision) == commit:
            return revision
    return commit


def download(name: str, revision: str, needs: str, commit: str | None = None) -> Path:
    """Download the `config`, or also the `tokenizer`, or also the `weights`. Returns their folder in the cache.

    With a `commit`, the files are that commit's, wherever `revision` is by now.
    """
    from huggingface_hub import errors, hf_hub_download, try_to_load_from_cache

    cached = try_to_load_from_cache(name, "config.json", revision=commit or revision)
    if needs == "config" and isinstance(cached, str):
        return Path(cached).parent
    if commit:
        revision = _name_for(name, revision, commit)
    try:
        folder = Path(hf_hub_download(name, "config.json", revision=revision)).parent
        if commit and folder.name != commit:
            folder = Path(hf_hub_download(name, "config.json", revision=commit)).parent
    except errors.RemoteEntryNotFoundError:
        with suppress(errors.EntryNotFoundError):
            return Path(hf_hub_download(name, "adapter_config.json", revision=revision)).parent
        raise
    if needs != "config":
        _download_tokenizer_and_code(name, revision, folder)
    if needs == "weights":
        _download_weights(name, revision, folder)
    return folder
