"""Writes the files of `rlhf export`: a model's merged weights, or its LoRA adapter alone."""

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
    from rlhf_core.models.adapters import AdapterBase

#: The files that are not copied with an adapter. With a `config.json`, loaders would take it for a whole model.
_WHOLE_MODEL_FILES = ("*.safetensors", "*.bin", "*.index.json", "config.json", "*.py", ADAPTER_FILE)
#: How a URL starts once `Path` has made one slash of two: `hf:/`, `s3:/`, or git's `user@host:`.
_URL_START = re.compile(r"(?P<scheme>[A-Za-z][A-Za-z0-9+.-]+):(?:/|$)|[\w.-]+@[\w.-]+:")
#: The command that uploads the folder `exported`, by the URL's scheme.
_UPLOAD_COMMANDS = {
    "hf": "hf upload ORG/NAME exported",
    "s3": "aws s3 cp --recursive exported s3://BUCKET/KEY",
    "gs": "gcloud storage cp --recursive exported gs://BUCKET/KEY",
}


def require_local_folder(folder: Path) -> None:
    """Refuse a URL as the place to export to, and say how to get the model there."""
    url_start = _URL_START.match(folder.as_posix())
    if not url_start:
        return

    scheme = (url_start["scheme"] or "ssh").lower()
    is_on_hub = "huggingface.co" in folder.parts or "hf.co" in folder.parts
    command = _UPLOAD_COMMANDS.get("hf" if is_on_hub else scheme)
    advice = f"run `{command}`" if command else "copy that folder there"
    raise InputError(
        f"`rlhf export` writes a local folder and uploads nothing, but DIR is a URL ({scheme}://). "
        f"Run `rlhf export MODEL exported`, read its README.md, and then {advice}."
    )


def write_merged(model: FoundModel, folder: Path) -> Usage:
    """Copy a whole model into `folder`, and return how to load it."""
    _copy_files(model.folder, folder)
    loader = _loader_class(model.folder)
    text = f"The weights are whole, with any LoRA adapters merged in. `{loader}` loads this folder."
    return Usage("transformers", text)


def write_adapter(model: FoundModel, folder: Path) -> Usage:
    """Write a model's LoRA adapter into `folder` in the format of peft, and return how to load it."""
    from rlhf_core.models.adapters import read_adapter

    adapter = read_adapter(model.folder)
    if adapter is None:
        raise InputError(
            "This model has no LoRA adapter: it was trained with lora.rank 0, or by release 0.1, which kept only the "
            "merged weights. Export it without --adapter."
        )

    base, base_description = _locate_base(adapter.base, model.root)
    replace(adapter, base=base).save_for_peft(folder)
    _copy_files(model.folder, folder, leave_out=_WHOLE_MODEL_FILES)

    loader = _loader_class(model.folder)
    text = f"This is a LoRA adapter of rank {adapter.rank} for {base_description}, as `{loader}` loads that."
    if base.quantize:
        text += (
            " It was trained on 4-bit weights, and gives the same outputs with"
            ' `BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")`.'
        )
    return Usage("peft", text)


def _copy_files(source: Path, target: Path, leave_out: tuple[str, ...] = ()) -> None:
    """Copy a folder's files, but for those whose name matches a pattern in `leave_out`."""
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
