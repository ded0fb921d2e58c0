"""Choosing the `transformers` class that a model is built as, and the parts of it that a worker holds.

A model with towers, for images or sound, is built as a whole, so that its weights keep their names. Workers then hold
only its text part.
"""

import copy
from typing import Any, Literal

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from ..errors import InputError, first_line
from ..runtime.patches.transformers_internals import build_from_config, class_for_config
from .remote_code import class_from_model_code

#: What a model outputs: a policy gives the next token's logits, and a scorer gives one number.
Head = Literal["policy", "scorer"]


def has_towers(config: Any) -> bool:
    """Check whether a model has parts for images or sound beside its text model."""
    is_composite = config.get_text_config() is not config
    return is_composite and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def position_limit(config: Any) -> int | None:
    """Return the most tokens that a model can read. None means any number: rotary positions have no last one."""
    text_config = config.get_text_config()
    if getattr(text_config, "rope_parameters", None):
        return None
    return getattr(text_config, "max_position_embeddings", None)


def auto_class(config: Any, head: Head) -> Any:
    """Return the Auto class that loads a model with this config and head."""
    if head == "scorer":
        return transformers.AutoModelForSequenceClassification
    if has_towers(config):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _require_trainable_decoder(config: Any, where: str) -> None:
    """Refuse encoders, encoder-decoders, and models whose files are quantised."""
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_masked or getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{where}: its architecture, {config.model_type}, is not a causal language model.")
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"{where}: its weights are stored quantised, and cannot be trained. Name a 16-bit copy of the model. "
            "lora.quantize makes that 4-bit as it is loaded."
        )


def model_class(config: Any, head: Head, where: str) -> Any:
    """Return the class of a policy or a scorer with this config. Raises `InputError` if there is none."""
    if head == "policy":
        _require_trainable_decoder(config, where)

    auto = auto_class(config, head)
    chosen = class_from_model_code(config, auto.__name__) or class_for_config(auto, config)
    if chosen is not None:
        return chosen

    if head == "policy":
        raise InputError(f"{where}: its architecture, {config.model_type}, is not a causal language model.")
    raise InputError(
        f"{where}: transformers has no sequence classifier for the architecture {config.model_type}, which a reward "
        "model and a critic need. Name another reward in reward.from, and use an algorithm with no critic."
    )


def _head_layer(model: Any) -> nn.Module | None:
    return getattr(model, "score", None) or model.get_output_embeddings()


def backbone(model: Any) -> Any:
    """Return the part of a model that turns token ids into the last layer's hidden states."""
    if model.base_model is not model and not has_towers(model.config):
        return model.base_model

    # Otherwise it is the outermost text model that has the embedding and not the head.
    head = _head_layer(model)
    embedding = model.get_input_embeddings()
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and not has_towers(module.config):
            parts = set(module.modules())
            if embedding in parts and head not in parts:
                return module
    return model


def _prune(module: nn.Module, kept: set[Any]) -> None:
    """Remove all of a module but the `kept` modules and the path to them."""
    for name, _ in list(module.named_parameters(recurse=False)):
        setattr(module, name, None)
    for name, child in list(module.named_children()):
        if kept.isdisjoint(child.modules()):
            setattr(module, name, None)
        elif child not in kept:
            _prune(child, kept)


def remove_towers(model: Any) -> dict[str, torch.Tensor]:
    """Remove all that is neither the text backbone nor the head. Returns the removed tensors, by name."""
    if not has_towers(model.config):
        return {}

    before = model.state_dict()
    _prune(model, kept={backbone(model), _head_layer(model)})
    removed = before.keys() - model.state_dict().keys()
    return {name: before[name] for name in removed}


def linear_layers(model: Any) -> dict[str, Any]:
    """Return the backbone's linear layers by name. These are the layers that LoRA can adapt."""
    in_backbone = set(backbone(model).modules())
    layers = {}
    for name, module in model.named_modules():
        if module not in in_backbone or not isinstance(module, nn.Linear | Conv1D):
            continue
        # Some routers of experts, and some products by groups, derive from a linear layer and compute something else.
        if "top_k" in vars(module) or "n_groups" in vars(module):
            continue
        layers[name] = module
    return layers


def quantised_layers(model: Any) -> dict[str, Any]:
    """Return the layers that QLoRA holds in 4 bits. As in `transformers`, subclasses of linear layers are left out."""
    return {name: layer for name, layer in linear_layers(model).items() if type(layer) in (nn.Linear, Conv1D)}


def build_whole(config: Any, head: Head, where: str) -> Any:
    """Build a model, with any towers, on the meta device, where it takes no memory."""
    chosen = model_class(config, head, where)
    try:
        with torch.device("meta"):
            return build_from_config(chosen, copy.deepcopy(config))
    except Exception as error:  # each architecture fails in its own way, and some lack an optional library
        raise InputError(f"{where}: transformers cannot build it ({first_line(error)}).") from None


def build_empty(config: Any, head: Head, where: str) -> Any:
    """Build the model as a worker will hold it, with no towers, on the meta device."""
    model = build_whole(config, head, where)
    if head == "policy" and not isinstance(model.get_output_embeddings(), nn.Linear):
        raise InputError(f"{where}: {type(model).__name__} has no linear output layer, so it cannot be a policy.")
    remove_towers(model)
    return model
