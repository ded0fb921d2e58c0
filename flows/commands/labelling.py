"""The command `rlhf label`, which serves the labelling page or exports its pairs."""

import json
import socket
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Annotated

import typer

from rlhf_core.config.files import load_settings
from rlhf_core.errors import InputError, RlhfError
from rlhf_core.feedback.index import open_index
from rlhf_core.feedback.pool import read_pool
from rlhf_core.storage.journal import BusyError, workspace_lock
from rlhf_core.workspace.inputs.judgement_snapshots import update_snapshots_if_idle
from rlhf_core.workspace.labelling import pair_sampling
from rlhf_core.workspace.labelling.pair_supply import PairSupply
from rlhf_core.workspace.locks import between_runs
from rlhf_core.workspace.scaffold import find_workspace

from ..labelling.exporting import JsonRow, judged_rows, open_rows

DEFAULT_PORT = 4300
#: Suffixes that promise another format than the JSON that `--export` writes.
OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".parquet", ".jsonl")


def _has_open_pairs(root: Path) -> bool:
    with open_index(root) as index:
        return bool(read_pool(index).missing)


def _sample_if_due(root: Path, model: str | None, pairs: int | None) -> None:
    """Sample a new batch of pairs, if the model needs one."""
    folder = pair_sampling.current_model(root, model)
    if not pair_sampling.is_batch_due(root, folder, pairs):
        return

    try:
        with between_runs(root):
            print(f"Sampling pairs of answers from {folder}.", flush=True)
            pair_sampling.sample_batch(root, load_settings(root).params, folder, pairs)
    except BusyError as error:
        raise BusyError(f"{error} Pairs can be sampled once it has ended.") from None


def _write_rows(file: Path, rows: list[JsonRow]) -> None:
    with file.open("x", encoding="utf-8") as output:
        json.dump(rows, output, ensure_ascii=False, indent=1)


def _export_open_pairs(root: Path, file: Path, model: str | None, pairs: int | None) -> None:
    pair_sampling.current_model(root, model)  # a wrong --model is an error, even if there are open pairs
    try:
        _sample_if_due(root, model, pairs)
    except RlhfError as error:
        if not _has_open_pairs(root):
            raise
        print(f"warning: {error} These are the pairs that were sampled before.")

    rows = open_rows(root)
    _write_rows(file, rows)
    print(f"Wrote {len(rows):,} pairs to {file}. Fill in each `winner`, and run `rlhf feedback add` on it.")


def _export_judged_pairs(root: Path, file: Path) -> None:
    rows = judged_rows(root)
    _write_rows(file, rows)
    print(f"Wrote {len(rows):,} judgements to {file}.")


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error.strerror}. Choose another --port.") from None


def _host_in_url(host: str) -> str:
    """Return the name under which a browser reaches a server that listens on `host`."""
    if ":" in host:
        return f"[{host}]"
    if host == "0.0.0.0":
        return socket.gethostname()
    return host


def _serve_page(root: Path, host: str, port: int, model: str | None, pairs: int | None) -> None:
    from ..labelling.guidelines import Guidelines
    from ..labelling.server import build_app, page_token, serve

    guidelines = Guidelines(root, load_settings(root).params.feedback.guidelines)
    if model or not _has_open_pairs(root):
        pair_sampling.current_model(root, model)  # raises if there is no model to sample pairs from

    with ExitStack() as stack:
        stack.enter_context(workspace_lock(root, pair_sampling.PAGE_LOCK, wait=1))
        listener = stack.enter_context(_listen(host, port))
        bound_port = listener.getsockname()[1]
        url = f"http://{_host_in_url(host)}:{bound_port}/?token={page_token(root)}"
        print(f"The page is at {url}\nAnyone with that address can label. Ctrl-C ends it.", flush=True)

        supply = PairSupply(root, model, pairs)
        with supply.running(), suppress(KeyboardInterrupt):
            serve(build_app(root, supply, guidelines), listener)
    update_snapshots_if_idle(root)


def label(
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = DEFAULT_PORT,
    pairs: Annotated[int | None, typer.Option(min=1, max=100_000, help="How many; by default feedback.pairs.")] = None,
    model: Annotated[str | None, typer.Option(help="champion, ppo, dpo or sft; by default the current one.")] = None,
    host: Annotated[str, typer.Option(help="Where the page listens.")] = "127.0.0.1",
    export: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the pairs as JSON for another tool, and serve nothing.")
    ] = None,
    judged: Annotated[
        bool, typer.Option("--judged", help="With --export: write the choices and comments, not the open pairs.")
    ] = False,
) -> None:
    """Serve the page on which people compare the current model's answers."""
    root = find_workspace(Path.cwd())
    if export and export.exists():
        raise InputError(f"{export} exists. Nothing is overwritten.")
    if export and export.suffix.lower() in OTHER_FORMATS:
        raise InputError(f"--export writes JSON, so name the file {export.with_suffix('.json')}.")

    if export and judged:
        _export_judged_pairs(root, export)
    elif export:
        _export_open_pairs(root, export, model, pairs)
    elif judged:
        raise InputError("--judged needs --export FILE.")
    else:
        _serve_page(root, host, port, model, pairs)
