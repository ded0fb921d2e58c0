"""`rlhf stage`, which is what `dvc.yaml` calls. It imports little, because it usually hands its work to a fork."""

import os
from pathlib import Path
from typing import Annotated

import psutil
import typer

from rlhf_core.runtime import fork_server


def _dvc_processes() -> list[psutil.Process]:
    """Return the shell that DVC started for this command, if it is still there, and then DVC. With no DVC, none."""
    if "DVC_STAGE" not in os.environ:
        return []
    command_pid = int(os.environ.get(fork_server.CLIENT, os.getpid()))
    parents = psutil.Process(command_pid).parents()
    parent_is_shell = "-c" in parents[0].cmdline()[:4]
    if parent_is_shell:
        return parents[:2]
    return parents[:1]


def stage(
    name: Annotated[str, typer.Argument(metavar="NAME")],
    side_job: Annotated[Path | None, typer.Option(hidden=True, help="The folder of a side job's request.")] = None,
) -> None:
    """Run one stage, whether or not it is up to date. This is what dvc.yaml calls."""
    if side_job:
        from ..side_job_run import run_requested_job

        run_requested_job(name, side_job)
        return

    dvc_processes = _dvc_processes()
    is_fork = fork_server.CLIENT in os.environ
    if dvc_processes and not is_fork:
        # All stages of one `dvc repro` share a fork server, which lives as long as that DVC does.
        dvc = dvc_processes[-1]
        os.environ.setdefault(fork_server.SERVER, f"{dvc.pid}-{dvc.create_time():.0f}")
        fork_server.run_in_fork("rlhf_flows.cli:main")

    from ..stage_run import run_stage

    run_stage(name, dvc_processes)
