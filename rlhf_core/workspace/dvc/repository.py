"""What DVC knows of the stages. Nothing here takes DVC's lock, so it all works while a stage runs."""

import difflib
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

from ...config.yaml_files import read_yaml
from ...errors import InputError, first_line


@contextmanager
def open_repository(root: Path) -> Iterator[Any]:
    """Open the workspace as a DVC repository. DVC's errors inside the block become `InputError`s."""
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    logging.getLogger("dvc").setLevel(logging.CRITICAL)
    try:
        # Some of DVC's calls go by the working folder, whichever repository they are made on.
        with chdir(root), Repo(str(root), _wait_for_lock=True) as repository:
            yield repository
    except DvcException as error:
        raise InputError(f"DVC failed in the workspace: {' '.join(str(error).split())}") from None
    except FileNotFoundError as error:
        raise InputError(f"An input is missing ({first_line(error)}).") from None


def load_stages(repository: Any) -> dict[str, Any]:
    """Return DVC's object for each stage of `dvc.yaml`, by name."""
    stages = repository.stage.load_file(str(Path(repository.root_dir) / "dvc.yaml"))
    return {stage.name: stage for stage in stages}


def require_known(name: str, known: Sequence[str]) -> None:
    """Refuse a name that is no stage's, and suggest the nearest one."""
    if name not in known:
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
        raise InputError(f"There is no stage {name}. Did you mean {nearest}? The stages are {', '.join(known)}.")


def stages_up_to(root: Path, targets: Sequence[str]) -> dict[str, list[str]]:
    """Return the targets and all stages that they need, in running order, each with the stages that it reads from."""
    from dvc.repo.graph import build_graph

    with open_repository(root) as repository:
        stages = load_stages(repository)
        graph = build_graph(list(stages.values()))
    ordered: dict[str, list[str]] = {}

    def visit(name: str) -> None:
        needs = [other for other, stage in stages.items() if graph.has_edge(stages[name], stage)]
        for need in needs:
            visit(need)
        ordered.setdefault(name, needs)

    for name in targets or stages:
        require_known(name, list(stages))
        visit(name)
    return ordered


def metrics_of(root: Path, name: str) -> list[str]:
    """Return the paths of a stage's metrics files."""
    with open_repository(root) as repository:
        outputs = load_stages(repository)[name].outs
        return [os.path.relpath(output.fs_path, root) for output in outputs if output.metric]


def _state_of(stage: Any) -> str:
    if not all(output.hash_info for output in stage.outs):
        return "pending"
    if stage.cmd_changed or any(path.status() for path in (*stage.deps, *stage.outs)):
        return "stale"
    return "done"


def freshness(root: Path) -> dict[str, str]:
    """Return each stage's state: `done`, `stale` (inputs or outputs have changed) or `pending` (it never finished)."""
    with open_repository(root) as repository:
        return {name: _state_of(stage) for name, stage in load_stages(repository).items()}


def locked_outputs(root: Path, stage: str) -> dict[str, dict[str, Any]]:
    """Return what `dvc.lock` holds of each of the stage's outputs, by path."""
    lock = root / "dvc.lock"
    if not lock.exists():
        return {}
    record = read_yaml(lock).get("stages", {}).get(stage, {})
    outputs = {}
    for output in record.get("outs", []):
        outputs[output["path"]] = {key: value for key, value in output.items() if key != "path"}
    return outputs
