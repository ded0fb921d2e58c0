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
from rlhf_core.errors import InputError
from rlhf_core.feedback import adding, erasing, statistics
from rlhf_core.feedback.conversations import open_conversations
from rlhf_core.feedback.index import open_index
from rlhf_core.feedback.names import labeller_name
from rlhf_core.feedback.thumbs import why_thumbs_are_unused
from rlhf_core.workspace.inputs.judgement_recovery import recover_judgements
from rlhf_core.workspace.inputs.judgement_snapshots import (
    models_that_learnt_from,
    update_snapshots_if_idle,
    why_not_refreshed,
)
from rlhf_core.workspace.inputs.recorded_snapshots import models_that_learnt_batches
from rlhf_core.workspace.rounds.steps import CHAMPION
from rlhf_core.workspace.scaffold import find_workspace

from ..display import escaped, plain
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

#: Where a stage leaves the text of the recorded conversations that it has read.
REMAINING_COPIES = """These copies are not erased:
- A round of DPO keeps its prompts in data/rollout/pairs. The next round replaces that folder, but DVC's cache and any
  DVC remote keep each round's version for as long as its tag or an experiment points to it.
- An RL run keeps its prompts in .rlhf/samples, and its checkpoints may hold answers to them.
- Models that were exported, and clones that have pulled a round, are out of this command's reach."""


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


def _print_use(root: Path, figures: Mapping[str, Any]) -> None:
    """Print what `rlhf host --record` has gathered, if anything."""
    if "recorded" in figures:
        print(f"{figures['recorded']:,} replies of the host are recorded.")
    if "thumbs" not in figures:
        return
    thumbs = figures["thumbs"]
    print(f"Among the ratings are end users' thumbs: {thumbs['good']:,} up and {thumbs['bad']:,} down.")
    advice = why_thumbs_are_unused(load_settings(root).params)
    if advice:
        print(advice)


@app.command()
def status(as_json: AsJson = False) -> None:
    """Count the judgements, and show the labellers' biases and how far they agree with each other and the reward."""
    root = _open_workspace()
    with open_index(root) as index:
        figures = statistics.status(index)
    reward_metrics = read_metrics(root, ["reward"]).get("reward", {})
    figures["held_out_accuracy"] = statistics.held_out_accuracy(reward_metrics)
    with open_conversations(root) as conversations:
        recorded = conversations.count()
    if recorded:
        figures["recorded"] = recorded
    if as_json:
        print(json.dumps(figures, indent=2))
        return

    print(
        f"{figures['pairs']:,} pairs, of which {figures['ties']:,} are ties and {figures['both_bad']:,} both bad, "
        f"and {figures['ratings']:,} ratings. {figures['skipped']:,} pairs were skipped."
    )
    _print_use(root, figures)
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
    labeller: Annotated[str | None, typer.Option(metavar="NAME", help="Whose judgements.")] = None,
    user: Annotated[str | None, typer.Option(metavar="NAME", help="Whose recorded conversations, to erase.")] = None,
    undo: Annotated[bool, typer.Option("--undo", help="Count the labeller, or record the user, again.")] = False,
) -> None:
    """Take a labeller's judgements or a user's conversations out of all later training, and name what has learnt."""
    root = _open_workspace()
    if labeller is not None and user is None:
        _retract_labeller(root, labeller, undo)
    elif user is None or labeller is not None:
        raise InputError("Give either --labeller NAME for an annotator, or --user NAME for a user of the host.")
    elif undo:
        erasing.record_user_again(root, user)
        print(escaped(f"New conversations of {user} are recorded again. What was erased stays erased."))
    else:
        _retract_user(root, user)


def _retract_user(root: Path, user: str) -> None:
    erased = erasing.retract_user(root, user)
    if erased.replies:
        counts = f"{erased.replies:,} recorded replies and {erased.thumbs:,} thumbs"
        print(escaped(f"The {counts} of {user} are erased. No later training uses them, and no new ones are recorded."))
    else:
        print(escaped(f"Nothing of {user} is left to erase, and no new conversations are recorded."))
    if not update_snapshots_if_idle(root):
        print("A run is under way, and may be learning from them. A round then trains again; repeat any other run.")

    models = models_that_learnt_batches(root, erased.batches)
    if models:
        print(f"These have learnt from them: {', '.join(models)}.")
    else:
        print("No model has learnt from them.")
    if CHAMPION in models:
        print(f"The champion keeps what it has learnt. {rollback_advice(root, batches=erased.batches)}.")
    if erased.batches:
        print(REMAINING_COPIES)


def _retract_labeller(root: Path, labeller: str, undo: bool) -> None:
    with open_index(root) as index:
        names = index.names()
    if erasing.is_recorded_user(root, labeller) and names.resolve(labeller) not in names.stored:
        raise InputError(f"{labeller} is a user of the host, and no labeller. --user erases their conversations.")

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
