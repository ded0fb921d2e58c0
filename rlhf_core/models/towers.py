"""Carries the parts of a model that training does not touch, its towers for images and sound, into a trained copy."""

import re
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from .building import build_whole, has_towers, remove_towers
from .files import load_config, weight_files
from .hub import PROCESSOR_FILES
from .tensor_files import TensorFiles

TOWERS_FILE = "model-towers.safetensors"


def copy_processor_files(source: Path, target: Path) -> None:
    for name in PROCESSOR_FILES:
        if (source / name).exists():
            shutil.copyfile(source / name, target / name)


def _loaded_names(model: Any, stored: Iterable[str]) -> dict[str, str]:
    """Map each name in a model's files to the one that `from_pretrained` gives it. Older files have other prefixes."""
    conversions, weights = get_model_conversion_mapping(model), model.state_dict()
    renamings = [each for each in conversions if isinstance(each, WeightRenaming)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    renamed = {x: rename_source_key(x, renamings, converters, model.base_model_prefix, weights)[0] for x in stored}
    return {name: name if name in weights and new not in weights else new for name, new in renamed.items()}


def copy_towers(source: Path, target: Path) -> dict[str, str]:
    """Copy the tensors that no worker holds, unchanged, and the processor's files. Returns the file of each tensor."""
    config = load_config(source, str(source))
    if not has_towers(config):
        return {}
    model = build_whole(config, "policy", str(source))
    # These are in the files for other programs, such as a head that predicts several tokens.
    unused = re.compile("|".join(model._keys_to_ignore_on_load_unexpected or ()) or "(?!)")
    files = TensorFiles(weight_files(source))
    loaded_as = _loaded_names(model, files.file_of)
    towers = remove_towers(model)
    names = [name for name in files.file_of if loaded_as[name] in towers or unused.search(name)]
    tensors = {name: files.read(name).clone() for name in names}
    if tensors:
        save_file(tensors, target / TOWERS_FILE, metadata={"format": "pt"})
    copy_processor_files(source, target)
    return dict.fromkeys(tensors, TOWERS_FILE)
