"""Identifies a model by the content of its files, wherever they lie and whatever its record says."""

import json
from pathlib import Path

from ..models.files import weight_files
from ..rounds.prompts import digest
from ..storage.journal import FOLDER
from .dvc.objects import cached_listing, file_hash
from .dvc.repository import open_repository
from .experiments.stored_models import find_stored_model

#: Weights in another format, and a trainer's state, are large and are never loaded.
TENSOR_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".gguf", ".onnx", ".h5", ".msgpack")


def model_files(folder: Path) -> list[Path]:
    """List the files that make up a model: its weights, and the configs, tokenizer and records beside them."""
    files = set(weight_files(folder))
    for path in folder.iterdir():
        if path.is_file() and not path.name.startswith(".") and path.suffix not in TENSOR_SUFFIXES:
            files.add(path)
    return sorted(files)


def model_hash(root: Path, name: str, folder: Path) -> str:
    """Return a hash of the model that `open_model` has found. DVC knows or remembers each file's, so few are read."""
    stored = None
    if folder.parent == root / FOLDER:  # it holds links into DVC's cache
        stored = find_stored_model(root, name)

    with open_repository(root) as repository:
        known: dict[str, str] = {}
        if stored:
            known = cached_listing(repository, stored.md5) or {}
        hashes = {}
        for path in model_files(folder):
            hashes[path.name] = known.get(path.name) or file_hash(repository, path.resolve())
    return digest(json.dumps(hashes))
