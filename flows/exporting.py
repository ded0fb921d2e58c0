"""Writes a model's files for someone else: the merged weights, or the LoRA adapter alone."""

import fnmatch
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from rlhf_core.errors import InputError
from rlhf_core.models.files import ADAPTER_FILE, local_path
from rlhf_core.storage.lineage import RECORD_FILE, read_record, record_id
from rlhf_core.workspace.model_names import FoundModel

from .provenance import Usage

if TYPE_CHECKING:
    from rlhf_core.models.adapters import Base

#: The files that an adapter goes without. With a `config.json`, loaders would take it for a whole model.
_OF_THE_WHOLE_MODEL = ("*.safetensors", "*.bin", "*.index.json", "config.json", "*.py", ADAPTER_FILE)
#: How an address starts once `Path` has made one slash of two: `hf:/`, `s3:/`, or git's `user@host:`.
_ADDRESS = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+):(?:/|$)|[\w.-]+@[\w.-]+:")
_UPLOADS = {
    "hf": "hf upload ORG/NAME {}",
    "s3": "aws s3 cp --recursive {} s3://BUCKET/KEY",
    "gs": "gcloud storage cp --recursive {} gs://BUCKET/KEY",
}


def require_local_folder(folder: Path) -> None:
    """Refuse a URL as the place to export to, and say how to get the model there."""
    address = _ADDRESS.match(folder.as_posix())
    if not address:
        return
    scheme = (address["scheme"] or "ssh").lower()
    upload = _UPLOADS.get("hf" if {"huggingface.co", "hf.co"} & set(folder.parts) else scheme)
    then = f"run `{upload.format('exported')}`" if upload else "copy that folder there"
    raise InputError(
        f"`rlhf export` writes a local folder and uploads nothing, but DIR is a URL ({scheme}://). "
        f"Run `rlhf export MODEL exported`, read its README.md, and then {then}."
    )


def write_merged(model: FoundModel, folder: Path) -> Usage:
    for file in filter(Path.is_file, model.folder.iterdir()):
        shutil.copyfile(file, folder / file.name)
    loader = _loader(model.folder)
    return Usage(
        "transformers", f"The weights are whole, with any LoRA adapters merged in. `{loader}` loads this folder."
    )


def write_adapter(model: FoundModel, folder: Path) -> Usage:
    from rlhf_core.models.adapters import read_adapter

    adapter = read_adapter(model.folder)
    if adapter is None:
        raise InputError(
            "This model has no LoRA adapter: it was trained with lora.rank 0, or by release 0.1, which kept only the "
            "merged weights. Export it without --adapter."
        )
    base, described = _located(adapter.base, model.root)
    replace(adapter, base=base).save_for_peft(folder)
    for file in filter(Path.is_file, model.folder.iterdir()):
        if not any(fnmatch.fnmatch(file.name, pattern) for pattern in _OF_THE_WHOLE_MODEL):
            shutil.copyfile(file, folder / file.name)
    text = f"This is a LoRA adapter of rank {adapter.rank} for {described}, as `{_loader(model.folder)}` loads that."
    if base.quantize:
        text += (
            " It was trained on 4-bit weights, and gives the same outputs with"
            ' `BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")`.'
        )
    return Usage("peft", text)


def _located(base: "Base", root: Path | None) -> tuple["Base", str]:
    """Give a base model that is a folder its full path. Also returns words that name the model."""
    folder = local_path(root, base.name) if root else None
    if base.record and not (folder and (folder / RECORD_FILE).exists() and record_id(folder) == base.record):
        words = f"the model with the id {base.record} in `rlhf lineage`, which is no longer in {base.name}"
        return replace(base, name=""), words
    name = str(folder.resolve()) if folder else base.name
    return replace(base, name=name), name


def _loader(folder: Path) -> str:
    if read_record(folder)["stage"] == "reward":
        return "transformers.AutoModelForSequenceClassification"
    has_towers = "vision_config" in json.loads((folder / "config.json").read_bytes())
    return f"transformers.{'AutoModelForImageTextToText' if has_towers else 'AutoModelForCausalLM'}"
