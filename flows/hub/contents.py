"""Chooses the files to upload. The weights stay where they are, and only small files are written anew."""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rlhf_core.config.url_keys import has_url_key
from rlhf_core.errors import InputError, first_line
from rlhf_core.models.files import ModelSource, find_model, is_hub_name, weight_files
from rlhf_core.models.hub import PROCESSOR_FILES, weight_names
from rlhf_core.workspace.model_names import FoundModel

from ..exporting import adapter_usage, merged_usage, require_adapter
from ..provenance import StartingModel, Usage, read_lineage, starting_model
from .card import hub_card

CARD_FILE = "README.md"
#: What loaders read beside the weights and `config.json`. A model's folder may hold anything else, which stays here.
COMPANION_FILES = (
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tekken.json",
    "*.model",
    "*.tiktoken",
    "chat_template.jinja",
    "chat_template.json",
    "additional_chat_templates/*.jinja",
    *PROCESSOR_FILES,
)
#: The keys under which `transformers` notes where it loaded a config from, and with what.
_LOADING_NOTES = {"_name_or_path", "name_or_path", "token", "use_auth_token"}
_PATH_KEY = re.compile(r".*_(file|path|dir)")


@dataclass(frozen=True)
class Contents:
    """What a repository is to hold."""

    model_id: str
    #: Each file on this machine, by its name in the repository.
    files: dict[str, Path]
    usage: Usage
    #: The names of the files in the model's folder that are not uploaded.
    left_out: list[str]


def _is_private(key: str, value: Any) -> bool:
    """Check whether an entry of a config tells of this machine or holds a key."""
    if not isinstance(value, str):
        return False
    is_local_path = _PATH_KEY.fullmatch(key) and value.startswith(("/", "~", "../"))
    return key in _LOADING_NOTES or bool(is_local_path) or has_url_key(value)


def _without_private_entries(entries: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in entries.items() if "template" in key or not _is_private(key, value)}


def _clean_config(file: Path, staging: Path) -> Path:
    """Write a copy of a config with no local paths or keys, and return it."""
    try:
        config = json.loads(file.read_bytes(), object_hook=_without_private_entries)
    except ValueError as error:
        raise InputError(f"{file} is damaged ({first_line(error)}).") from None
    copy = staging / file.name
    copy.write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")
    return copy


def _matching(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [file for pattern in patterns for file in folder.glob(pattern) if file.is_file()]


def _whole_model_files(folder: Path) -> list[Path]:
    """List a model's config and weights, their index, and its own code if it has any."""
    find_model(folder, ModelSource("MODEL", str(folder)))  # refuses missing and damaged shards
    config = folder / "config.json"
    weights_or_index = _matching(folder, weight_names(folder))[0]
    files = [config, weights_or_index, *weight_files(folder)]
    if b'"auto_map"' in config.read_bytes():
        files += _matching(folder, ["*.py"])
    return files


def _stage_adapter(model: FoundModel, start: StartingModel, staging: Path) -> Usage:
    """Write a model's adapter for peft. It names its base model only if that is on the hub."""
    adapter = require_adapter(model)
    base = adapter.base
    # A folder can have a name like a hub model's. A hub model is pinned to a commit, or the lineage knows it.
    is_on_hub = base.revision or start == StartingModel(base.name, is_on_hub=True)
    if is_on_hub and is_hub_name(base.name):
        description = base.name
    else:
        adapter = replace(adapter, base=replace(base, name="", revision=None))
        description = "a model that has to be shared separately"
        if base.record:
            description += f" (it has the id {base.record} in the lineage)"

    adapter.save_for_peft(staging)
    return adapter_usage(model, adapter, description)


def stage_contents(model: FoundModel, is_adapter: bool, card_fields: Mapping[str, Any], staging: Path) -> Contents:
    """List the files of a model or its adapter. The card, the configs and an adapter are written into `staging`."""
    records = read_lineage(model.folder)
    chosen = _matching(model.folder, [*COMPANION_FILES, "LICEN[CS]E*", "NOTICE*"])
    if is_adapter:
        usage = _stage_adapter(model, starting_model(records), staging)
    else:
        usage = merged_usage(model)
        chosen += _whole_model_files(model.folder)
    (staging / CARD_FILE).write_text(hub_card(records, model.metrics, usage, card_fields), encoding="utf-8")

    files = {file.name: file for file in staging.iterdir()}
    for file in chosen:
        name = file.relative_to(model.folder).as_posix()
        files[name] = _clean_config(file, staging) if name.endswith("config.json") else file

    left_out = [file.name for file in model.folder.iterdir() if file.is_file() and file not in chosen]
    return Contents(next(iter(records)), dict(sorted(files.items())), usage, sorted(left_out))
