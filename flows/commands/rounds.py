"""The commands that run rounds and look after them: `rlhf round`, `rollback`, `serve` and `clean`."""

import re
from pathlib import Path
from typing import Annotated

import typer

from rlhf_core.config.files import load_settings, parse_assignments
from rlhf_core.errors import InputError
from rlhf_core.rounds.history import name_of, parse_round
from rlhf_core.workspace import cleaning
from rlhf_core.workspace.locks import while_idle
from rlhf_core.workspace.scaffold import find_workspace
from rlhf_core.workspace.upgrade import upgrade

from .. import api
from ..results import print_rounds
from ..terminal import Screen
from .options import Assignments


def run_rounds(
    rounds: Annotated[int, typer.Option(metavar="N", help="How many to run.")] = 1,
    new_line: Annotated[bool, typer.Option("--new-line", help="Start again from the SFT model.")] = False,
    candidate: Annotated[
        str | None, typer.Option(metavar="MODEL", help="Put this model to the gate as it is, and train nothing.")
    ] = None,
    assignments: Assignments = None,
) -> None:
    """Run rounds of iterative DPO now. Each is committed and tagged, whether or not it is promoted."""
    root = find_workspace(Path.cwd())
    changes = parse_assignments(assignments or [])
    api.run_rounds(root, rounds, settings=changes, new_line=new_line, candidate=candidate)
    print_rounds(Screen(), root)


def rollback(to: Annotated[str, typer.Argument(metavar="ROUND", help="A number, a tag, or sft.")]) -> None:
    """Make a round's model the champion. The next round starts from it."""
    api.rollback(Path.cwd(), to)
    print(f"The champion, in models/champion, is now {name_of(parse_round(to))}.")


def serve(
    cron: Annotated[str | None, typer.Option(metavar="EXPR", help="Run a round at these times, in UTC.")] = None,
    interval: Annotated[float | None, typer.Option(metavar="SECONDS", help="Run a round this often.")] = None,
    no_schedule: Annotated[bool, typer.Option("--no-schedule", help="Remove the stored schedule.")] = False,
    name: Annotated[str, typer.Option(help="The deployments' name.")] = "default",
    host: Annotated[str, typer.Option(help="Where the Prefect server listens, if this starts one.")] = "127.0.0.1",
    port: Annotated[
        int | None, typer.Option(min=0, max=65535, help="By default 4200, or any if that is taken.")
    ] = None,
) -> None:
    """Serve the deployments rlhf-pipeline and dpo-round, on your Prefect server or on one that this starts."""
    root = find_workspace(Path.cwd())
    load_settings(root)  # a mistake in them is reported before Prefect is imported
    if not re.fullmatch(r"[\w-]+", name):
        raise InputError(f"--name is {name!r}, but may hold only letters, digits, - and _.")

    from .. import serving
    from ..deployments import parse_schedule

    schedules = parse_schedule(cron, interval, no_schedule)
    serving.serve(root, name, schedules, host, port)


def _free_old_rounds(root: Path) -> None:
    """Remove from DVC's cache the earlier rounds that the remote holds, or say why they stay."""
    try:
        freed_bytes = cleaning.free_old_rounds(root)
    except InputError as error:
        print(f"Earlier rounds stay in the cache: {error}")
        return
    if freed_bytes:
        print(f"Removed {freed_bytes:,} bytes of earlier rounds. `rlhf rollback` fetches them from the remote.")


def clean(
    remote: Annotated[bool, typer.Option("--remote", help="Clean the DVC remote too. Fetch all tags first.")] = False,
    keep_rounds: Annotated[bool, typer.Option("--keep-rounds", help="Keep old rounds that the remote holds.")] = False,
    others: Annotated[
        bool, typer.Option("--others", help="Delete all that other workspaces have in the store.")
    ] = False,
) -> None:
    """Delete abandoned checkpoints, and data that neither the workspace, a branch nor a tagged round needs."""
    root = find_workspace(Path.cwd())
    with while_idle(root):  # the checkpoints of an earlier release would not be recognised
        changes = upgrade(root)
    for change in changes:
        print(f"upgrade: {change}")

    # After an upgrade, the user may still want the old settings back, and with them their checkpoints.
    cleaned = cleaning.clean(root, remote, others, spares_runs=bool(changes))
    mib = cleaned.cache_bytes / 2**20
    print(f"Removed {cleaned.folders} folders from the store, and {mib:,.1f} MiB from DVC's cache.")
    if cleaned.folders_of_others:
        print(f"{cleaned.folders_of_others} folders there are of other workspaces. If those are gone, add --others.")

    if not keep_rounds:
        _free_old_rounds(root)
    if remote:
        print("The remote now holds only what this workspace, its branches and its tags need.")
