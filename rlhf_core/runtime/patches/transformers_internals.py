"""Every use of the private and undocumented parts of transformers and of its adapter library, peft.

Both are slow to import, so each function imports what it needs.
"""

from collections.abc import Iterable
from typing import Any

from torch import Tensor


def attention_implementation(config: Any) -> str:
    """Return the name of the attention function that a model with this config calls."""
    return config._attn_implementation


def set_attention_implementation(config: Any, name: str) -> None:
    """Make a model with this config call the attention function of this name from its next pass on."""
    config._attn_implementation = name


def class_for_config(auto_class: Any, config: Any) -> Any:
    """Return the model class that one of the Auto classes builds for this config, or None if it has none."""
    if type(config) not in auto_class._model_mapping:
        return None
    return auto_class._model_mapping[type(config)]


def build_from_config(model_class: Any, config: Any) -> Any:
    """Build a model of exactly this class, with new weights."""
    return model_class._from_config(config)


def ignored_weight_patterns(model: Any) -> list[str]:
    """Return the regular expressions for tensors that a model's files may hold and that loading ignores."""
    return list(model._keys_to_ignore_on_load_unexpected or ())


def as_in_files(model: Any, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Rename, split or fuse a model's weights as `save_pretrained` does."""
    from transformers.core_model_loading import revert_weight_conversion

    return revert_weight_conversion(model, weights)


def loaded_names(model: Any, stored_names: Iterable[str]) -> dict[str, str]:
    """Map each name in a model's files to the one that `from_pretrained` gives it. Older files have other prefixes."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    conversions = get_model_conversion_mapping(model)
    renamings = [conversion for conversion in conversions if isinstance(conversion, WeightRenaming)]
    converters = [conversion for conversion in conversions if isinstance(conversion, WeightConverter)]
    weights = model.state_dict()

    names = {}
    for stored in stored_names:
        renamed = rename_source_key(stored, renamings, converters, model.base_model_prefix, weights)[0]
        if stored in weights and renamed not in weights:
            names[stored] = stored
        else:
            names[stored] = renamed
    return names


def peft_can_adapt(model: Any, layer_name: str) -> bool:
    """Check whether peft lets a layer take an adapter.

    It refuses the layers whose weights a state-space model's fused kernel reads without calling them.
    """
    from peft import LoraConfig
    from peft.tuners.tuners_utils import _check_lora_target_modules_mamba

    try:
        _check_lora_target_modules_mamba(LoraConfig(), model, layer_name.rpartition(".")[2])
    except ValueError:
        return False
    return True
