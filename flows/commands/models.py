"""`rlhf report`, `lineage`, `chat` and `export`."""

import json
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from rlhf_core.errors import InputError
from rlhf_core.feedback.index import open_index
from rlhf_core.storage.lineage import ANCESTORS_FILE, RECORD_FILE, labellers_behind
from rlhf_core.workspace.model_names import FoundModel, open_model
from rlhf_core.workspace.scaffold import find_workspace

from ..display import plain
from ..exporting import require_local_folder, write_adapter, write_merged
from ..provenance import lineage_lines, model_card, trace
from .options import AsJson

Model = Annotated[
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
    labellers = labellers_behind(model.folder)
    if model.root is None or not labellers:
        return
    with open_index(model.root) as index:
        retracted = sorted(index.retracted().intersection(labellers))
    if retracted:
        warning = f"warning: This model has learnt from judgements that are now retracted: {', '.join(retracted)}."
        print(plain(warning).plain, file=sys.stderr)


def lineage(model: Model, as_json: AsJson = False) -> None:
    """Trace a model to its data hashes, settings, parents and versions."""
    with open_model(Path.cwd(), model, only=(RECORD_FILE, ANCESTORS_FILE)) as found:
        records = trace(found.folder)
        _warn_of_retractions(found)
    if as_json:
        print(json.dumps({"model": next(iter(records)), "records": records}, indent=2))
    else:
        print(plain("\n".join(lineage_lines(records)).rstrip()).plain)


def _typed_lines() -> Iterator[str]:
    while True:
        try:
            yield input("> " if sys.stdin.isatty() else "")
        except EOFError:
            return


def chat(
    model: Model,
    prompt: Annotated[str | None, typer.Option(help="Answer this and exit. Otherwise each line is a turn.")] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1, help="Longest answer.")] = 128,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.7,
    seed: Annotated[int | None, typer.Option(min=0, max=2**63, help="Makes the answers repeatable.")] = None,
) -> None:
    """Try a model. An empty line starts a new conversation, and Ctrl-D ends."""
    with open_model(Path.cwd(), model) as found:
        from rlhf_core.workers.conversation import Conversation

        conversation = Conversation(found.folder, max_new_tokens, temperature, seed)
        lines = _typed_lines() if prompt is None else [prompt]
        for line in lines:
            if line.strip():
                conversation.answer(line, lambda piece: print(plain(piece).plain, end="", flush=True))
                print()
            else:
                conversation.messages = []


def export(
    model: Model,
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A new or empty local folder.")],
    adapter: Annotated[
        bool, typer.Option("--adapter", help="Write the LoRA adapter alone, for peft and vLLM.")
    ] = False,
) -> None:
    """Write a model's merged weights, its tokenizer and a model card, to hand over."""
    require_local_folder(folder)
    folder = folder.resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} exists and is not an empty folder. Nothing is overwritten.")
    with open_model(Path.cwd(), model) as found:
        records = trace(found.folder)
        _warn_of_retractions(found)
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".partial-") as temporary:
            (staged := Path(temporary) / "model").mkdir()
            usage = write_adapter(found, staged) if adapter else write_merged(found, staged)
            (staged / "README.md").write_text(model_card(records, found.metrics, usage), encoding="utf-8")
            staged.replace(folder)
    print(f"Wrote {folder}, with its model card in README.md.")
    if adapter:
        print(usage.text)
