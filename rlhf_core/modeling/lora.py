"""LoRA adapters, put into a model in place through peft."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from ..config.optimisation import Lora
from ..errors import InputError
from ..models.building import linear_layers


def _peft_allows(model: Any, layer: str) -> bool:
    """peft refuses the layers that a state-space model's fused kernel reads without calling them."""
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, layer.rpartition(".")[2])
    except ValueError:
        return False
    return True


def add_adapters(model: Any, lora: Lora) -> None:
    """Freeze the model and add adapters. A scorer's head keeps learning."""
    from peft import LoraConfig, inject_adapter_in_model

    linear = {name: layer for name, layer in linear_layers(model).items() if _peft_allows(model, name)}
    for target in lora.targets:
        if not any(name.endswith(f".{target}") for name in linear):
            found = ", ".join(sorted({name.rpartition(".")[2] for name in linear}))
            raise InputError(
                f"lora.targets names {target}, but the model's linear layers that take an adapter are {found}."
            )
    names = [name for name in linear if not lora.targets or name.endswith(tuple(f".{t}" for t in lora.targets))]
    config = LoraConfig(
        r=lora.rank,
        lora_alpha=lora.effective_alpha,
        target_modules=names,
        fan_in_fan_out=isinstance(linear[names[0]], Conv1D),
    )
    inject_adapter_in_model(config, model)
    if hasattr(model, "score"):
        model.score.requires_grad_(True)
    model.eval()


def adapted_layers(model: nn.Module) -> dict[str, Any]:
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
