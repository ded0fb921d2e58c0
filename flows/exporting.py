"""Writes the files of `rlhf export`: a model's merged weights, or its LoRA adapter alone."""

import fnmatch
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rlhf_core.errors import InputError
from rlhf_core.models.files import ADAPTER_FILE, is_hub_name, local_path
from rlhf_core.storage.lineage import RECORD_FILE, read_record, record_id
from rlhf_core.workspace.model_names import FoundModel

from .provenance import StartingModel, Usage

if TYPE_CHECKING:
    from rlhf_core.models.adapters import Adapter, AdapterBase

#: The files that are not copied with an adapter. With a `config.json`, loaders would take it for a whole model.
_WHOLE_MODEL_FILES = ("*.safetensors", "*.bin", "*.index.json", "config.json", "*.py", ADAPTER_FILE)
#: Where `transformers` keeps a tokenizer's further chat templates, such as one for tools.
_TEMPLATES_FOLDER = "additional_chat_templates"
#: How a URL starts once `Path` has made one slash of two: `hf:/`, `s3:/`, or git's `user@host:`.
_URL_START = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+):(?:/|$)|[\w.-]+@[\w.-]+:")
#: The command that uploads the folder `exported`, by the URL's scheme.
_UPLOAD_COMMANDS = {
    "s3": "aws s3 cp --recursive exported s3://BUCKET/KEY",
    "gs": "gcloud storage cp --recursive exported gs://BUCKET/KEY",
}


def require_local_folder(folder: Path) -> None:
    """Refuse a URL as the place to export to, and say how to get the model there."""
    url_start = _URL_START.match(folder.as_posix())
    if not url_start:
        return

    scheme = (url_start["scheme"] or "ssh").lower()
    if scheme == "hf" or "huggingface.co" in folder.parts or "hf.co" in folder.parts:
        raise InputError("To upload to the Hugging Face hub, name the repository as hf://ORG/NAME.")

    command = _UPLOAD_COMMANDS.get(scheme)
    advice = f"run `{command}`" if command else "copy that folder there"
    raise InputError(
        f"`rlhf export` writes to a local folder or to hf://ORG/NAME, but TARGET is another URL ({scheme}://). "
        f"Run `rlhf export MODEL exported`, read its README.md, and then {advice}."
    )


def merged_usage(model: FoundModel) -> Usage:
    """Return how to load a whole model."""
    loader = _loader_class(model.folder)
    return Usage("transformers", f"The weights are whole, with any LoRA adapters merged in. `{loader}` loads them.")


def write_merged(model: FoundModel, folder: Path) -> Usage:
    """Copy a whole model into `folder`, and return how to load it."""
    _copy_files(model.folder, folder)
    return merged_usage(model)


def require_adapter(model: FoundModel) -> "Adapter":
    """Read a model's LoRA adapter, or say why it has none."""
    from rlhf_core.models.adapters import read_adapter

    adapter = read_adapter(model.folder)
    if adapter is None:
        raise InputError(
            "This model has no LoRA adapter: it was trained with lora.rank 0, or by release 0.1, which kept only the "
            "merged weights. Export it without --adapter."
        )
    return adapter


def adapter_usage(model: FoundModel, adapter: "Adapter", base_description: str) -> Usage:
    """Return how to load an adapter, whose base is named by a full path, a name on the hub or not at all."""
    loader = _loader_class(model.folder)
    text = f"This is a LoRA adapter of rank {adapter.rank} for {base_description}, as `{loader}` loads that."
    if adapter.base.quantize:
        text += (
            " It was trained on 4-bit weights, and gives the same outputs with"
            ' `BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")`.'
        )
    return Usage("peft", text, StartingModel(adapter.base.name, is_hub_name(adapter.base.name)))


def write_adapter(model: FoundModel, folder: Path) -> Usage:
    """Write a model's LoRA adapter into `folder` in the format of peft, and return how to load it."""
    adapter = require_adapter(model)
    base, base_description = _locate_base(adapter.base, model.root)
    adapter = replace(adapter, base=base)

    adapter.save_for_peft(folder)
    _copy_files(model.folder, folder, leave_out=_WHOLE_MODEL_FILES)
    return adapter_usage(model, adapter, base_description)


def _copy_files(source: Path, target: Path, leave_out: tuple[str, ...] = ()) -> None:
    """Copy a folder's files and chat templates, but for the files whose name matches a pattern in `leave_out`."""
    if (source / _TEMPLATES_FOLDER).is_dir():
        shutil.copytree(source / _TEMPLATES_FOLDER, target / _TEMPLATES_FOLDER, copy_function=shutil.copyfile)
    for file in source.iterdir():
        is_left_out = any(fnmatch.fnmatch(file.name, pattern) for pattern in leave_out)
        if file.is_file() and not is_left_out:
            shutil.copyfile(file, target / file.name)


def _locate_base(base: "AdapterBase", root: Path | None) -> tuple["AdapterBase", str]:
    """Return an adapter's base model, named by its full path if it is a folder, and a description of it."""
    folder = local_path(root, base.name) if root else None

    if base.record:  # a stage made the base model, and may have replaced it since
        is_still_there = folder and (folder / RECORD_FILE).exists() and record_id(folder) == base.record
        if not is_still_there:
            description = f"the model with the id {base.record} in `rlhf lineage`, which is no longer in {base.name}"
            return replace(base, name=""), description

    name = str(folder.resolve()) if folder else base.name
    return replace(base, name=name), name


def _loader_class(folder: Path) -> str:
    """Return the name of the class that loads the model in this folder."""
    if read_record(folder)["stage"] == "reward":
        return "transformers.AutoModelForSequenceClassification"

    config = json.loads((folder / "config.json").read_bytes())
    if "vision_config" in config:
        return "transformers.AutoModelForImageTextToText"
    return "transformers.AutoModelForCausalLM"
