"""Finding a model's files, in a folder or on the Hugging Face hub, and checking that they can be loaded.

A parameter named `where` is the text that an error message begins with.
"""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ..errors import InputError, first_line
from . import hub
from .hub_commits import pinned_commit
from .remote_code import runs_own_code

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
#: A LoRA adapter beside its merged weights. It is in the safetensors format, under a name that no loader picks up.
ADAPTER_FILE = "adapter.lora"


@dataclass(frozen=True)
class ModelSource:
    """Where a model's files are."""

    #: The setting that errors name.
    key: str
    #: A folder, relative to the workspace, or a name on the hub.
    name: str
    revision: str = "main"
    #: For a stage's output that may not exist yet: the model that it will be made from.
    origin: "ModelSource | None" = None
    #: Whether it is made from its origin by training.
    trained: bool = False


def local_path(root: Path, name: str) -> Path | None:
    """Return the file or folder that a setting names, relative to the workspace, or None if it does not exist."""
    path = root / Path(name).expanduser()
    if not path.exists():
        return None
    return path


def is_hub_name(name: str) -> bool:
    """Check whether a name has the form of a model's name on the hub. `models/` is the workspace's own folder."""
    return bool(_HUB_NAME.fullmatch(name)) and not name.startswith("models/")


def weight_files(folder: Path) -> list[Path]:
    """Return the files that `transformers` would read the weights from. It prefers safetensors."""
    for name in hub.weight_names(folder):
        if (folder / name).exists():
            return [folder / shard for shard in hub.shards_of(folder, name)]
    return []


def _check_weights(folder: Path, where: str) -> None:
    """Check that all files of the weights are there, and that the safetensors files open."""
    from safetensors import SafetensorError, safe_open

    try:
        files = weight_files(folder)
    except (ValueError, KeyError) as error:
        raise InputError(f"{where}: the index of its weights is damaged ({first_line(error)}).") from None
    if not files:
        raise InputError(f"{where}: it has no model.safetensors or pytorch_model.bin.")

    for file in files:
        if not file.exists():
            raise InputError(f"{where}: {file.name} is missing.")
        if file.suffix == ".safetensors":
            try:
                safe_open(file, framework="numpy")
            except SafetensorError as error:
                raise InputError(f"{where}: {file.name} is damaged ({first_line(error)}).") from None


def _download(root: Path, source: ModelSource, needs: str, where: str) -> Path:
    """Download a hub model at the commit that the workspace has pinned it to, and return its folder."""
    if not is_hub_name(source.name):
        raise InputError(f"{where}: there is no such folder.")

    commit = pinned_commit(root, source.name, source.revision)
    try:
        return hub.download(source.name, source.revision, needs, commit)
    except InputError:
        raise
    except Exception as error:  # the hub client raises its own errors, its HTTP library's and the system's
        reason = hub.explain_refusal(error) or f"it is no folder, and the hub did not give it ({first_line(error)})"
        raise InputError(f"{where}: {reason}.") from None


def find_model(root: Path, source: ModelSource, needs: Literal["config", "tokenizer", "weights"] = "weights") -> Path:
    """Return a model's folder. A hub model is downloaded first: its config, also its tokenizer, or also its weights."""
    where = f"{source.key}: cannot load {source.name}"
    folder = local_path(root, source.name)
    if folder is None:
        folder = _download(root, source, needs, where)

    if not (folder / "config.json").exists():
        if (folder / "adapter_config.json").exists():
            raise InputError(f"{where}: it is only a LoRA adapter. Merge it into its base model first.")
        raise InputError(f"{where}: it has no config.json.")
    if needs == "weights":
        _check_weights(folder, where)
    return folder


def find_origin(root: Path, source: ModelSource, needs: Literal["config", "tokenizer"]) -> Path:
    """Return the folder of the first model that this one derives from, whose config and tokenizer it will share.

    A cloned workspace may hold a stage's output and not its origin. The output's own folder is returned then.
    """
    if source.origin:
        try:
            return find_origin(root, source.origin, needs)
        except InputError:
            if not (root / source.name / "config.json").exists():
                raise
    return find_model(root, source, needs)


def load_config(folder: Path, where: str) -> Any:
    """Load a model's `transformers` config."""
    from transformers import AutoConfig

    has_own_code = runs_own_code(folder, where)
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=has_own_code)
    except Exception as error:  # each architecture validates its config in its own way
        raise InputError(f"{where}: its config.json cannot be used ({first_line(error)}).") from None


def write_weight_index(folder: Path, file_of: dict[str, str]) -> None:
    """Write the index that says which file holds each tensor. A single `model.safetensors` needs none."""
    files = set(file_of.values())
    if files == {"model.safetensors"}:
        return

    size = sum((folder / file).stat().st_size for file in files)
    index = {"metadata": {"total_size": size}, "weight_map": dict(sorted(file_of.items()))}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
