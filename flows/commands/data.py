"""`rlhf data`."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from rlhf_core.config.data import DataSettings, Source
from rlhf_core.config.files import CLUSTER_FILE, PARAMS_FILE, load_settings, validate
from rlhf_core.config.params import Params
from rlhf_core.config.url_keys import HOLDS_A_KEY, holds_key
from rlhf_core.datasets.io.fingerprints import refresh_fingerprints
from rlhf_core.datasets.render.renderer import Renderer, load_tokenizer, unread_arguments
from rlhf_core.errors import InputError
from rlhf_core.models.files import ModelSource, find_model, local_path
from rlhf_core.models.remote_code import consent_to_code
from rlhf_core.stage_inputs.model_locations import starting_model

from ..terminal import escaped
from .file_input import Delimiter, Encoding, Header, MappedColumns, Sheet, StandardError, reading_options

app = typer.Typer(help="Look at data files.", no_args_is_help=True)


class Kind(StrEnum):
    sft = "sft"
    preference = "preference"
    prompts = "prompts"
    pretrain = "pretrain"


@app.command()
def show(
    file: Annotated[str, typer.Argument(help="A file, folder or glob, s3://bucket/key or hf://datasets/org/name.")],
    kind: Annotated[Kind, typer.Option(help="What the rows are for.")],
    limit: Annotated[int | None, typer.Option(min=1, help="Stop after this many rows.")] = None,
    fields: Annotated[bool, typer.Option("--fields", help="Add the fields that reward functions get.")] = False,
    tokens: Annotated[bool, typer.Option("--tokens", help="Add the tokens, with the trained ones marked.")] = False,
    model: Annotated[str | None, typer.Option(help="Whose tokens; by default the workspace's model.")] = None,
    chat_template: Annotated[Path | None, typer.Option(help="A Jinja file to use as the chat template.")] = None,
    column: MappedColumns = None,
    header: Header = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    sheet: Sheet = None,
    split: Annotated[str | None, typer.Option(help="The split of a dataset; train by default.")] = None,
    subset: Annotated[str | None, typer.Option(help="The configuration of a hub dataset.")] = None,
    drop_bad_rows: Annotated[bool, typer.Option("--drop-bad-rows", help="Count malformed rows and go on.")] = False,
) -> None:
    """Print rows as they are understood, as JSON Lines, before duplicates are removed or text is cut.

    In a workspace, the file's entry in data.sources applies, and --tokens also says which rows are too long.
    """
    from rlhf_core.datasets.preview import shown_lines

    if holds_key(model):
        raise InputError(f"--model: {HOLDS_A_KEY}.")
    root = Path.cwd()
    in_workspace = (root / PARAMS_FILE).is_file() and (root / CLUSTER_FILE).is_file()
    own = load_settings(root) if in_workspace else None
    params = own.params if own else None
    consent_to_code(bool(own and own.cluster.trust_remote_code))
    entry = _entry_for(file, kind, params.data) if params else None
    settings: dict[str, Any] = entry.model_dump() if entry else {}
    options = reading_options(column, header, encoding, delimiter, sheet) | {"split": split, "subset": subset}
    if entry and entry.path != file and Path(file).is_file():
        settings["split"] = None
    settings |= {"kind": kind.value, "path": file, "held_out_split": None}
    lines = shown_lines(
        root,
        validate(Source, settings | {name: value for name, value in options.items() if value}, "rlhf data show"),
        StandardError(),
        drop_bad_rows=drop_bad_rows or bool(params and params.data.bad_rows == "drop"),
        limit=limit,
        fields=fields,
        renderer=_renderer(model, chat_template, params) if tokens or model or chat_template else None,
        settings=params.data if params else None,
    )
    for line in lines:
        sys.stdout.buffer.write(escaped(line).encode(errors="replace") + b"\n")


@app.command()
def pin() -> None:
    """Record the content of the sources outside data/raw, so that `dvc repro` sees a change. `rlhf run` does it too."""
    changes = refresh_fingerprints(Path.cwd(), load_settings(Path.cwd()).params.data)
    print("\n".join(changes) or "No source has changed.")


def _entry_for(file: str, kind: Kind, data: DataSettings) -> Source | None:
    """The source that names `file`, by itself or through a folder or a glob; one of this kind if there are several."""
    path = Path(os.path.normpath(Path(file).absolute()))

    def names_it(source: Source) -> bool:
        named = Path(os.path.normpath(Path(source.path).absolute()))
        return source.path == file or path.is_relative_to(named) or path.match(str(named))

    return min(filter(names_it, data.sources), key=lambda source: source.kind != kind, default=None)


def _renderer(model: str | None, chat_template: Path | None, params: Params | None) -> Renderer:
    """Load the tokenizer that is asked for. A workspace's template goes with its model, and its arguments with any."""
    if model:
        source = ModelSource("--model", model)
    elif params:
        source = starting_model(params)
        chat_template = chat_template or (Path(params.model.chat_template) if params.model.chat_template else None)
    else:
        raise InputError("Outside a workspace, --tokens needs --model NAME.")
    arguments = params.model.template_args if params else {}
    folder = local_path(Path.cwd(), source.name) or find_model(Path.cwd(), source, "tokenizer")
    tokenizer = load_tokenizer(folder, chat_template, arguments)
    for warning in unread_arguments(tokenizer, arguments):
        StandardError().warn(warning)
    return Renderer(tokenizer)
