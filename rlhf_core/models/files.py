"""Finding a model's files, in a folder or on the Hugging Face hub, and checking that they can be loaded."""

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
    #: For a stage's output that may not be made yet: the model that it will be made from, and whether by training.
    origin: "ModelSource | None" = None
    trained: bool = False


def local_path(root: Path, name: str) -> Path | None:
    """The file or folder that a setting names, relative to the workspace, if there is one."""
    path = root / Path(name).expanduser()
    return path if path.exists() else None


def is_hub_name(name: str) -> bool:
    """Whether a name that is no folder can be that of a model on the hub."""
    return bool(_HUB_NAME.fullmatch(name)) and not name.startswith("models/")


def weight_files(folder: Path) -> list[Path]:
    """The files that `transformers` would read. Safetensors come first."""
    found = next((name for name in hub.weight_names(folder) if (folder / name).exists()), None)
    return [folder / shard for shard in hub.shards_of(folder, found)] if found else []


def _check_weights(folder: Path, where: str) -> None:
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


def find_model(root: Path, source: ModelSource, needs: Literal["config", "tokenizer", "weights"] = "weights") -> Path:
    """Return a model's folder. A hub model's files are downloaded, as far as `needs` goes."""
    where = f"{source.key}: cannot load {source.name}"
    folder = local_path(root, source.name)
    if folder is None:
        if not is_hub_name(source.name):
            raise InputError(f"{where}: there is no such folder.")
        commit = pinned_commit(root, source.name, source.revision)
        try:
            folder = hub.download(source.name, source.revision, needs, commit)
        except InputError:
            raise
        except Exception as error:  # the hub client raises its own errors, its HTTP library's and the system's
            reason = hub.refusal(error) or f"it is no folder, and the hub did not give it ({first_line(error)})"
            raise InputError(f"{where}: {reason}.") from None
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise InputError(f"{where}: it is only a LoRA adapter. Merge it into its base model first.")
    if not (folder / "config.json").exists():
        raise InputError(f"{where}: it has no config.json.")
    if needs == "weights":
        _check_weights(folder, where)
    return folder


def find_origin(root: Path, source: ModelSource, needs: Literal["config", "tokenizer"]) -> Path:
    """Return the folder that tells what a model will be like. A clone may hold a stage's output and not its origin."""
    if source.origin:
        try:
            return find_origin(root, source.origin, needs)
        except InputError:
            if not (root / source.name / "config.json").exists():
                raise
    return find_model(root, source, needs)


def load_config(folder: Path, where: str) -> Any:
    from transformers import AutoConfig

    own_code = runs_own_code(folder, where)
    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=own_code)
    except Exception as error:  # each architecture validates its config in its own way
        raise InputError(f"{where}: its config.json cannot be used ({first_line(error)}).") from None


def write_weight_index(folder: Path, file_of: dict[str, str]) -> None:
    """Weights in several files need an index of the file that holds each tensor."""
    files = set(file_of.values())
    if files != {"model.safetensors"}:
        size = sum((folder / file).stat().st_size for file in files)
        index = {"metadata": {"total_size": size}, "weight_map": dict(sorted(file_of.items()))}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
