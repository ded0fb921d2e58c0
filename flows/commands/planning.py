"""The command `rlhf plan`, which predicts a job's use of memory and disk."""

import json
from pathlib import Path
from typing import Annotated

import typer

from rlhf_core.config.files import load_settings, parse_assignments
from rlhf_core.errors import DoesNotFitError

from ..terminal import Screen
from .options import AsJson, Assignments, find_settings_folder


def plan(
    stage: Annotated[str | None, typer.Argument(metavar="[STAGE]", help="By default, all.")] = None,
    as_json: AsJson = False,
    assignments: Assignments = None,
) -> None:
    """Say whether the job fits in memory and on disk, and what to change if not. Loads no weights, writes nothing."""
    from rlhf_core.planner.plan_tables import combined_json, other_notes, plan_tables, tightest_plan

    from ..planning import plan_job

    root = find_settings_folder() or Path.cwd()
    settings = load_settings(root, parse_assignments(assignments or []))
    plans = plan_job(root, settings, stage)
    tightest = tightest_plan(plans)

    if as_json:
        print(json.dumps(combined_json(plans), indent=2))
    else:
        console = Screen()
        for table in plan_tables(plans):
            console.print(table)
        if settings.cluster.ray_address != "local" and not settings.cluster.nodes:
            print("This plan is for this machine. To plan for the Ray cluster, describe it under `nodes`.")
        # Not through rich, which would break the lines that are meant to be pasted.
        print(*other_notes(plans), tightest.explain(), sep="\n")

    if not tightest.fits:
        raise typer.Exit(DoesNotFitError.exit_code)
