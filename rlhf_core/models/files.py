"""Finding a model's files, in a folder or on the Hugging Face hub, and checking that they can be loaded."""

import json
import re
from pathlib import Path
from typing import Any

from ..errors import InputError, first_line
from .remote_code import code_is_trusted, runs_own_code

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def local_path(root: Path, name: str) -> Path | None:
    """The file or folder that a setting names, relative to the workspace, if there is one."""
    path = root / Path(name).expanduser()
    return path if path.exists() else None


def weight_files(folder: Path) -> list[Path]:
    """The files that `transformers` would read. Safetensors come first."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if (folder / name).exists():
            return [folder / name]
        if (index := folder / f"{name}.index.json").exists():
            return [folder / shard for shard in sorted(set(json.loads(index.read_text())["weight_map"].values()))]
    return []


def _download(name: str, revision: str, weights: bool) -> Path:
    from huggingface_hub import snapshot_download

    def snapshot(patterns: list[str]) -> Path:
        patterns = patterns + ["*.py"] * code_is_trusted()
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=["*/*"]))

    if not weights:
        return snapshot(_SMALL_FILES)
    folder = snapshot([*_SMALL_FILES, "model*.safetensors", "value_head.*"])
    return folder if weight_files(folder) else snapshot(["pytorch_model*.bin"])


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


def find_model(root: Path, key: str, name: str, revision: str = "main", weights: bool = True) -> Path:
    """The folder of the model that setting `key` names, downloaded if need be."""
    where = f"{key}: cannot load {name}"
    folder = local_path(root, name)
    if folder is None:
        if not _HUB_NAME.fullmatch(name):
            raise InputError(f"{where}: there is no such folder.")
        try:
            folder = _download(name, revision, weights)
        except Exception as error:  # the hub client raises its own errors, its HTTP library's and the system's
            raise InputError(f"{where}: it is no folder, and the hub did not give it ({first_line(error)}).") from None
    if (folder / "adapter_config.json").exists() and not (folder / "config.json").exists():
        raise InputError(f"{where}: it is only a LoRA adapter. Merge it into its base model first.")
    if not (folder / "config.json").exists():
        raise InputError(f"{where}: it has no config.json.")
    if weights:
        _check_weights(folder, where)
    return folder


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
