"""The commands `rlhf data show` and `rlhf data pin`."""

import os
import sys
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from rlhf_core.config.data import Source
from rlhf_core.config.files import CLUSTER_FILE, PARAMS_FILE, load_settings, validate
from rlhf_core.config.params import Params
from rlhf_core.config.url_keys import HOLDS_A_KEY, has_url_key
from rlhf_core.datasets.io.fingerprints import refresh_fingerprints
from rlhf_core.datasets.render.renderer import Renderer, load_tokenizer, unread_arguments
from rlhf_core.errors import InputError
from rlhf_core.models.files import ModelSource, find_model, local_path
from rlhf_core.models.remote_code import consent_to_code
from rlhf_core.stage_inputs.model_locations import starting_model

from ..terminal import escaped
from .file_input import Delimiter, Encoding, Header, MappedColumns, Sheet, StderrNotices, reading_options

app = typer.Typer(help="Look at data files.", no_args_is_help=True)


class DataKind(StrEnum):
    """What the rows of a data file are for."""

    sft = "sft"
    preference = "preference"
    prompts = "prompts"
    pretrain = "pretrain"


@app.command()
def show(
    file: Annotated[str, typer.Argument(help="A file, folder or glob, s3://bucket/key or hf://datasets/org/name.")],
    kind: Annotated[DataKind, typer.Option(help="What the rows are for.")],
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
    """Print a file's rows as they are parsed, as JSON Lines, before duplicates are removed or text is truncated.

    In a workspace, the file's entry in data.sources or tasks applies, and --tokens also says which rows are too long.
    """
    from rlhf_core.datasets.preview import preview_lines

    if has_url_key(model):
        raise InputError(f"--model: {HOLDS_A_KEY}.")

    root = Path.cwd()
    params = None
    trusts_remote_code = False
    if (root / PARAMS_FILE).is_file() and (root / CLUSTER_FILE).is_file():
        settings = load_settings(root)
        params = settings.params
        trusts_remote_code = settings.cluster.trust_remote_code
        drop_bad_rows = drop_bad_rows or params.data.bad_rows == "drop"
    consent_to_code(trusts_remote_code)
    data_settings = params.data if params else None

    options = reading_options(column, header, encoding, delimiter, sheet)
    if split:
        options["split"] = split
    if subset:
        options["subset"] = subset
    source = _build_source(file, kind, options, params)

    renderer = None
    if tokens or model or chat_template:
        renderer = _load_renderer(model, chat_template, params)

    lines = preview_lines(
        root,
        source,
        StderrNotices(),
        drop_bad_rows=drop_bad_rows,
        limit=limit,
        fields=fields,
        renderer=renderer,
        settings=data_settings,
    )
    for line in lines:
        sys.stdout.buffer.write(escaped(line).encode(errors="replace") + b"\n")


@app.command()
def pin() -> None:
    """Fingerprint sources and tasks' files outside data/raw, so that `dvc repro` sees a change. `rlhf run` does too."""
    root = Path.cwd()
    changes = refresh_fingerprints(root, load_settings(root).params)
    print("\n".join(changes) or "No source has changed.")


def _build_source(file: str, kind: DataKind, options: dict[str, Any], params: Params | None) -> Source:
    """Build the source to show: the file's entry in `tasks` or `data.sources`, if any, with the options on top."""
    values: dict[str, Any] = {}
    entry = _find_entry(file, kind, params) if params else None
    if entry:
        values = entry.model_dump()
        if entry.path != file and Path(file).is_file():  # the entry's split is of its whole folder or glob
            values["split"] = None

    values |= {"kind": kind.value, "path": file, "held_out_split": None}
    values |= options
    return validate(Source, values, "rlhf data show")


def _absolute(path: str) -> Path:
    """Return an absolute path without `..`, and without following links."""
    return Path(os.path.normpath(Path(path).absolute()))


def _find_entry(file: str, kind: DataKind, params: Params) -> Source | None:
    """Find the source that includes `file`, by name or through a folder or a glob. One of this kind is preferred."""
    path = _absolute(file)
    matches = []
    for source in (*params.task_sources.values(), *params.data.sources):
        source_path = _absolute(source.path)
        if source.path == file or path.is_relative_to(source_path) or path.match(str(source_path)):
            matches.append(source)

    for source in matches:
        if source.kind == kind:
            return source
    return matches[0] if matches else None


def _load_renderer(model: str | None, chat_template: Path | None, params: Params | None) -> Renderer:
    """Load the tokenizer of `model`, or else of the workspace's model.

    The workspace's chat template applies only to its own model. Its template arguments apply to any.
    """
    if model:
        source = ModelSource("--model", model)
    elif params:
        source = starting_model(params)
        if chat_template is None and params.model.chat_template:
            chat_template = Path(params.model.chat_template)
    else:
        raise InputError("Outside a workspace, --tokens needs --model NAME.")

    arguments = params.model.template_args if params else {}
    folder = local_path(Path.cwd(), source.name) or find_model(Path.cwd(), source, "tokenizer")
    tokenizer = load_tokenizer(folder, chat_template, arguments)
    for warning in unread_arguments(tokenizer, arguments):
        StderrNotices().warn(warning)
    return Renderer(tokenizer)
