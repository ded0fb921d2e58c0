"""The options that several commands take, and the search for the settings files that `--set` overrides."""

from pathlib import Path
from typing import Annotated

import typer

from rlhf_core.config.files import PARAMS_FILE

Assignments = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. The value is YAML.")
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def find_settings_folder(start: Path | None = None) -> Path | None:
    """Return the nearest folder that has a `params.yaml`, from `start` or here upwards. It need not be a workspace."""
    here = start or Path.cwd()
    for folder in (here, *here.parents):
        if (folder / PARAMS_FILE).is_file():
            return folder
    return None
