"""Downloading a model from the Hugging Face hub.

Each file is asked for by name, as `from_pretrained` does, because some mirrors serve files but no listing. A branch can
move between two requests. The file then lands in another commit's folder, and is asked for again at the first commit.

`folder` is always the model's folder in the hub's cache. Its name is the commit.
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
#: Shards that are downloaded at the same time.
_PARALLEL_DOWNLOADS = 8


def weight_names(folder: Path) -> list[str]:
    """Return the files in which `transformers` looks for weights, in its order. An index stands for its shards."""
    with suppress(OSError, ValueError, KeyError, TypeError):  # loading the config says what is wrong with it
        config = json.loads((folder / "config.json").read_bytes())
        return [config["transformers_weights"]]
    return ["model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"]


def shards_of(folder: Path, name: str) -> list[str]:
    """Return the files that an index lists. Any other file is its own single shard."""
    if not name.endswith(".index.json"):
        return [name]
    index = json.loads((folder / name).read_bytes())
    return sorted(set(index["weight_map"].values()))


def _status_code(error: BaseException | None) -> int | None:
    """Return the HTTP status of the response that an error is about, if there is one."""
    response = getattr(error, "response", None)
    return getattr(response, "status_code", None)


def _download_file(name: str, revision: str, file: str) -> Path:
    """Download one file, and return the folder that it landed in."""
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(name, file, revision=revision)).parent


def _fetch(name: str, revision: str, folder: Path, file: str) -> None:
    """Get a file into `folder`: by the branch or, if that has moved, by the folder's commit."""
    for wanted in (revision, folder.name):
        if not (folder / file).exists():
            _download_file(name, wanted, file)


def _fetch_optional(name: str, revision: str, folder: Path, file: str, was_cached: bool) -> bool:
    """Fetch a file that the model may not have, and return whether it has it."""
    from huggingface_hub import errors, try_to_load_from_cache

    # The cache also remembers the files that a commit does not have.
    if try_to_load_from_cache(name, file, revision=folder.name) is None:
        try:
            _fetch(name, revision, folder, file)
        except errors.LocalEntryNotFoundError as error:
            # A failed request is no proof that there is no such file, but a cached model has to load offline.
            if not was_cached and _status_code(error.__cause__) != 404:
                raise
        except errors.RemoteEntryNotFoundError:
            pass
    return (folder / file).exists()


def _download_code(name: str, revision: str, folder: Path) -> None:
    """Download the Python modules that a model's config names, with those that they import."""
    from transformers.dynamic_module_utils import get_cached_module_file

    config = json.loads((folder / "config.json").read_bytes())
    modules = set()
    for class_path in config["auto_map"].values():
        if isinstance(class_path, str) and "--" not in class_path:  # `--` points into another repository
            modules.add(class_path.partition(".")[0])

    for module in modules:
        get_cached_module_file(name, f"{module}.py", revision=revision)


@functools.cache
def _download_tokenizer_and_code(name: str, revision: str, folder: Path) -> None:
    """Have `transformers` download the tokenizer and any code, since it knows which files they need."""
    from transformers import AutoTokenizer

    if runs_own_code(folder, name):
        _download_code(name, revision, folder)

    was_cached = any(folder.glob("tokenizer*"))
    for wanted in (revision, folder.name):
        AutoTokenizer.from_pretrained(name, revision=wanted, trust_remote_code=code_is_trusted())
        if any(folder.glob("tokenizer*")):
            break
    _fetch_optional(name, revision, folder, "generation_config.json", was_cached)  # it names stop tokens


def _download_weights(name: str, revision: str, folder: Path) -> None:
    """Download the weights, with a separate reward head and the processor's files if the model has them."""
    was_cached = any((folder / file).exists() for file in weight_names(folder))

    extra_files = list(_HEAD_FILES)
    has_towers = b'"text_config"' in (folder / "config.json").read_bytes()
    if has_towers:
        extra_files += PROCESSOR_FILES
    for file in extra_files:
        _fetch_optional(name, revision, folder, file, was_cached)

    for file in weight_names(folder):
        if _fetch_optional(name, revision, folder, file, was_cached):
            fetch_shard = functools.partial(_fetch, name, revision, folder)
            with ThreadPoolExecutor(_PARALLEL_DOWNLOADS) as pool:
                list(pool.map(fetch_shard, shards_of(folder, file)))
            return


def explain_refusal(error: BaseException | None) -> str | None:
    """Say why the hub refused a model and what to do, if the error or one of its causes is such a refusal."""
    from huggingface_hub import errors

    login = "run `hf auth login` or set HF_TOKEN"
    while error:
        if isinstance(error, errors.GatedRepoError):
            return f"it is gated. Accept its terms on its page on the hub, and then {login}"
        if isinstance(error, errors.RevisionNotFoundError):
            return "the hub has no such revision of it"
        if isinstance(error, errors.RepositoryNotFoundError):
            return f"it is no folder, and the hub did not give it. Check its name. If it is private, {login}"
        status = _status_code(error)
        if status in (401, 403):
            return f"the hub refused it ({status}). If it is gated or private, get access to it, and then {login}"
        error = error.__cause__
    return None


def current_commit(name: str, revision: str) -> str:
    """Return the commit that a branch or a tag is at. Offline, it is the one that was last fetched."""
    return _download_file(name, revision, "config.json").name


def cached_folder(name: str, revision: str) -> Path | None:
    """Return the folder of this revision as this machine last fetched it, or None if it never did."""
    from huggingface_hub import try_to_load_from_cache

    config_file = try_to_load_from_cache(name, "config.json", revision=revision)
    if not isinstance(config_file, str):
        return None
    return Path(config_file).parent


def _revision_to_request(name: str, revision: str, commit: str) -> str:
    """Return what to ask the hub for, to get this commit. Some mirrors know only the branch, so that goes first."""
    with suppress(Exception):  # the branch may be gone. If the hub is, asking for the commit says so
        if current_commit(name, revision) == commit:
            return revision
    return commit


def download(name: str, revision: str, needs: str, commit: str | None = None) -> Path:
    """Download the `config`, or also the `tokenizer`, or also the `weights`. Returns their folder in the cache.

    With a `commit`, the files are that commit's, wherever `revision` is by now.
    """
    from huggingface_hub import errors

    cached = cached_folder(name, commit or revision)
    if needs == "config" and cached is not None:
        return cached

    if commit:
        revision = _revision_to_request(name, revision, commit)
    try:
        folder = _download_file(name, revision, "config.json")
        if commit and folder.name != commit:
            folder = _download_file(name, commit, "config.json")
    except errors.RemoteEntryNotFoundError:
        # The caller can say more about a repository that holds only an adapter.
        with suppress(errors.EntryNotFoundError):
            return _download_file(name, revision, "adapter_config.json")
        raise

    if needs != "config":
        _download_tokenizer_and_code(name, revision, folder)
    if needs == "weights":
        _download_weights(name, revision, folder)
    return folder
