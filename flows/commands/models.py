"""The commands about trained models: `rlhf report`, `lineage`, `chat` and `export`."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from rlhf_core.errors import InputError
from rlhf_core.feedback.conversations import open_conversations
from rlhf_core.feedback.index import open_index
from rlhf_core.runtime.process_setup import scratch_folder
from rlhf_core.storage.lineage import ANCESTORS_FILE, RECORD_FILE, judgements_by_labeller, recorded_batches
from rlhf_core.workspace.model_names import FoundModel, open_model
from rlhf_core.workspace.scaffold import find_workspace

from ..exporting import require_local_folder, write_adapter, write_merged
from ..provenance import lineage_lines, model_card, read_lineage
from ..terminal import escaped
from .options import AsJson

ModelName = Annotated[
    str,
    typer.Argument(metavar="MODEL", help="sft, reward, ppo, dpo, champion, a round such as round-0002, or a folder."),
]


def report(
    output: Annotated[Path | None, typer.Option("--output", "-o", help="By default report.html.")] = None,
) -> None:
    """Write one self-contained HTML page: results, rounds, curves, answers and memory."""
    from ..report.page import render

    root = find_workspace(Path.cwd())
    path = output or root / "report.html"
    page = render(root)
    try:
        path.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise InputError(f"Cannot write {path}: {error.strerror}.") from None
    print(f"Wrote {path}")


def _warn_of_retractions(model: FoundModel) -> None:
    """Warn if a model has learnt from labellers, or from users of the host, who are now retracted."""
    if model.root is None:
        return
    with open_conversations(model.root) as conversations:
        if conversations.retracted_batches() & recorded_batches(model.folder):
            print("warning: This model has learnt from conversations that are now retracted.", file=sys.stderr)

    labellers = judgements_by_labeller(model.folder)
    if not labellers:
        return

    with open_index(model.root) as index:
        retracted = sorted(index.retracted().intersection(labellers))
    if retracted:
        warning = f"warning: This model has learnt from judgements that are now retracted: {', '.join(retracted)}."
        print(escaped(warning), file=sys.stderr)


def lineage(model: ModelName, as_json: AsJson = False) -> None:
    """Trace a model to its data hashes, settings, parents and versions."""
    with open_model(Path.cwd(), model, only=(RECORD_FILE, ANCESTORS_FILE)) as opened:
        records = read_lineage(opened.folder)
        _warn_of_retractions(opened)

    if as_json:
        model_id = next(iter(records))
        print(json.dumps({"model": model_id, "records": records}, indent=2))
    else:
        text = "\n".join(lineage_lines(records)).rstrip()
        print(escaped(text))


def _typed_lines() -> Iterator[str]:
    """Yield the lines of standard input, with a prompt before each on a terminal."""
    while True:
        try:
            yield input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return


def _print_piece(piece: str) -> None:
    print(escaped(piece), end="", flush=True)


def chat(
    model: ModelName,
    prompt: Annotated[str | None, typer.Option(help="Answer this and exit. Otherwise each line is a turn.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Longest answer.")] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.7,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63, help="Makes the answers repeatable.")] = None,
) -> None:
    """Chat with a model. An empty line starts a new conversation, and Ctrl-D ends."""
    with open_model(Path.cwd(), model) as opened:
        from rlhf_core.workers.conversation import Conversation

        conversation = Conversation(opened.folder, max_new_tokens, temperature, seed)
        lines = _typed_lines() if prompt is None else [prompt]
        for line in lines:
            if line.strip():
                conversation.answer(line, _print_piece)
                print()
            else:
                conversation.messages = []


def _export_to_folder(model: str, folder: Path, adapter: bool) -> None:
    require_local_folder(folder)
    folder = folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Nothing is overwritten.")

    with open_model(Path.cwd(), model) as opened:
        records = read_lineage(opened.folder)
        _warn_of_retractions(opened)

        # The files are written beside the folder and then moved, so that it appears whole or not at all.
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as temporary:
            staged = Path(temporary) / "model"
            staged.mkdir()
            write_weights = write_adapter if adapter else write_merged
            usage = write_weights(opened, staged)
            card = model_card(records, opened.metrics, usage)
            (staged / "README.md").write_text(card, encoding="utf-8")
            staged.replace(folder)

    print(f"Wrote {folder}, with its model card in README.md.")
    if adapter:
        print(usage.text)


def _export_to_hub(model: str, url: str, adapter: bool, public: bool, overwrite: bool) -> None:
    from ..hub.contents import stage_contents
    from ..hub.repository import Repository

    repository = Repository(url, public)
    with open_model(Path.cwd(), model) as opened, tempfile.TemporaryDirectory(dir=scratch_folder()) as staging:
        contents = stage_contents(opened, adapter, repository.card_fields, Path(staging))
        _warn_of_retractions(opened)
        if contents.left_out:
            print(escaped(f"These files stay on this machine: {', '.join(contents.left_out)}."))
        repository.upload(contents.files, f"Upload the model {contents.model_id}", overwrite)

    visibility = "public" if public else "private"
    print(f"The model and its card are in the {visibility} repository {repository.page}")
    if adapter:
        print(contents.usage.text)


def export(
    model: ModelName,
    target: Annotated[
        str, typer.Argument(metavar="TARGET", help="A new or empty local folder, or hf://ORG/NAME on the hub.")
    ],
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Export the LoRA adapter alone, for peft and vLLM.")
    ] = False,
    public: Annotated[
        bool, typer.Option("--public", help="Upload to a public repository. By default it is private.")
    ] = False,
    overwrite: Annotated[bool, typer.Option("--overwrite", help="Replace the model that the repository has.")] = False,
) -> None:
    """Write a model's merged weights, its tokenizer and a model card into a folder, or upload them to the hub."""
    if target.lower().startswith("hf://"):
        _export_to_hub(model, target, adapter, public, overwrite)
    elif public or overwrite:
        raise InputError("--public and --overwrite apply only to a TARGET on the hub, which is named as hf://ORG/NAME.")
    else:
        _export_to_folder(model, Path(target), adapter)
