"""Copying a model's towers, its parts for images and sound, into a trained copy. Training does not touch them."""

import re
import shutil
from pathlib import Path

from safetensors.torch import save_file

from ..runtime.patches.transformers_internals import ignored_weight_patterns, loaded_names
from .building import build_whole, has_towers, remove_towers
from .files import load_config, weight_files
from .hub import PROCESSOR_FILES
from .tensor_files import TensorFiles

TOWERS_FILE = "model-towers.safetensors"


def copy_processor_files(source: Path, target: Path) -> None:
    """Copy the files that say how a model reads images and sound, if it has any."""
    for name in PROCESSOR_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, target / name)


def copy_towers(source: Path, target: Path) -> dict[str, str]:
    """Copy the tensors that no worker holds, unchanged, and the processor's files. Returns the file of each tensor."""
    config = load_config(source, str(source))
    if not has_towers(config):
        return {}

    model = build_whole(config, "policy", str(source))
    # These tensors are in the files for other programs, such as a head that predicts several tokens.
    ignored_patterns = ignored_weight_patterns(model)
    files = TensorFiles(weight_files(source))
    loaded_as = loaded_names(model, files.file_of)
    towers = remove_towers(model)

    tensors = {}
    for name in files.file_of:
        is_ignored = any(re.search(pattern, name) for pattern in ignored_patterns)
        if loaded_as[name] in towers or is_ignored:
            tensors[name] = files.read(name).clone()

    if tensors:
        save_file(tensors, target / TOWERS_FILE, metadata={"format": "pt"})
    copy_processor_files(source, target)
    return dict.fromkeys(tensors, TOWERS_FILE)
