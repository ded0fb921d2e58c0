"""Finds the reward head of an existing model, and converts other tools' reward models to sequence classifiers."""

import itertools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING

from ..errors import InputError
from ..models.files import load_config, weight_files, write_weight_index
from ..models.remote_code import class_from_model_code, copy_code, runs_own_code
from ..models.tensor_files import TensorFiles

#: The head of a decoder's sequence classifier in transformers.
_STANDARD_HEAD = "score.weight"
#: LLaMA-Factory saves the head in one of these files, beside the model's weights.
_HEAD_FILES = ("value_head.safetensors", "value_head.bin")
#: DeepSpeed-Chat's name for the backbone, and the misspelling in its first releases.
_BACKBONE_PREFIXES = ("rwtransformer.", "rwtranrsformer.")
#: The modules and buffers of other tools' models that a sequence classifier does not have.
_DROPPED_MODULES = ("v_head", "lm_head", "embed_out", "mean", "std")


@dataclass(frozen=True)
class RewardModel:
    """A reward model's files, and what kind of model they hold."""

    folder: Path
    config: Any
    tensors: TensorFiles
    #: The name of a decoder's one-output head. None for any other classifier, which runs its own forward pass.
    head: str | None
    #: Whether another tool saved it in a layout of its own, so that it must be converted before it can be loaded.
    is_foreign: bool


def classifier_class(config: Any, where: str) -> Any:
    """Return the sequence classifier class for a model's config. `where` names the model in the error."""
    remote_class = class_from_model_code(config, "AutoModelForSequenceClassification")
    if remote_class:
        return remote_class
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise InputError(f"{where}: transformers has no sequence classifier for the architecture {config.model_type}.")
    return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]


def has_score_head(config: Any) -> bool:
    """Return whether this architecture's classifier is a decoder with one linear head, which can score every token."""
    with torch.device("meta"):
        model_class = classifier_class(config, config.name_or_path)
        return hasattr(model_class(config), "score")


def inspect_reward_model(folder: Path, where: str) -> RewardModel:
    """Find out what kind of reward model a folder holds. Raises `InputError` if it has no reward head."""
    config = load_config(folder, where)
    class_name = classifier_class(config, where).__name__
    head_files = [folder / name for name in _HEAD_FILES if (folder / name).exists()]
    tensors = TensorFiles([*weight_files(folder), *head_files[:1]])

    head = _find_head(config, tensors, where)
    if head is None or len(tensors.read(head)) != 1:
        return RewardModel(folder, config, tensors, head=None, is_foreign=False)
    is_foreign = head != _STANDARD_HEAD or config.architectures != [class_name]
    return RewardModel(folder, config, tensors, head, is_foreign)


def _find_head(config: Any, tensors: TensorFiles, where: str) -> str | None:
    """Return the name of a decoder's head, or None for a classifier of another kind, such as an encoder."""
    prefix = getattr(config, "value_head_prefix", "value_head")
    candidates = ["v_head.summary.weight", "v_head.weight", f"{prefix}.weight", "value_head.weight", _STANDARD_HEAD]
    for candidate in candidates:
        if candidate in tensors.file_of:
            return candidate

    if any("classifi" in name for name in tensors.file_of):
        return None
    raise InputError(
        f"{where}: it has no reward head, so its scores would be random. "
        f"None of these is among its weights: {', '.join(dict.fromkeys(candidates))}, classifier.*"
    )


def convert_reward_model(model: RewardModel, target: Path) -> None:
    """Write another tool's reward model to `target` as a plain sequence classifier."""
    model_class = classifier_class(model.config, str(model.folder))
    _write_weights(model, _new_tensor_names(model, model_class.base_model_prefix), target)
    _write_config(model, model_class.__name__, target)


def _new_tensor_names(model: RewardModel, base_model_prefix: str) -> dict[str, str]:
    """Map the name of each tensor that the classifier keeps to its name there."""
    assert model.head
    dropped_modules = (*_DROPPED_MODULES, model.head.split(".")[0])
    new_names = {}
    for name in model.tensors.file_of:
        module, _, name_in_module = name.partition(".")
        if name == model.head:
            new_names[name] = _STANDARD_HEAD
        elif module in dropped_modules:
            continue
        elif name.startswith(_BACKBONE_PREFIXES):
            new_names[name] = f"{base_model_prefix}.{name_in_module}"
        else:
            new_names[name] = name
    return new_names


def _write_weights(model: RewardModel, new_names: dict[str, str], target: Path) -> None:
    """Write one shard for each of the model's files, so that only one file's tensors are in memory at a time."""
    shards = [list(names) for _, names in itertools.groupby(new_names, key=model.tensors.file_of.get)]
    file_by_tensor = {}
    for number, names in enumerate(shards, start=1):
        file = "model.safetensors"
        if len(shards) > 1:
            file = f"model-{number:05d}-of-{len(shards):05d}.safetensors"

        tensors = {}
        for name in names:
            tensors[new_names[name]] = model.tensors.read(name).clone(memory_format=torch.contiguous_format)
            file_by_tensor[new_names[name]] = file
        save_file(tensors, target / file, metadata={"format": "pt"})
    write_weight_index(target, file_by_tensor)


def _write_config(model: RewardModel, class_name: str, target: Path) -> None:
    """Write the classifier's config, with the mean and the standard deviation that normalise its scores."""
    assert model.head
    # A classifier's head has no bias, so LLaMA-Factory's bias moves into the mean that is subtracted.
    bias_name = model.head.replace(".weight", ".bias")
    bias = 0.0
    if bias_name in model.tensors.file_of:
        bias = float(model.tensors.read(bias_name))

    stored_config = json.loads((model.folder / "config.json").read_text(encoding="utf-8"))
    config = model.config
    config.reward_mean = stored_config.get("mean", 0.0) - bias
    config.reward_std = stored_config.get("std", 1.0)
    config.num_labels = 1
    config.architectures = [class_name]
    if not runs_own_code(model.folder, str(model.folder)):
        config.__dict__.pop("auto_map", None)

    copy_code(model.folder, target)
    config.save_pretrained(target)
