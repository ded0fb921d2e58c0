"""LoRA adapters, put into a model in place through peft."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from ..config.optimisation import Lora
from ..errors import InputError
from ..models.building import linear_layers
from ..runtime.patches.transformers_internals import peft_can_adapt


def _targeted(layer_names: list[str], targets: Sequence[str]) -> list[str]:
    """Return the layers that `lora.targets` names. No targets means all layers."""
    if not targets:
        return layer_names

    for target in targets:
        if not any(name.endswith(f".{target}") for name in layer_names):
            choices = ", ".join(sorted({name.rpartition(".")[2] for name in layer_names}))
            raise InputError(
                f"lora.targets names {target}, but the model's linear layers that take an adapter are {choices}."
            )
    endings = tuple(f".{target}" for target in targets)
    return [name for name in layer_names if name.endswith(endings)]


def add_adapters(model: Any, lora: Lora) -> None:
    """Freeze the model and add adapters. A scorer's head keeps learning."""
    from peft import LoraConfig, inject_adapter_in_model

    layers = linear_layers(model)
    adaptable = [name for name in layers if peft_can_adapt(model, name)]
    names = _targeted(adaptable, lora.targets)
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.effective_alpha,
        target_modules=names,
        fan_in_fan_out=isinstance(layers[names[0]], Conv1D),
    )

    inject_adapter_in_model(config, model)
    if hasattr(model, "score"):
        model.score.requires_grad_(True)
    model.eval()


def adapted_layers(model: nn.Module) -> dict[str, Any]:
    """Return the layers that have an adapter, by name."""
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    """Disable the adapters inside the block, so that the model computes exactly what it did without them."""
    layers = adapted_layers(model).values()
    for layer in layers:
        layer.enable_adapters(False)
    try:
        yield
    finally:
        for layer in layers:
            layer.enable_adapters(True)
