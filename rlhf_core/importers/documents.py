"""Tells a tool's YAML or JSON settings from a shell script, and whose they are."""

import re
from contextlib import suppress

from ..errors import InputError
from .files import load_mapping
from .flags import Flag, Flags, flags_of_document
from .llama_factory_v1 import is_v1
from .other_jobs import READ_TOOLS, refuse_keys_of_other_tools

_MODEL_KEY = re.compile(r"""^[ \t{]*["']?(?:model_name_or_path|finetuning_type|train_dataset)["']?\s*:""", re.MULTILINE)
_ANY_KEY = re.compile(r"""^(?:\w+:\s|\{\s*")""", re.MULTILINE)
_HEREDOC = re.compile(r"""<<-?\s*["']?\w""")


def document_flags(text: str) -> list[Flag] | None:
    """The keys of LLaMA-Factory's settings as flags, or None if `text` is a script. Other settings are refused."""
    document = None
    if _MODEL_KEY.search(text) and not _HEREDOC.search(text):
        document = load_mapping(text, "it")
    elif _ANY_KEY.search(text):
        with suppress(InputError):
            document = load_mapping(text, "it")
    # A command that was pasted after a label, as in `Command: deepspeed ...`, is a mapping of one key.
    if document is None or (len(document) < 2 and not _MODEL_KEY.search(text)):
        return None
    found = flags_of_document(document)
    flags = Flags(found)
    if not (flags.has("stage") and flags.has("finetuning_type")):
        refuse_keys_of_other_tools(flags)
    if flags.has("model_name_or_path", "finetuning_type") or is_v1(flags):
        return found
    if flags.has("model") and flags.has("dataset"):
        raise InputError(f"these are not the settings of {READ_TOOLS}. `model` with `dataset` looks like ms-swift.")
    return None
