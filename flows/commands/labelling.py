"""`rlhf label`."""

import json
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated, Any

import typer

from rlhf_core.config.files import load_settings
from rlhf_core.errors import InputError
from rlhf_core.feedback.desk import sides_for
from rlhf_core.feedback.index import open_index
from rlhf_core.feedback.questions import Question, questions_of, unjudged
from rlhf_core.rounds.people import is_waiting
from rlhf_core.storage.journal import BusyError, workspace_lock
from rlhf_core.workspace import asking
from rlhf_core.workspace.judgements import between_runs, take_in_if_idle
from rlhf_core.workspace.scaffold import find_workspace

DEFAULT_PORT = 4300


def _open_questions(root: Path) -> list[Question]:
    with open_index(root) as index:
        return unjudged(index, list(questions_of(root).values()))


def _provide_pairs(root: Path, model: str | None, pairs: int | None) -> None:
    """Sample a batch if one is due. A round that waits for its verdict has brought its own pairs."""
    params, folder = load_settings(root).params, asking.current_model(root, model)
    if (is_waiting(root) and not (model or pairs)) or not asking.is_batch_due(root, folder, pairs):
        return
    try:
        with between_runs(root):
            print(f"Sampling pairs of answers from {folder}.", flush=True)
            asking.sample_batch(root, params, folder, pairs)
    except BusyError as error:
        if not _open_questions(root):
            raise BusyError(f"{error} Pairs can be sampled once it has ended.") from None
        print("A run is under way, so these are the pairs that were sampled before.")


def _exported(question: Question) -> dict[str, Any]:
    (first, *more), sides = question.prompt, sides_for("", question)
    prompt = first["content"] if first["role"] == "user" and not more else question.prompt
    return {"prompt": prompt, "answer_a": question.answers[sides[0]], "answer_b": question.answers[sides[1]]}


def _export(root: Path, file: Path) -> None:
    rows = [_exported(question) for question in _open_questions(root)]
    with file.open("x", encoding="utf-8") as written:
        json.dump(rows, written, ensure_ascii=False, indent=1)
    print(f"Wrote {len(rows):,} pairs to {file}. Give each a `winner`, and run `rlhf feedback add` on it.")


def _listen(host: str, port: int) -> socket.socket:
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port.") from None


def label(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 is any that is free.")] = DEFAULT_PORT,
    pairs: Annotated[int | None, typer.Option(min=1, max=100_000, help="How many; by default feedback.pairs.")] = None,
    model: Annotated[str | None, typer.Option(help="champion, ppo, dpo or sft; by default the current one.")] = None,
    host: Annotated[str, typer.Option(help="Where the page listens.")] = "127.0.0.1",
    export: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the pairs as JSON for another tool, and serve nothing.")
    ] = None,
) -> None:
    """Serve the page on which people compare the current model's answers."""
    root = find_workspace(Path.cwd())
    if export:
        if export.exists():
            raise InputError(f"{export} exists. Nothing is overwritten.")
        _provide_pairs(root, model, pairs)
        _export(root, export)
        return

    from ..labelling.server import page_token, serve

    with ExitStack() as stack:
        stack.enter_context(workspace_lock(root, asking.PAGE_LOCK, wait=1))
        listener = stack.enter_context(_listen(host, port))
        _provide_pairs(root, model, pairs)
        address = f"[{host}]" if ":" in host else socket.gethostname() if host == "0.0.0.0" else host
        url = f"http://{address}:{listener.getsockname()[1]}/?token={page_token(root)}"
        print(f"The page is at {url}\nAnyone with that address can label. Ctrl-C ends it.", flush=True)
        with suppress(KeyboardInterrupt):
            serve(root, listener)
    take_in_if_idle(root)
