"""Writing models as folders that plain `transformers` loads."""

import shutil
import uuid
from pathlib import Path
from typing import Any

from transformers import GenerationConfig

from ..datasets.chat import Renderer
from ..models.files import load_config, weight_files, write_weight_index
from ..models.remote_code import copy_code
from ..rewards.heads import classifier_class
from ..workers.device import DTYPES
from ..workers.remote import RemoteModel
from .context import Context


def _export_weights(context: Context, model: RemoteModel, output: str, averaged: bool = False) -> Path:
    context.report.phase("exporting", 1, "models")
    folder, place = context.folder(output), context.store / "exports" / uuid.uuid4().hex
    try:
        file_of = model.export(place, averaged)
        for file in set(file_of.values()):
            (place / file).move_to(folder / file)
    finally:
        place.remove()
    write_weight_index(folder, file_of)
    context.report.advance()
    return folder


def copy_weights(source: Path, target: Path) -> None:
    files = weight_files(source)
    index = [file for file in source.glob("*.index.json") if files[0].suffix in file.suffixes]
    for file in [*files, *index, source / "config.json"]:
        shutil.copyfile(file, target / file.name)
    copy_code(source, target)


def write_generation_files(folder: Path, renderer: Renderer, source: Path) -> None:
    """Write the tokenizer, and a generation config that stops where training taught the model to."""
    renderer.tokenizer.save_pretrained(folder)
    own = GenerationConfig.from_pretrained(source) if (source / "generation_config.json").exists() else None
    stops = own.eos_token_id if own and own.eos_token_id is not None else []
    padding = renderer.tokenizer.pad_token_id
    GenerationConfig(
        bos_token_id=renderer.tokenizer.bos_token_id,
        eos_token_id=list(dict.fromkeys([*renderer.stop_ids, *(stops if isinstance(stops, list) else [stops])])),
        pad_token_id=renderer.terminator if padding is None else padding,
    ).save_pretrained(folder)


def publish_policy(
    context: Context, policy: RemoteModel, output: str, source: Path, renderer: Renderer, averaged: bool = False
) -> None:
    folder = _export_weights(context, policy, output, averaged)
    config = load_config(source, str(source))
    config.dtype = DTYPES[context.precision]
    config.save_pretrained(folder)
    copy_code(source, folder)
    write_generation_files(folder, renderer, source)
    context.write_record(output)


def _padding_token(renderer: Renderer) -> int | None:
    """Pick a padding token that is no stop token, since `transformers` scores the last token that is not padding."""
    tokenizer = renderer.tokenizer
    special = [token for token, added in sorted(tokenizer.added_tokens_decoder.items()) if added.special]
    return next((t for t in (tokenizer.pad_token_id, *special) if t is not None and t not in renderer.stop_ids), None)


def publish_scorer(
    context: Context, scorer: RemoteModel, output: str, source: Path, renderer: Renderer, **stored: Any
) -> None:
    folder = _export_weights(context, scorer, output)
    config = load_config(source, str(source))
    config.update({"dtype": DTYPES[context.precision], "pad_token_id": _padding_token(renderer), **stored})
    config.num_labels, config.architectures = 1, [classifier_class(config, str(source)).__name__]
    config.save_pretrained(folder)
    copy_code(source, folder)
    renderer.tokenizer.pad_token_id = config.pad_token_id
    renderer.tokenizer.save_pretrained(folder)
    context.write_record(output)
