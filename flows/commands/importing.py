"""The command `rlhf import`, which converts another tool's launch script into settings."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from rlhf_core.errors import InputError


def import_script(
    script: Annotated[
        Path, typer.Argument(help="An OpenRLHF, LLaMA-Factory or DeepSpeed-Chat script or YAML; - is standard input.")
    ],
    gpus: Annotated[int | None, typer.Option(min=1, help="GPUs over all nodes, if the script does not say.")] = None,
    command: Annotated[int | None, typer.Option(min=1, help="Which of several training commands to take.")] = None,
) -> None:
    """Turn another tool's launch command into the two settings files. The script is read, never run."""
    from rlhf_core.config.files import build_settings
    from rlhf_core.importers.files import MAX_BYTES, decode, read_text, reader_near
    from rlhf_core.importers.other_files import refuse_by_content, refuse_by_name
    from rlhf_core.importers.saving import replace_settings
    from rlhf_core.importers.summary import summarise
    from rlhf_core.importers.translation import translate

    if str(script) == "-":
        name = "standard input"
        text = decode(sys.stdin.buffer.read(MAX_BYTES + 1), name)
    else:
        name = str(script)
        refuse_by_name(script)
        text = read_text(script)
    refuse_by_content(text, name)

    origin = str(script.absolute())
    try:
        translation = translate(text, origin=origin, read=reader_near(script), gpus=gpus, command=command)
    except InputError as error:
        raise InputError(f"{name}: {error}") from None

    root = Path.cwd()
    in_workspace = (root / "dvc.yaml").exists()
    backups = replace_settings(root, build_settings(translation.changes))
    print(summarise(translation, backups, in_workspace))
