"""Which class of `transformers` a model is built as, and which of its parts a worker holds.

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
from .remote_code import own_class

Head = Literal["policy", "scorer"]


def has_towers(config: Any) -> bool:
    is_composite = config.get_text_config() is not config
    return is_composite and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def auto_class(config: Any, head: Head) -> Any:
    if head == "scorer":
        return transformers.AutoModelForSequenceClassification
    return transformers.AutoModelForImageTextToText if has_towers(config) else transformers.AutoModelForCausalLM


def _require_trainable_decoder(config: Any, where: str) -> None:
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    if is_masked or getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{where}: its architecture, {config.model_type}, is not a causal language model.")
    if getattr(config, "quantization_config", None):
        raise InputError(
            f"{where}: its weights are stored quantised, and cannot be trained. Name a 16-bit copy of the model. "
            "lora.quantize makes that 4-bit as it is loaded."
        )


def model_class(config: Any, head: Head, where: str) -> Any:
    """Return the class that a policy or a scorer with this config has. Raises `InputError` if there is none."""
    if head == "policy":
        _require_trainable_decoder(config, where)
    auto = auto_class(config, head)
    if own := own_class(config, auto.__name__):
        return own
    if type(config) in auto._model_mapping:
        return auto._model_mapping[type(config)]
    if head == "policy":
        raise InputError(f"{where}: its architecture, {config.model_type}, is not a causal language model.")
    raise InputError(
        f"{where}: transformers has no sequence classifier for the architecture {config.model_type}, which a reward "
        "model and a critic need. Name another reward in reward.from, and use an algorithm with no critic."
    )


def _head(model: Any) -> nn.Module | None:
    return getattr(model, "score", None) or model.get_output_embeddings()


def backbone(model: Any) -> Any:
    """Return the part of a model that turns token ids into the last layer's hidden states."""
    if model.base_model is not model and not has_towers(model.config):
        return model.base_model
    head, embedding = _head(model), model.get_input_embeddings()
    for module in model.modules():
        if isinstance(module, transformers.PreTrainedModel) and not has_towers(module.config):
            parts = set(module.modules())
            if embedding in parts and head not in parts:
                return module
    return model


def remove_towers(model: Any) -> dict[str, torch.Tensor]:
    """Take out all that is neither the text backbone nor the head. Returns the tensors that went, by name."""
    if not has_towers(model.config):
        return {}
    before, kept = model.state_dict(), {backbone(model), _head(model)}

    def prune(module: nn.Module) -> None:
        for name, _ in list(module.named_parameters(recurse=False)):
            setattr(module, name, None)
        for name, child in list(module.named_children()):
            if kept.isdisjoint(child.modules()):
                setattr(module, name, None)
            elif child not in kept:
                prune(child)

    prune(model)
    return {name: before[name] for name in before.keys() - model.state_dict().keys()}


def linear_layers(model: Any) -> dict[str, Any]:
    """Return the backbone's linear layers by name: those that LoRA can adapt."""
    inside = set(backbone(model).modules())
    layers = {name: x for name, x in model.named_modules() if x in inside and isinstance(x, nn.Linear | Conv1D)}
    # Some routers of experts, and some products by groups, derive from a linear layer and compute something else.
    return {name: layer for name, layer in layers.items() if not {"top_k", "n_groups"} & vars(layer).keys()}


def quantised_layers(model: Any) -> dict[str, Any]:
    """Return the layers that QLoRA holds in 4 bits. As in `transformers`, one with code of its own stays as it is."""
    return {name: layer for name, layer in linear_layers(model).items() if type(layer) in (nn.Linear, Conv1D)}


def build_whole(config: Any, head: Head, where: str) -> Any:
    """Build a model on the meta device, where it takes no memory."""
    kind = model_class(config, head, where)
    try:
        with torch.device("meta"):
            return kind._from_config(copy.deepcopy(config))
    except Exception as error:  # each architecture fails in its own way, and some lack an optional library
        raise InputError(f"{where}: transformers cannot build it ({first_line(error)}).") from None


def build_empty(config: Any, head: Head, where: str) -> Any:
    """Build, on the meta device, the module that a worker will hold."""
    model = build_whole(config, head, where)
    if head == "policy" and not isinstance(model.get_output_embeddings(), nn.Linear):
        raise InputError(f"{where}: {type(model).__name__} has no linear output layer, so it cannot be a policy.")
    remove_towers(model)
    return model
