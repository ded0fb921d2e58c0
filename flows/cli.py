"""The entry point of the `rlhf` command, and the table of its subcommands."""

import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from rlhf_core import __version__
from rlhf_core.errors import RlhfError
from rlhf_core.runtime import signals
from rlhf_core.runtime.process_setup import prepare_environment

from .terminal import guard_terminal

#: Where each command is defined under `commands/`, as `module:name`. It is a function, or a group of commands.
COMMANDS = {
    "init": "running:init",
    "import": "importing:import_script",
    "plan": "planning:plan",
    "check": "checking:check",
    "run": "running:run",
    "sweep": "experiments:sweep",
    "experiments": "experiments:experiments",
    "upgrade": "running:upgrade",
    "status": "inspecting:status",
    "explain": "inspecting:explain",
    "samples": "samples:samples",
    "compare": "comparing:compare",
    "round": "rounds:run_rounds",
    "rollback": "rounds:rollback",
    "label": "labelling:label",
    "feedback": "feedback:app",
    "serve": "rounds:serve",
    "host": "hosting:host",
    "clean": "rounds:clean",
    "report": "models:report",
    "lineage": "models:lineage",
    "generate": "generating:generate",
    "chat": "models:chat",
    "export": "models:export",
    "stage": "stage:stage",
    "data": "data:app",
}


def _rlhf(version: Annotated[bool, typer.Option("--version", help="Print the release.")] = False) -> None:
    """Train language models from human feedback: SFT, reward model, PPO and DPO."""
    if version:
        print(__version__)


def build_app(wanted: Sequence[str] = ()) -> typer.Typer:
    """Build the command line. If `wanted` holds a command's name, the other commands are not imported."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(invoke_without_command=True)(_rlhf)

    names = [name for name in COMMANDS if name in wanted]
    if not names:
        names = list(COMMANDS)

    for name in names:
        command = pkgutil.resolve_name(f"{__package__}.commands.{COMMANDS[name]}")
        if isinstance(command, typer.Typer):
            app.add_typer(command, name=name)
        else:
            app.command(name)(command)
    return app


def main() -> None:
    """Run the command in `sys.argv`. An expected failure ends it with one message and its exit code."""
    guard_terminal()
    prepare_environment()
    # Prefect's logs go to its server. The terminal gets the progress, and one message for a failure.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    signals.listen()

    try:
        build_app(sys.argv[1:2])()
    except RlhfError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:  # such as a full disk, or a workspace that cannot be written to
        print(f"error: {error}", file=sys.stderr)
        sys.exit(1)
