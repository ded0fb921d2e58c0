"""`rlhf feedback`."""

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
from rlhf_core.rounds.history import name_of, read_outcomes, standing
from rlhf_core.workspace.inputs.judgement_recovery import recover_judgements
from rlhf_core.workspace.inputs.judgement_snapshots import models_that_learnt_from, take_in_if_idle, why_not_refreshed
from rlhf_core.workspace.rounds.steps import CHAMPION
from rlhf_core.workspace.scaffold import find_workspace

from ..display import plain
from ..results import read_metrics
from ..terminal import Screen
from .file_input import Delimiter, Encoding, Header, MappedColumns, Sheet, StandardError, reading_options
from .options import AsJson

app = typer.Typer(help="Take in, count and withdraw people's judgements.", no_args_is_help=True)

#: Each share of `status`: its column, and its line.
SHARES = {
    "agreement": ("others", "Two people agree"),
    "reward_agreement": ("reward", "The reward agrees with people, on random pairs"),
    "reward_agreement_when_unsure": (None, "The reward agrees with people, on pairs where it was unsure"),
    "first_preferred": ("first", "The answer that was shown first wins"),
    "longer_preferred": ("longer", "The longer answer wins"),
}


def _workspace() -> Path:
    """Find the workspace, and gather the judgements that it has at hand."""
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
    """Take in pairs and single ratings. What is stored already counts once, and a bad row adds nothing."""
    root = _workspace()
    params = load_settings(root).params
    options = {key: x for key, x in reading_options(column, header, encoding, delimiter, sheet).items() if x}
    source = validate(Source, {"kind": "preference", "path": file, **options}, "The options")
    added = adding.add_file(root, source, None if labeller is None else labeller_name(labeller), StandardError())
    take_in_if_idle(root)
    print(f"Added {added['pair']:,} pairs and {added['rating']:,} ratings.")
    if added["pair"] and (reason := why_not_refreshed(root, params)):
        print(f"The pairs are not used: {reason}.")
    if added["rating"] and not params.dpo.is_unpaired:
        print("The ratings are not used until you set dpo.loss to kto.")


def _percent(found: Mapping[str, Any]) -> str:
    return f"{found['share']:.0%} of {found['of']:,}" if found["of"] else "-"


@app.command()
def status(as_json: AsJson = False) -> None:
    """Count the judgements, and show how far people agree, with each other and with the reward, and their biases."""
    root = _workspace()
    with open_index(root) as index:
        found = statistics.status(index)
    reward = read_metrics(root, ["reward"]).get("reward", {})
    held_out = reward.get("judged_held_out_pairs", 0)
    found["held_out_accuracy"] = statistics.share(reward.get("judged_accuracy", 0) * held_out, held_out)
    if as_json:
        print(json.dumps(found, indent=2))
        return
    print(
        f"{found['pairs']:,} pairs, of which {found['ties']:,} are ties and {found['both_bad']:,} both bad, "
        f"and {found['ratings']:,} ratings. {found['skipped']:,} pairs were skipped."
    )
    lines = {name: line for name, (_, line) in SHARES.items()}
    for name, line in (lines | {"held_out_accuracy": "The reward model is right on held-out judgements"}).items():
        if found[name]["of"]:
            print(
                f"{line}: {_percent(found[name])} (95% interval {{:.0%}} to {{:.0%}}).".format(*found[name]["interval"])
            )
    if found["labellers"]:
        columns = {name: title for name, (title, _) in SHARES.items() if title}
        table = Table(Column("labeller", overflow="fold"), "pairs", "ratings", *columns.values(), box=box.SIMPLE_HEAD)
        for name, own in found["labellers"].items():
            table.add_row(plain(name), f"{own['pairs']:,}", f"{own['ratings']:,}", *(_percent(own[x]) for x in columns))
        Screen().print(table)
        print("How often each agrees with others and with the reward, and prefers the first and the longer answer.")
    if found["retracted"]:
        print(f"Retracted: {', '.join(found['retracted'])}.")


@app.command()
def retract(
    labeller: Annotated[str, typer.Option(metavar="NAME", help="Whose judgements.")],
    undo: Annotated[bool, typer.Option("--undo", help="Let them count again.")] = False,
) -> None:
    """Take a labeller's judgements out of all later training, and name the models that have learnt from them."""
    root = _workspace()
    params = load_settings(root).params
    name, count = adding.retract(root, labeller, undo)
    is_idle = take_in_if_idle(root)
    if undo:
        print(f"The {count:,} judgements of {name} count again.")
        if reason := why_not_refreshed(root, params):
            print(f"Their pairs are not used: {reason}.")
        return
    print(f"The {count:,} judgements of {name} are retracted. No later training uses them.")
    if not is_idle:
        print("A run is under way, and may be learning from them. A round then trains again; repeat any other run.")
    models = models_that_learnt_from(root, name)
    print(f"These have learnt from them: {', '.join(models)}." if models else "No model has learnt from them.")
    if CHAMPION in models:
        clean = [each.number for each in read_outcomes(root) if each.promoted and name not in each.judgements]
        last = max((number for number in clean if number >= standing(root).first), default=0)
        print(f"The champion keeps what it has learnt. `rlhf rollback {last or 'sft'}` goes back to {name_of(last)}.")
