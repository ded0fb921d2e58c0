"""The stages that the user has added to `dvc.yaml`, as checks of the gate."""

import json
from contextlib import suppress
from pathlib import Path

from ...config.params import Params
from ...errors import InputError
from ...rounds.gate import Check
from ...stages.table import STAGES
from ..dvc.repository import metrics_of, require_known, stages_up_to
from ..dvc.repro import CommandFailed

#: The shell's statuses for a command that it cannot run. They say nothing about the candidate.
NOT_RUN = (126, 127)


def own_checks(root: Path, params: Params) -> list[str]:
    """Name the user's stages that a round runs: those in the settings, or all that read only its own branch."""
    candidate, named = params.rounds.candidate, params.rounds.gate.stages
    reads_from = stages_up_to(root, [])
    if named is not None:
        for name in named:
            require_known(name, list(reads_from))
            if name in STAGES:
                raise InputError(f"rounds.gate.stages is for stages of your own, and {name} is not one.")
        return list(dict.fromkeys(named))
    upstream: dict[str, set[str]] = {}
    for name, needs in reads_from.items():  # they come in running order
        upstream[name] = set(needs).union(*(upstream[need] for need in needs))
    in_round = {f"evaluate_{candidate}", *upstream[f"evaluate_{candidate}"]}
    own = [name for name in reads_from if name not in STAGES]
    return [name for name in own if candidate in upstream[name] and upstream[name] & STAGES.keys() <= in_round]


def failed_check(error: CommandFailed) -> Check:
    if error.status in NOT_RUN:
        raise InputError(f"{error} Mend the stage, and run the round again. Nothing is trained twice.")
    said = f": {error.last_line}" if error.last_line else ""
    finding = f"the stage {error.stage} exited with {error.status}{said}"
    return Check(name=error.stage, passed=False, value=error.status, finding=finding)


def finished_check(root: Path, stage: str) -> Check:
    """A stage that ran to its end passes, unless one of its JSON metrics has `"passed": false`."""
    for path in metrics_of(root, stage):
        with suppress(OSError, ValueError):
            values = json.loads((root / path).read_bytes())
            if isinstance(values, dict) and not values.get("passed", True):
                return Check(name=stage, passed=False, value=0, finding=f"the stage {stage} says no in {path}")
    return Check(name=stage, passed=True, value=0, finding=f"the stage {stage}")
