"""Runs the user's check stages on a given candidate, though their commands name `models/dpo` or `models/ppo`.

They run in a stand-in for the workspace. It is a tree of links to the real files, in which the trained model's path
and its evaluation's lead to the candidate's. The checks write their outputs there, so no stage's result changes.
"""

import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...rounds.history import GIVEN
from ...runtime.processes import signal_if_killed
from ...storage.journal import FOLDER
from ..dvc.repository import load_stages, open_repository
from ..dvc.repro import CommandFailed

STAND_IN = f"{FOLDER}/candidate-checks"
#: A stage's smaller inputs are copied. A script may find the workspace by its own path, which would follow a link.
LARGEST_COPY = 2**20


@dataclass(frozen=True)
class _UserStage:
    """What `dvc.yaml` says of one stage. The paths are relative to the workspace."""

    commands: list[str]
    folder: Path
    inputs: list[Path]
    outputs: list[Path]


def _read_stages(root: Path, names: Sequence[str]) -> dict[str, _UserStage]:
    def inside(paths: Sequence[str]) -> list[Path]:
        return [Path(path).relative_to(root) for path in paths if Path(path).is_relative_to(root)]

    with open_repository(root) as repository:
        all_stages = load_stages(repository)
    stages = {}
    for name in names:
        stage = all_stages[name]
        commands = stage.cmd if isinstance(stage.cmd, list) else stage.cmd.splitlines()
        inputs = inside([dependency.fs_path for dependency in stage.deps])
        outputs = inside([output.fs_path for output in stage.outs])
        stages[name] = _UserStage(commands, Path(os.path.relpath(stage.wdir, root)), inputs, outputs)
    return stages


def _link_all_but(root: Path, target: Path, left_out: Collection[Path]) -> None:
    """Fill `target` with links to all in the workspace except these paths. The folders above those are real ones."""
    real_folders = {parent for path in left_out for parent in path.parents} | {Path()}
    for folder in sorted(real_folders):
        (target / folder).mkdir(parents=True, exist_ok=True)
        for child in (root / folder).glob("*"):
            path = folder / child.name
            if path not in left_out and path not in real_folders and child.name != FOLDER:
                (target / path).symlink_to(child)


class StandIn:
    """A stand-in for the workspace, in which the given candidate takes the place of the model of `trained_stage`."""

    def __init__(self, root: Path, trained_stage: str, stages: Sequence[str]) -> None:
        self.folder = root / STAND_IN
        self.stages = _read_stages(root, stages)

        patterns = ("models/{}", "metrics/evaluate_{}.json", "samples/evaluate_{}.jsonl")
        swapped = {Path(pattern.format(trained_stage)): root / pattern.format(GIVEN) for pattern in patterns}
        outputs = {path for stage in self.stages.values() for path in stage.outputs}
        inputs = {path for stage in self.stages.values() for path in stage.inputs}
        scripts = []
        for path in inputs:
            is_replaced = any(path.is_relative_to(other) for other in (*swapped, *outputs))
            if not is_replaced and (root / path).is_file() and (root / path).stat().st_size <= LARGEST_COPY:
                scripts.append(path)

        shutil.rmtree(self.folder, ignore_errors=True)
        # A stage's working folder has to be a real one, or `..` would lead out into the workspace.
        in_working_folders = [stage.folder / FOLDER for stage in self.stages.values()]
        _link_all_but(root, self.folder, {*swapped, *outputs, *scripts, *in_working_folders})
        for path, replacement in swapped.items():
            (self.folder / path).symlink_to(replacement)
        for path in scripts:
            shutil.copy2(root / path, self.folder / path)

    def run(self, name: str, show: Callable[[str], None]) -> None:
        """Run one stage's commands, and pass each line that they print to `show`. Raises `CommandFailed`."""
        for command in self.stages[name].commands:
            status, last_line = self._run_command(name, command, show)
            if status:
                error = CommandFailed(f"The stage {name} exited with {status}.")
                error.stage = name
                error.status = status
                error.last_line = last_line
                raise error

    def _run_command(self, name: str, command: str, show: Callable[[str], None]) -> tuple[int, str]:
        """Run a command in the user's shell, as DVC does. Returns its status and the last line that it printed."""
        folder = self.folder / self.stages[name].folder
        last_line = ""
        with (
            subprocess.Popen(
                [os.environ.get("SHELL") or "/bin/sh", "-c", command],
                cwd=folder,
                env={**os.environ, "PWD": str(folder), "DVC_ROOT": str(self.folder), "DVC_STAGE": name},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
                start_new_session=True,
            ) as process,
            signal_if_killed([-process.pid]),
        ):
            assert process.stdout
            try:
                for line in process.stdout:
                    show(line.rstrip())
                    last_line = line.strip() or last_line
                return process.wait(), last_line
            finally:
                if process.poll() is None:  # this process was asked to stop
                    os.killpg(process.pid, signal.SIGTERM)
