"""The commands `rlhf sweep` and `rlhf experiments`."""

import json
from pathlib import Path
from typing import Annotated

import typer

from rlhf_core.config.files import parse_assignments
from rlhf_core.errors import RunError
from rlhf_core.workspace.experiments.grid import MOST_CELLS, parse_grid
from rlhf_core.workspace.experiments.reading import list_experiments
from rlhf_core.workspace.scaffold import find_workspace

from .. import experiment_api
from ..experiment_tables import print_experiments, print_sweep
from ..terminal import Screen, escaped
from .options import AsJson

_GRID_HELP = f"A setting and its values, which are YAML. All combinations together may be {MOST_CELLS}."


def sweep(
    stage: Annotated[str, typer.Argument(metavar="STAGE", help="Each cell runs up to this, such as evaluate_ppo.")],
    grid: Annotated[list[str], typer.Option("--grid", metavar="KEY=A,B", help=_GRID_HELP)],
    assignments: Annotated[
        list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting in all cells.")
    ] = None,
    name: Annotated[str | None, typer.Option(help="The start of each experiment's name.")] = None,
    jobs: Annotated[int | None, typer.Option(min=1, help="Cells at once. By default, all that have room.")] = None,
    seed_from: Annotated[
        str | None, typer.Option(metavar="STAGE", help="In a grid over seed, the first stage that gets a cell's own.")
    ] = None,
) -> None:
    """Make one experiment for each combination of some settings. Run it again to go on after a stop."""
    root = find_workspace(Path.cwd())
    settings = parse_assignments(assignments or [])
    results = experiment_api.sweep(
        root, stage, parse_grid(grid), settings=settings, name=name, jobs=jobs, seed_from=seed_from
    )
    print_sweep(Screen(), root, results)

    failed = [result for result in results if result.error]
    if failed:
        raise RunError(f"{len(failed)} of {len(results)} cells failed. The same command runs those again.")


def experiments(
    as_json: AsJson = False,
    remove: Annotated[list[str] | None, typer.Option(metavar="NAME", help="Remove this experiment.")] = None,
    drop_unfinished: Annotated[
        bool, typer.Option("--drop-unfinished", help="Delete the failed and interrupted cells of sweeps.")
    ] = False,
) -> None:
    """List the experiments, with the settings in which they differ, or remove some."""
    root = find_workspace(Path.cwd())
    if remove:
        experiment_api.remove_experiments(root, remove)
        print(escaped(f"Removed {', '.join(remove)}. `rlhf clean` frees the space."))
    if drop_unfinished:
        from rlhf_core.workspace.cleaning import drop_unfinished_cells

        print(f"Deleted {drop_unfinished_cells(root)} unfinished cells. `rlhf clean` frees the space.")
    if remove or drop_unfinished:
        return

    if as_json:
        print(json.dumps(experiment_api.experiments(root), indent=2, default=str))
        return
    found = list_experiments(root)
    if found:
        print_experiments(Screen(), found)
    else:
        print("There are no experiments yet. `rlhf run --name NAME` and `rlhf sweep` make them.")
