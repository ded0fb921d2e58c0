"""Turns the stages that the user has added to `dvc.yaml` into checks of the promotion gate."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...config.params import Params
from ...errors import InputError
from ...rounds.gate import Check
from ...stages.table import STAGES
from ..dvc.repository import metrics_of, require_known, stages_up_to
from ..dvc.repro import CommandFailed

#: The shell's statuses for a command that it cannot run. They say nothing about the candidate.
NOT_RUN = (126, 127)


def _upstream_stages(reads_from: Mapping[str, Sequence[str]]) -> dict[str, set[str]]:
    """Map each stage to all stages that it depends on, directly or not. `reads_from` is in running order."""
    upstream: dict[str, set[str]] = {}
    for name, direct_sources in reads_from.items():
        upstream[name] = set(direct_sources)
        for source in direct_sources:
            upstream[name] |= upstream[source]
    return upstream


def user_check_stages(root: Path, params: Params) -> list[str]:
    """List the user's stages that a round runs as checks.

    They are those in `rounds.gate.stages`. By default they are all that depend on the candidate, and on no built-in
    stage that the round does not run anyway.
    """
    reads_from = stages_up_to(root, [])

    named = params.rounds.gate.stages
    if named is not None:
        for name in named:
            require_known(name, list(reads_from))
            if name in STAGES:
                raise InputError(f"rounds.gate.stages is for stages of your own, and {name} is not one.")
        return list(dict.fromkeys(named))

    candidate = params.rounds.candidate
    evaluation = f"evaluate_{candidate}"
    upstream = _upstream_stages(reads_from)
    run_by_round = {evaluation, *upstream[evaluation]}

    checks = []
    for name in reads_from:
        if name in STAGES:
            continue
        built_in_upstream = upstream[name].intersection(STAGES)
        if candidate in built_in_upstream and built_in_upstream <= run_by_round:
            checks.append(name)
    return checks


def stages_that_read(root: Path, stage: str) -> set[str]:
    """Return the user's stages that depend on this one, directly or not."""
    upstream = _upstream_stages(stages_up_to(root, []))
    return {name for name, sources in upstream.items() if stage in sources and name not in STAGES}


def failed_check(error: CommandFailed) -> Check:
    """Return the failed check for a stage whose command exited with an error. Raises if it could not even start."""
    if error.status in NOT_RUN:
        raise InputError(f"{error} Mend the stage, and run the round again. Nothing is trained twice.")

    finding = f"the stage {error.stage} exited with {error.status}"
    if error.last_line:
        finding += f": {error.last_line}"
    return Check(name=error.stage, passed=False, value=error.status, finding=finding)


def _reports_failure(metrics_file: Path) -> bool:
    """Return whether a file of metrics has `"passed": false`. One that is missing or not JSON does not."""
    try:
        metrics = json.loads(metrics_file.read_bytes())
    except (OSError, ValueError):
        return False
    return isinstance(metrics, dict) and not metrics.get("passed", True)


def finished_check(root: Path, stage: str, folder: Path) -> Check:
    """Return the check for a stage that ran to its end. It passes unless a file of metrics has `"passed": false`.

    `folder` is where it ran: the workspace, or a stand-in for that.
    """
    for path in metrics_of(root, stage):
        if _reports_failure(folder / path):
            return Check(name=stage, passed=False, value=0, finding=f"the stage {stage} says no in {path}")
    return Check(name=stage, passed=True, value=0, finding=f"the stage {stage}")
