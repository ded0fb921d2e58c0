"""Checks a model that a user names in place of one of the pipeline's own."""

from pathlib import Path
from typing import Any

from ..errors import InputError
from .files import load_config

#: The endings of those keys of a config that do not change what the model computes.
_HARMLESS = ("dtype", "_version", "_name_or_path", "use_cache", "_token_id", "architectures", "dropout", "pdrop")


def require_language_model(folder: Path, name: str) -> None:
    """Refuse a model that cannot write answers."""
    from .building import model_class  # it imports torch

    config = load_config(folder, name)
    if any(architecture.endswith("Classification") for architecture in config.architectures or ()):
        raise InputError(f"{name} is a reward model, and cannot answer prompts.")
    model_class(config, "policy", name)


def context_length(folder: Path, name: str) -> int | None:
    """Return the number of positions that a model was made for, if its config has one."""
    return getattr(load_config(folder, name).get_text_config(), "max_position_embeddings", None)


def _architecture(folder: Path) -> dict[str, Any]:
    config = load_config(folder, str(folder)).get_text_config().to_dict()
    return {key: value for key, value in config.items() if not key.endswith(_HARMLESS)}


def architecture_differences(folder: Path, other: Path) -> list[str]:
    """List the keys in which two models' configs differ, so that one cannot run the other's weights."""
    own = _architecture(folder)
    others = _architecture(other)
    return sorted(key for key in own.keys() & others.keys() if own[key] != others[key])
