"""Carries the parts of a model that training does not touch, its towers for images and sound, into a trained copy."""

import re
import shutil
from pathlib import Path

from safetensors.torch import save_file

from .building import build_whole, has_towers, remove_towers
from .files import load_config, weight_files
from .hub import PROCESSOR_FILES
from .stored_weights import loaded_names
from .tensor_files import TensorFiles

TOWERS_FILE = "model-towers.safetensors"


def copy_processor_files(source: Path, target: Path) -> None:
    for name in PROCESSOR_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, target / name)


def copy_towers(source: Path, target: Path) -> dict[str, str]:
    """Copy the tensors that no worker holds, unchanged, and the processor's files. Returns the file of each tensor."""
    config = load_config(source, str(source))
    if not has_towers(config):
        return {}
    model = build_whole(config, "policy", str(source))
    # These are in the files for other programs, such as a head that predicts several tokens.
    unused = re.compile("|".join(model._keys_to_ignore_on_load_unexpected or ()) or "(?!)")
    files = TensorFiles(weight_files(source))
    loaded_as = loaded_names(model, files.file_of)
    towers = remove_towers(model)
    names = [name for name in files.file_of if loaded_as[name] in towers or unused.search(name)]
    tensors = {name: files.read(name).clone() for name in names}
    if tensors:
        save_file(tensors, target / TOWERS_FILE, metadata={"format": "pt"})
    copy_processor_files(source, target)
    return dict.fromkeys(tensors, TOWERS_FILE)
