"""Writes trained models as folders that plain `transformers` loads."""

import json
import shutil
import uuid
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from ..datasets.render.renderer import Renderer, save_tokenizer
from ..models.adapters import AdapterBase
from ..models.files import ADAPTER_FILE, load_config, weight_files, write_weight_index
from ..models.hub_commits import pinned_commit
from ..models.remote_code import copy_code
from ..models.towers import copy_processor_files, copy_towers
from ..rewards.heads import classifier_class
from ..runtime import signals
from ..runtime.threads import run_in_threads
from ..stage_inputs.context import Context
from ..storage.lineage import read_record, record_id
from ..storage.store import TRANSFERS, Store
from ..workers.device import DTYPES
from ..workers.remote import RemoteModel

#: Says which file each weight is in. It is the last file that an export writes.
CONTENTS = "contents.json"


def _base_of(context: Context) -> AdapterBase:
    """Name the model that the stage's adapter was trained on."""
    use = context.uses["policy"]
    assert use.optimisation
    name = use.source.name
    record = read_record(context.root / name)
    if use.source.key == "ppo.start" and not record:  # its link in `models` lasts only as long as the setting
        name = context.params.ppo.start
    if "given" in record:  # a stage's copy of a model that the settings name
        base = AdapterBase(record["given"], pinned_commit(context.root, record["given"], "main"))
    elif record:  # a model that a stage has trained
        base = AdapterBase(name, record=record_id(context.root / name))
    else:
        base = AdapterBase(name, pinned_commit(context.root, name, use.source.revision))
    return replace(base, quantize=use.optimisation.lora.quantize)


def export_to_store(context: Context, model: RemoteModel, place: Store, averaged: bool = False) -> None:
    """Have the ranks write the whole model's weights, with LoRA merged, and also any adapter alone."""
    optimisation = context.uses["policy"].optimisation
    with signals.deferred():  # ranks that lost their folder half way would fall out of step, and could not save
        file_of_weight = model.export(place, averaged)
        if optimisation and optimisation.lora.rank:
            model.export_adapter(place / ADAPTER_FILE, _base_of(context))
    (place / CONTENTS).write_text(json.dumps(file_of_weight))


def _fetch_export(place: Store, folder: Path, fetch: Callable[[Store, Path], Any]) -> dict[str, str]:
    """Copy or move an export's files into `folder`. Returns the file that each weight is in."""
    file_of_weight = json.loads((place / CONTENTS).read_text())
    files = set(file_of_weight.values())
    if (place / ADAPTER_FILE).exists():
        files.add(ADAPTER_FILE)
    run_in_threads([partial(fetch, place / file, folder / file) for file in files], TRANSFERS)
    return file_of_weight


def _export_weights(
    context: Context, model: RemoteModel | Store, output: str, source: Path, averaged: bool = False
) -> Path:
    """Put the weights of the workers, or of an earlier export, into an output's folder. Returns that folder."""
    context.report.phase("exporting", 1, "models")
    folder = context.folder(output)
    if isinstance(model, Store):
        file_of_weight = _fetch_export(model, folder, Store.copy_to)
    else:
        place = context.store.area("exports") / uuid.uuid4().hex
        try:
            export_to_store(context, model, place, averaged)
            file_of_weight = _fetch_export(place, folder, Store.move_to)
        finally:
            place.remove()

    file_of_tower_weight = copy_towers(source, folder)
    single_file = folder / "model.safetensors"
    if file_of_tower_weight and single_file.exists():  # under that name, it would be read without the towers
        single_file.rename(folder / "model-text.safetensors")
        file_of_weight = dict.fromkeys(file_of_weight, "model-text.safetensors")
    write_weight_index(folder, file_of_tower_weight | file_of_weight)
    context.report.advance()
    return folder


def copy_weights(source: Path, target: Path) -> None:
    """Copy a model's weights, config, adapter, processor and code, but not its tokenizer."""
    weights = weight_files(source)
    indexes = [file for file in source.glob("*.index.json") if weights[0].suffix in file.suffixes]
    files = [*weights, *indexes, source / "config.json", *source.glob(ADAPTER_FILE)]
    run_in_threads([partial(shutil.copyfile, file, target / file.name) for file in files], TRANSFERS)
    copy_processor_files(source, target)
    copy_code(source, target)


def write_generation_files(folder: Path, renderer: Renderer) -> None:
    """Write the tokenizer, and a generation config that stops where training taught the model to."""
    save_tokenizer(renderer.tokenizer, folder)
    padding = renderer.tokenizer.pad_token_id
    if padding is None:
        padding = renderer.terminator
    config = GenerationConfig(
        bos_token_id=renderer.tokenizer.bos_token_id, eos_token_id=renderer.stop_ids, pad_token_id=padding
    )
    config.save_pretrained(folder)


def publish_policy(
    context: Context,
    policy: RemoteModel | Store,
    output: str,
    source: Path,
    renderer: Renderer,
    averaged: bool = False,
    **details: Any,
) -> None:
    """Write a language model that was trained from `source` to `output`. The `details` go into its record."""
    folder = _export_weights(context, policy, output, source, averaged)
    config = load_config(source, str(source))
    config.dtype = DTYPES[context.precision]
    config.save_pretrained(folder)
    copy_code(source, folder)
    write_generation_files(folder, renderer)
    context.write_record(output, **details)


def _padding_token(renderer: Renderer) -> int | None:
    """Pick a padding token that is no stop token, since `transformers` scores the last token that is not padding."""
    tokenizer = renderer.tokenizer
    special = [token for token, added in sorted(tokenizer.added_tokens_decoder.items()) if added.special]
    for token in (tokenizer.pad_token_id, *special):
        if token is not None and token not in renderer.stop_ids:
            return token
    return None


def publish_scorer(
    context: Context, scorer: RemoteModel, output: str, source: Path, renderer: Renderer, **config_values: Any
) -> None:
    """Write a reward model that was trained from `source` to `output`, as a sequence classifier with one label."""
    folder = _export_weights(context, scorer, output, source)
    padding = _padding_token(renderer)

    config = load_config(source, str(source))
    config.update({"dtype": DTYPES[context.precision], "pad_token_id": padding, **config_values})
    config.architectures = [classifier_class(config, str(source)).__name__]
    config.num_labels = 1
    config.get_text_config().pad_token_id = padding
    config.save_pretrained(folder)
    copy_code(source, folder)

    renderer.tokenizer.pad_token_id = padding
    save_tokenizer(renderer.tokenizer, folder)
