"""The process that runs one cell of a sweep, stage by stage, and the handle on it.

Cells that come to a stage with the same inputs take turns. The first runs it, and DVC restores it for the others.
The process writes its stages' events to its output, as JSON lines. It ends as soon as its input closes, and the
keeper of its stage takes that as a request to save and stop.
"""

import json
import math
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from ...config.files import update_settings
from ...errors import RlhfError, RunError
from ...runtime.events import Event
from ...storage.journal import FOLDER, Journal, workspace_lock
from ...storage.runs import digest_of
from ..dvc.input_hashes import input_hashes
from ..dvc.repro import reproduce

#: In a cell's workspace: what its process prints, other than events.
LOG_FILE = f"{FOLDER}/cell.log"


def _run_stage(root: Path, turns: Path, stage: str, planned: list[str], emit: Callable[[Event], None]) -> str:
    """Run a stage once no other cell runs it on the same inputs. If it has failed for that cell, it fails here too."""
    key = digest_of({stage: input_hashes(root, stage)})
    failure_file = turns / f"{key}.failed"
    with workspace_lock(turns, key, wait=math.inf):
        if failure_file.exists():
            raise RunError(failure_file.read_text(encoding="utf-8"))
        try:
            return reproduce(root, stage, planned, lambda event: emit(event | {"stage": stage}))
        except RunError as error:
            # Before its launch a stage also checks the later ones, which may differ between the cells.
            if any(event["kind"] == "plan" for event in Journal(root, stage).read()):
                failure_file.write_text(f"It shares {stage} with a cell where that failed: {error}", encoding="utf-8")
            raise


def run_cell(root: Path, turns: Path, seeds: Mapping[str, int], emit: Callable[[Event], None]) -> None:
    """Run these stages, each with its seed. The cells of a sweep share the folder `turns`."""
    stages = list(seeds)
    for position, stage in enumerate(stages):
        update_settings(root, {"seed": seeds[stage]})
        try:
            outcome = _run_stage(root, turns, stage, stages[position:], emit)
        except (RlhfError, OSError) as error:
            emit({"kind": "stage_failed", "stage": stage, "message": str(error)})
            return
        emit({"kind": "stage_done", "stage": stage, "outcome": outcome})


@contextmanager
def start_cell(root: Path, turns: Path, seeds: Mapping[str, int]) -> Iterator[subprocess.Popen[bytes]]:
    """Start a cell's process. Closing its input stops it."""
    command = [sys.executable, "-P", "-m", __name__, str(turns), json.dumps(seeds)]
    with (
        (root / LOG_FILE).open("wb") as log,
        subprocess.Popen(
            command,
            cwd=root,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        ) as process,
    ):
        yield process


def _end_when_input_closes() -> None:
    os.read(sys.stdin.fileno(), 1)  # the sweep writes nothing, and the pipe closes however it ends
    os._exit(1)


def main() -> None:
    """Run the cell in the working folder."""
    threading.Thread(target=_end_when_input_closes, daemon=True).start()
    with os.fdopen(os.dup(sys.stdout.fileno()), "w", encoding="utf-8") as events:
        os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that nothing else is printed among the events

        def emit(event: Event) -> None:
            print(json.dumps(event), file=events, flush=True)

        run_cell(Path.cwd(), Path(sys.argv[1]), json.loads(sys.argv[2]), emit)


if __name__ == "__main__":
    main()
