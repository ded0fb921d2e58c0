"""Decides whether a text is a YAML or JSON settings file or a shell script, and which tool the settings are for."""

import re
from typing import Any

from ..errors import InputError
from .files import load_mapping
from .flags import Flag, Flags, flags_of_document
from .llama_factory_v1 import is_v1
from .other_jobs import READ_TOOLS, refuse_keys_of_other_tools

_MODEL_KEY = re.compile(r"""^[ \t{]*["']?(?:model_name_or_path|finetuning_type|train_dataset)["']?\s*:""", re.MULTILINE)
_ANY_KEY = re.compile(r"""^(?:\w+:\s|\{\s*")""", re.MULTILINE)
_HEREDOC = re.compile(r"""<<-?\s*["']?\w""")


def _parse_settings(text: str) -> dict[Any, Any] | None:
    """Parse a text that is a settings file. Return None for a script."""
    has_model_key = bool(_MODEL_KEY.search(text))
    if has_model_key and not _HEREDOC.search(text):
        return load_mapping(text, "it")  # certainly settings, so a syntax error is reported
    if not _ANY_KEY.search(text):
        return None

    try:
        document = load_mapping(text, "it")
    except InputError:
        return None
    # A command that was pasted after a label, as in `Command: deepspeed ...`, is a mapping of one key.
    if len(document) < 2 and not has_model_key:
        return None
    return document


def document_flags(text: str) -> list[Flag] | None:
    """Return LLaMA-Factory's settings as flags, or None if `text` is a script. Other tools' settings are refused."""
    document = _parse_settings(text)
    if document is None:
        return None

    flag_list = flags_of_document(document)
    flags = Flags(flag_list)
    is_certainly_llama_factory = flags.has("stage") and flags.has("finetuning_type")
    if not is_certainly_llama_factory:
        refuse_keys_of_other_tools(flags)

    if flags.has("model_name_or_path", "finetuning_type") or is_v1(flags):
        return flag_list
    if flags.has("model") and flags.has("dataset"):
        raise InputError(f"these are not the settings of {READ_TOOLS}. `model` with `dataset` looks like ms-swift.")
    return None
