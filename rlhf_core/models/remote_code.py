"""Python code that comes with a model. It runs only with the user's consent, which workers get in their environment."""

import json
import os
import shutil
from pathlib import Path
from typing import Any

from ..errors import InputError

#: The environment variable that carries the consent.
CONSENT_VARIABLE = "RLHF_MODEL_CODE_CONSENT"


def consent_to_code(given: bool) -> None:
    """Record the `trust_remote_code` setting. It overwrites the variable, so the variable alone is never consent."""
    os.environ[CONSENT_VARIABLE] = "1" if given else ""


def code_is_trusted() -> bool:
    """Check whether the user has consented to running a model's own code."""
    return bool(os.environ.get(CONSENT_VARIABLE))


def runs_own_code(folder: Path, where: str) -> bool:
    """Check whether a model needs its own code, and raise `InputError` if it does and the user has not consented.

    If `transformers` has the architecture, its code is used instead.
    """
    from transformers import CONFIG_MAPPING

    try:
        config = json.loads((folder / "config.json").read_bytes())
        needs_code = "auto_map" in config and config.get("model_type") not in CONFIG_MAPPING
    except (OSError, ValueError, TypeError, AttributeError):
        return False  # loading it says what is wrong

    if needs_code and not code_is_trusted():
        raise InputError(
            f"{where}: its architecture exists only as Python code that comes with it. "
            "If you have read that code and trust it, set trust_remote_code: true in cluster.yaml."
        )
    return needs_code


def class_from_model_code(config: Any, auto_class: str) -> Any:
    """Return the class that a model's own code offers for the Auto class of this name, or None if it has none."""
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    is_built_in = type(config).__module__.startswith("transformers.")
    if is_built_in or auto_class not in getattr(config, "auto_map", {}):
        return None
    return get_class_from_dynamic_module(config.auto_map[auto_class], config.name_or_path)


def copy_code(source: Path, target: Path) -> None:
    """Copy a model's own code, if it needs any, into the folder of a model that was trained from it."""
    if runs_own_code(source, str(source)):
        for file in source.glob("*.py"):
            shutil.copyfile(file, target / file.name)
