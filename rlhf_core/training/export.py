"""Writing models as folders that plain `transformers` loads."""

import json
import shutil
import uuid
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from ..datasets.render.renderer import Renderer
from ..models.adapters import Base
from ..models.files import ADAPTER_FILE, load_config, weight_files, write_weight_index
from ..models.hub_commits import pinned_commit
from ..models.remote_code import copy_code
from ..models.towers import copy_processor_files, copy_towers
from ..rewards.heads import classifier_class
from ..runtime import signals
from ..runtime.threads import side_by_side
from ..stage_inputs.context import Context
from ..storage.lineage import read_record, record_id
from ..storage.store import TRANSFERS, Store
from ..workers.device import DTYPES
from ..workers.remote import RemoteModel

#: Written last into an export in the store.
CONTENTS = "contents.json"


def _base_of(context: Context) -> Base:
    """Name the model that the stage's adapter was trained on."""
    use = context.uses["policy"]
    assert use.optimisation
    name, record = use.source.name, read_record(context.root / use.source.name)
    if "given" in record:
        base = Base(record["given"], pinned_commit(context.root, record["given"], "main"))
    elif record:
        base = Base(name, record=record_id(context.root / name))
    else:
        base = Base(name, pinned_commit(context.root, name, use.source.revision))
    return replace(base, quantize=use.optimisation.lora.quantize)


def export_to_store(context: Context, model: RemoteModel, place: Store, averaged: bool = False) -> None:
    """Have the ranks write the whole model's weights, with LoRA merged, and also any adapter alone."""
    optimisation = context.uses["policy"].optimisation
    with signals.deferred():  # ranks that lost their folder half way would fall out of step, and could not save
        file_of = model.export(place, averaged)
        if optimisation and optimisation.lora.rank:
            model.export_adapter(place / ADAPTER_FILE, _base_of(context))
    (place / CONTENTS).write_text(json.dumps(file_of))


def _fetch_export(place: Store, folder: Path, keep: bool) -> dict[str, str]:
    """Bring an export's files into `folder`. Returns the file that each weight is in."""
    file_of = json.loads((place / CONTENTS).read_text())
    files = {*file_of.values(), *([ADAPTER_FILE] if (place / ADAPTER_FILE).exists() else [])}
    fetch = Store.copy_to if keep else Store.move_to
    side_by_side([partial(fetch, place / file, folder / file) for file in files], TRANSFERS)
    return file_of


def _export_weights(
    context: Context, model: RemoteModel | Store, output: str, source: Path, averaged: bool = False
) -> Path:
    """Put a model's weights into an output's folder: the workers' own, or those of an earlier export."""
    context.report.phase("exporting", 1, "models")
    folder = context.folder(output)
    if isinstance(model, Store):
        file_of = _fetch_export(model, folder, keep=True)
    else:
        place = context.store.area("exports") / uuid.uuid4().hex
        try:
            export_to_store(context, model, place, averaged)
            file_of = _fetch_export(place, folder, keep=False)
        finally:
            place.remove()
    towers = copy_towers(source, folder)
    if towers and (folder / "model.safetensors").exists():  # with that name, it would be read without the towers
        (folder / "model.safetensors").rename(folder / "model-text.safetensors")
        file_of = dict.fromkeys(file_of, "model-text.safetensors")
    write_weight_index(folder, towers | file_of)
    context.report.advance()
    return folder


def copy_weights(source: Path, target: Path) -> None:
    files = weight_files(source)
    index = [file for file in source.glob("*.index.json") if files[0].suffix in file.suffixes]
    files = [*files, *index, source / "config.json", *source.glob(ADAPTER_FILE)]
    side_by_side([partial(shutil.copyfile, file, target / file.name) for file in files], TRANSFERS)
    copy_processor_files(source, target)
    copy_code(source, target)


def write_generation_files(folder: Path, renderer: Renderer) -> None:
    """Write the tokenizer, and a generation config that stops where training taught the model to."""
    renderer.tokenizer.save_pretrained(folder)
    padding = renderer.tokenizer.pad_token_id
    GenerationConfig(
        bos_token_id=renderer.tokenizer.bos_token_id,
        eos_token_id=renderer.stop_ids,
        pad_token_id=renderer.terminator if padding is None else padding,
    ).save_pretrained(folder)


def publish_policy(
    context: Context,
    policy: RemoteModel | Store,
    output: str,
    source: Path,
    renderer: Renderer,
    averaged: bool = False,
    **details: Any,
) -> None:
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
    return next((t for t in (tokenizer.pad_token_id, *special) if t is not None and t not in renderer.stop_ids), None)


def publish_scorer(
    context: Context, scorer: RemoteModel, output: str, source: Path, renderer: Renderer, **stored: Any
) -> None:
    folder = _export_weights(context, scorer, output, source)
    config = load_config(source, str(source))
    config.update({"dtype": DTYPES[context.precision], "pad_token_id": _padding_token(renderer), **stored})
    config.num_labels, config.architectures = 1, [classifier_class(config, str(source)).__name__]
    config.get_text_config().pad_token_id = config.pad_token_id
    config.save_pretrained(folder)
    copy_code(source, folder)
    renderer.tokenizer.pad_token_id = config.pad_token_id
    renderer.tokenizer.save_pretrained(folder)
