"""Existing reward models: what kind each is, and those of other tools as plain sequence classifiers."""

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
from ..models.remote_code import copy_code, own_class, runs_own_code
from ..models.tensor_files import TensorFiles

#: DeepSpeed-Chat's name for the backbone, and the spelling of its first releases.
_BACKBONES = ("rwtransformer.", "rwtranrsformer.")


@dataclass(frozen=True)
class RewardModel:
    folder: Path
    config: Any
    tensors: TensorFiles
    #: The tensor that is a decoder's one-output head. None for any other classifier, which runs its own forward pass.
    head: str | None
    is_foreign: bool


def classifier_class(config: Any, where: str) -> Any:
    if own := own_class(config, "AutoModelForSequenceClassification"):
        return own
    if type(config) not in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING:
        raise InputError(f"{where}: transformers has no sequence classifier for the architecture {config.model_type}.")
    return MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING[type(config)]


def has_score_head(config: Any) -> bool:
    """Whether this architecture's classifier is a decoder with one linear head, which can score every token."""
    with torch.device("meta"):
        return hasattr(classifier_class(config, config.name_or_path)(config), "score")


def inspect_reward_model(folder: Path, where: str) -> RewardModel:
    config = load_config(folder, where)
    name = classifier_class(config, where).__name__
    apart = [file for file in (folder / "value_head.safetensors", folder / "value_head.bin") if file.exists()]
    tensors = TensorFiles([*weight_files(folder), *apart[:1]])
    prefix = getattr(config, "value_head_prefix", "value_head")
    candidates = ["v_head.summary.weight", "v_head.weight", f"{prefix}.weight", "value_head.weight", "score.weight"]
    head = next((candidate for candidate in candidates if candidate in tensors.file_of), None)
    if head is None and not any("classifi" in tensor for tensor in tensors.file_of):
        raise InputError(
            f"{where}: it has no reward head, so its scores would be random. "
            f"None of these is among its weights: {', '.join(dict.fromkeys(candidates))}, classifier.*"
        )
    if head is None or len(tensors.read(head)) != 1:
        return RewardModel(folder, config, tensors, None, False)
    return RewardModel(folder, config, tensors, head, head != "score.weight" or config.architectures != [name])


def convert(model: RewardModel, target: Path) -> None:
    """Write a foreign model's weights and config, a file at a time, as those of a plain sequence classifier."""
    assert model.head
    left_out = ("v_head", "lm_head", "embed_out", "mean", "std", model.head.split(".")[0])
    config, kind = model.config, classifier_class(model.config, str(model.folder))

    def renamed(name: str) -> str | None:
        if name == model.head:
            return "score.weight"
        if name.split(".")[0] in left_out:
            return None
        backbone = next((prefix for prefix in _BACKBONES if name.startswith(prefix)), None)
        return f"{kind.base_model_prefix}.{name.removeprefix(backbone)}" if backbone else name

    kept = {name: new for name in model.tensors.file_of if (new := renamed(name))}
    shards = [list(names) for _, names in itertools.groupby(kept, model.tensors.file_of.get)]
    files = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else "model.safetensors"
        tensors = {kept[name]: model.tensors.read(name).clone(memory_format=torch.contiguous_format) for name in names}
        save_file(tensors, target / file, metadata={"format": "pt"})
        files.update(dict.fromkeys(tensors, file))
    write_weight_index(target, files)
    # A classifier's head has no bias, so LLaMA-Factory's moves into the mean that is subtracted.
    bias = model.head.replace(".weight", ".bias")
    offset = float(model.tensors.read(bias)) if bias in model.tensors.file_of else 0.0
    stored = json.loads((model.folder / "config.json").read_text(encoding="utf-8"))
    config.reward_mean, config.reward_std = stored.get("mean", 0.0) - offset, stored.get("std", 1.0)
    config.num_labels, config.architectures = 1, [kind.__name__]
    if not runs_own_code(model.folder, str(model.folder)):
        config.__dict__.pop("auto_map", None)
    copy_code(model.folder, target)
    config.save_pretrained(target)
