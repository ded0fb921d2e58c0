"""The Python API, which is also behind `rlhf init`, `run`, `round` and `rollback`.

Imports are inside the functions, so that `import rlhf_flows` is quick.
"""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from rlhf_core.errors import InputError
from rlhf_core.runtime.process_setup import prepare_environment


def init(folder: str | os.PathLike[str], *, blank: bool = False, settings: Mapping[str, Any] | None = None) -> Path:
    """Create a workspace, and return its path.

    It holds an example that runs as it is, unless `blank` is set. `settings` maps dotted keys to values, as in
    `{"ppo.steps": 4}`.
    """
    from rlhf_core.workspace.scaffold import create_workspace

    prepare_environment()
    root = Path(folder).resolve()
    create_workspace(root, blank, settings or {})
    return root


def run(
    workspace: str | os.PathLike[str] = ".", stages: Sequence[str] = (), *, settings: Mapping[str, Any] | None = None
) -> dict[str, dict[str, Any]]:
    """Run the pipeline up to `stages`, by default all of it, and return each stage's metrics.

    `settings` are written to the workspace's settings files first.
    """
    from rlhf_core.config.files import load_settings
    from rlhf_core.runtime import fork_server
    from rlhf_core.stages.table import STAGES
    from rlhf_core.storage.journal import is_locked
    from rlhf_core.workspace.dvc.repository import require_known
    from rlhf_core.workspace.scaffold import find_workspace, stage_names

    from .preloading import start_fork_server

    prepare_environment()
    # Mistakes are reported before the seconds that Prefect takes to start.
    root = find_workspace(Path(workspace))
    load_settings(root, settings)
    for stage in stages:
        require_known(stage, stage_names(root))

    has_new_stage = not all((root / "metrics" / f"{stage}.json").exists() for stage in stages or STAGES)
    with fork_server.shared():
        # A stage that has never finished is going to run, so its libraries can load while Prefect starts.
        if has_new_stage and not is_locked(root, "run"):
            start_fork_server()

        from .pipeline import pipeline
        from .server import prefect_server

        with prefect_server(root):
            return pipeline(str(root), list(stages), dict(settings or {}))


def run_rounds(
    workspace: str | os.PathLike[str] = ".",
    rounds: int = 1,
    *,
    settings: Mapping[str, Any] | None = None,
    new_line: bool = False,
) -> dict[str, Any]:
    """Run rounds, each of which trains a candidate and puts it to the promotion gate.

    The result has each round's outcome under `rounds` and, if they had to stop, the reason under `stopped`.
    `settings` are written to the settings files first. `new_line` starts again from the SFT model.
    """
    from rlhf_core.config.files import load_settings
    from rlhf_core.workspace.scaffold import find_workspace

    prepare_environment()
    root = find_workspace(Path(workspace))
    load_settings(root, settings)
    if rounds < 1:
        raise InputError(f"The number of rounds is {rounds}, but must be 1 or more.")

    from .rounds import dpo_round
    from .server import prefect_server

    with prefect_server(root):
        return dpo_round(str(root), rounds, dict(settings or {}), new_line)


def rollback(workspace: str | os.PathLike[str], to: int | str) -> None:
    """Make a round's model the champion. `to` is the round's number or tag, or `sft`."""
    from rlhf_core.rounds.history import parse_round
    from rlhf_core.workspace.locks import while_idle
    from rlhf_core.workspace.rounds.steps import choose_champion
    from rlhf_core.workspace.scaffold import find_workspace

    prepare_environment()
    root = find_workspace(Path(workspace))
    with while_idle(root):
        choose_champion(root, parse_round(to))
