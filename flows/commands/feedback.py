"""The commands `rlhf feedback add`, `status` and `retract`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.table import Column, Table

from rlhf_core.config.data import Source
from rlhf_core.config.files import load_settings, validate
from rlhf_core.feedback import adding, statistics
from rlhf_core.feedback.index import open_index
from rlhf_core.feedback.names import labeller_name
from rlhf_core.workspace.inputs.judgement_recovery import recover_judgements
from rlhf_core.workspace.inputs.judgement_snapshots import (
    models_that_learnt_from,
    update_snapshots_if_idle,
    why_not_refreshed,
)
from rlhf_core.workspace.rounds.steps import CHAMPION
from rlhf_core.workspace.scaffold import find_workspace

from ..display import plain
from ..results import read_metrics
from ..retractions import rollback_advice
from ..terminal import Screen
from .file_input import Delimiter, Encoding, Header, MappedColumns, Sheet, StderrNotices, reading_options
from .options import AsJson

app = typer.Typer(help="Add, count and retract people's judgements.", no_args_is_help=True)

#: The sentence for each share that `status` prints.
SHARE_LINES = {
    "agreement": "Two people agree",
    "reward_agreement": "The reward agrees with people, on random pairs",
    "reward_agreement_when_unsure": "The reward agrees with people, on pairs where it was unsure",
    "first_preferred": "The answer that was shown first wins",
    "longer_preferred": "The longer answer wins",
    "held_out_accuracy": "The reward model is right on held-out judgements",
}
#: The heading of each share in the tables of labellers and of tasks.
SHARE_COLUMNS = {
    "agreement": "others",
    "reward_agreement": "reward",
    "first_preferred": "first",
    "longer_preferred": "longer",
}


def _open_workspace() -> Path:
    """Find the workspace, and recover any judgements that it has locally but that are not in its log."""
    root = find_workspace(Path.cwd())
    recover_judgements(root, fetch=False)
    return root


@app.command()
def add(
    file: Annotated[str, typer.Argument(metavar="FILE", help="JSON, CSV, or Label Studio's or Argilla's export.")],
    labeller: Annotated[str | None, typer.Option(metavar="NAME", help="For rows that name nobody.")] = None,
    column: MappedColumns = None,
    header: Header = None,
    encoding: Encoding = None,
    delimiter: Delimiter = None,
    sheet: Sheet = None,
) -> None:
    """Add judged pairs and single ratings from a file. Duplicates count once, and one bad row stops the whole file."""
    root = _open_workspace()
    params = load_settings(root).params
    options = reading_options(column, header, encoding, delimiter, sheet)
    source = validate(Source, {"kind": "preference", "path": file, **options}, "The options")
    if labeller is not None:
        labeller = labeller_name(labeller)

    added = adding.add_file(root, source, labeller, StderrNotices())
    update_snapshots_if_idle(root)

    print(f"Added {added['pair']:,} pairs and {added['rating']:,} ratings.")
    if added["pair"]:
        reason = why_not_refreshed(root, params)
        if reason:
            print(f"The pairs are not used: {reason}.")
    if added["rating"] and not params.dpo.is_unpaired:
        print("The ratings are not used until you set dpo.loss to kto.")


def _format_share(share: Mapping[str, Any]) -> str:
    if not share["of"]:
        return "-"
    return f"{share['share']:.0%} of {share['of']:,}"


def _print_groups(heading: str, groups: Mapping[str, Mapping[str, Any]]) -> None:
    """Print a row of counts and shares for each labeller, or for each task."""
    table = Table(Column(heading, overflow="fold"), "pairs", "ratings", *SHARE_COLUMNS.values(), box=box.SIMPLE_HEAD)
    for group, figures in groups.items():
        shares = [_format_share(figures[name]) for name in SHARE_COLUMNS]
        table.add_row(plain(group), f"{figures['pairs']:,}", f"{figures['ratings']:,}", *shares)
    Screen().print(table)


@app.command()
def status(as_json: AsJson = False) -> None:
    """Count the judgements, and show the labellers' biases and how far they agree with each other and the reward."""
    root = _open_workspace()
    with open_index(root) as index:
        figures = statistics.status(index)
    reward_metrics = read_metrics(root, ["reward"]).get("reward", {})
    figures["held_out_accuracy"] = statistics.held_out_accuracy(reward_metrics)
    if as_json:
        print(json.dumps(figures, indent=2))
        return

    print(
        f"{figures['pairs']:,} pairs, of which {figures['ties']:,} are ties and {figures['both_bad']:,} both bad, "
        f"and {figures['ratings']:,} ratings. {figures['skipped']:,} pairs were skipped."
    )
    for name, sentence in SHARE_LINES.items():
        share = figures[name]
        if share["of"]:
            low, high = share["interval"]
            print(f"{sentence}: {_format_share(share)} (95% interval {low:.0%} to {high:.0%}).")

    if figures["labellers"]:
        _print_groups("labeller", figures["labellers"])
        print("How often each agrees with others and with the reward, and prefers the first and the longer answer.")
    if "tasks" in figures:
        _print_groups("task", figures["tasks"])
    if figures["retracted"]:
        print(f"Retracted: {', '.join(figures['retracted'])}.")


@app.command()
def retract(
    labeller: Annotated[str, typer.Option(metavar="NAME", help="Whose judgements.")],
    undo: Annotated[bool, typer.Option("--undo", help="Let them count again.")] = False,
) -> None:
    """Take a labeller's judgements out of all later training, and name the models that have learnt from them."""
    root = _open_workspace()
    params = load_settings(root).params
    name, count = adding.retract(root, labeller, undo)
    is_idle = update_snapshots_if_idle(root)

    if undo:
        print(f"The {count:,} judgements of {name} count again.")
        reason = why_not_refreshed(root, params)
        if reason:
            print(f"Their pairs are not used: {reason}.")
        return

    print(f"The {count:,} judgements of {name} are retracted. No later training uses them.")
    if not is_idle:
        print("A run is under way, and may be learning from them. A round then trains again; repeat any other run.")

    models = models_that_learnt_from(root, name)
    if models:
        print(f"These have learnt from them: {', '.join(models)}.")
    else:
        print("No model has learnt from them.")
    if CHAMPION in models:
        print(f"The champion keeps what it has learnt. {rollback_advice(root, [name])}.")
