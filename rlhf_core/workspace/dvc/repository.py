"""What DVC knows of the stages. Nothing here takes DVC's lock, so it all works while a stage runs."""

import difflib
import json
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


def _stages(repository: Any) -> dict[str, Any]:
    return {stage.name: stage for stage in repository.stage.load_file(str(Path(repository.root_dir) / "dvc.yaml"))}


def require_known(name: str, known: Sequence[str]) -> None:
    if name not in known:
        nearest = difflib.get_close_matches(name, known, n=1, cutoff=0)[0]
        raise InputError(f"There is no stage {name}. Did you mean {nearest}? The stages are {', '.join(known)}.")


def stages_up_to(root: Path, targets: Sequence[str]) -> dict[str, list[str]]:
    """Map the targets and all stages that they need, in running order, to the stages that each reads from."""
    from dvc.repo.graph import build_graph

    with open_repository(root) as repository:
        stages = _stages(repository)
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


def outputs_of(root: Path, name: str) -> list[str]:
    with open_repository(root) as repository:
        return [output.def_path for output in _stages(repository)[name].outs]


def metrics_of(root: Path, name: str) -> list[str]:
    with open_repository(root) as repository:
        return [os.path.relpath(output.fs_path, root) for output in _stages(repository)[name].outs if output.metric]


def input_hashes(root: Path, name: str) -> dict[str, Any]:
    """DVC's hash of each thing that the stage depends on, as it is now. For a settings file, the values."""
    with open_repository(root) as repository:
        hashes = {}
        for dependency in _stages(repository)[name].deps:
            if not dependency.exists:
                raise InputError(f"{name} needs {dependency.def_path}, which is missing. `rlhf run {name}` makes it.")
            hashes[dependency.def_path] = json.loads(json.dumps(dependency.get_hash().value, sort_keys=True))
        return hashes


def freshness(root: Path) -> dict[str, str]:
    """Return each stage's state: `done`, `stale` (inputs or outputs have changed) or `pending` (it never finished)."""
    states = {}
    with open_repository(root) as repository:
        for name, stage in _stages(repository).items():
            if not all(output.hash_info for output in stage.outs):
                states[name] = "pending"
            else:
                has_changed = stage.cmd_changed or any(path.status() for path in (*stage.deps, *stage.outs))
                states[name] = "stale" if has_changed else "done"
    return states


def locked_outputs(root: Path, stage: str) -> dict[str, dict[str, Any]]:
    """What `dvc.lock` holds of each of the stage's outputs, by path."""
    locked = read_yaml(root / "dvc.lock").get("stages", {}) if (root / "dvc.lock").exists() else {}
    return {output.pop("path"): dict(output) for output in locked.get(stage, {}).get("outs", [])}
