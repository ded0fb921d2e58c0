"""The commands `rlhf init`, `run` and `upgrade`."""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from rlhf_core.config.files import parse_assignments
from rlhf_core.workspace import upgrade as upgrading
from rlhf_core.workspace.locks import while_idle
from rlhf_core.workspace.recipes import describe_recipe
from rlhf_core.workspace.scaffold import find_workspace

from .. import api
from ..results import print_results
from ..terminal import Screen
from .options import Assignments


def init(
    folder: Annotated[Path, typer.Argument(metavar="DIR")],
    blank: Annotated[bool, typer.Option("--blank", help="No example data, and settings for real models.")] = False,
    recipe: Annotated[str | None, typer.Option(metavar="NAME", help="Start from a recipe, such as mix.")] = None,
    assignments: Assignments = None,
) -> None:
    """Make a workspace: git, DVC, the settings files and an example that runs as it is."""
    changes = parse_assignments(assignments or [])
    root = api.init(folder, blank=blank, recipe=recipe, settings=changes)

    print(f"Made the workspace {root}.")
    if recipe:
        print(describe_recipe(recipe))
        print(f"Start with: cd {shlex.quote(str(folder))}")
        return
    if (root / "data/raw/README.md").exists():
        print("It holds the example. To use your own data, replace the files under data/raw.")
    else:
        print("Your data goes into data/raw/sft, preference or prompts, and your model's name in params.yaml.")
    print(f"Run it with: cd {shlex.quote(str(folder))} && rlhf run")


def run(
    stages: Annotated[list[str] | None, typer.Argument(metavar="[STAGE]...", help="By default, all.")] = None,
    assignments: Assignments = None,
    name: Annotated[str | None, typer.Option(help="Keep the result as an experiment of this name.")] = None,
) -> None:
    """Run the pipeline up to these stages. Stages that are up to date are skipped."""
    root = find_workspace(Path.cwd())
    changes = parse_assignments(assignments or [])
    metrics = api.run(root, stages or [], settings=changes, name=name)
    print_results(Screen(), root, metrics)


def upgrade(check: Annotated[bool, typer.Option("--check", help="Only say what would change.")] = False) -> None:
    """Upgrade the workspace to this release, and name the stages that have to run again."""
    root = find_workspace(Path.cwd())
    if check:
        changes = upgrading.check_upgrade(root)
    else:
        with while_idle(root):
            changes = upgrading.upgrade(root)

    if not changes:
        print("The workspace is up to date.")
        return

    if check:
        print("`rlhf upgrade` would make these changes:")
    else:
        print("Upgraded the workspace. Nothing is committed.")
    for change in changes:
        print(f"  {change}")
