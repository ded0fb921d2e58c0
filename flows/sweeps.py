"""The flow `rlhf-sweep`: one task for each cell of a grid, each of which becomes an experiment."""

import functools
import json
import subprocess
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from prefect import flow, task
from prefect.cache_policies import NO_CACHE
from prefect.states import Completed, Failed
from prefect.task_runners import ThreadPoolTaskRunner

from rlhf_core.errors import InputError, RlhfError, RunError
from rlhf_core.runtime import fork_server
from rlhf_core.runtime.events import Event
from rlhf_core.workspace.dvc.keeper import wait_for_keeper
from rlhf_core.workspace.experiments.cell_folders import fresh_turns_folder, remove_cell
from rlhf_core.workspace.experiments.cell_process import LOG_FILE, start_cell
from rlhf_core.workspace.experiments.cells import Cell, Sweep, is_finished
from rlhf_core.workspace.experiments.reading import read_experiment
from rlhf_core.workspace.experiments.room import cells_side_by_side
from rlhf_core.workspace.experiments.saving import save_experiment, take_snapshot

from .display import LogLines, duration
from .experiment_tables import print_sweep
from .experiment_types import CellResult
from .messages import current_run, publish_tables, reporting_failures, say, warn
from .pipeline import OUTCOMES, open_workspace, upgrade_workspace
from .preloading import start_fork_server
from .run_lock import SKIPPED, Skipped, hold_workspace


class _CellReport:
    """Shows a cell's events as lines that begin with its name, and remembers how its stages ended."""

    def __init__(self, cell: Cell) -> None:
        self.cell = cell
        self.lines = {stage: LogLines(stage, self._write) for stage in cell.seeds}
        self.done_stages: list[str] = []
        self.failure = f"Its process ended early. The log is {cell.root / LOG_FILE}."
        self._stage_began = time.monotonic()

    def __call__(self, event: Event) -> None:
        stage = event["stage"]
        if event["kind"] == "stage_done":
            self.done_stages.append(stage)
            seconds = time.monotonic() - self._stage_began
            self._stage_began += seconds
            self._write(f"{stage}: {OUTCOMES[event['outcome']].format(duration(seconds))}", False)
        elif event["kind"] == "stage_failed":
            self.failure = event["message"]
        else:
            self.lines[stage](event)

    def _write(self, line: str, is_warning: bool) -> None:
        say(f"[{self.cell.name}] {line}")


class CellRunner:
    """Runs cells, each in a process of its own, and keeps each one's result. Several threads may call `run`."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self.snapshot = take_snapshot(root)
        self.turns = fresh_turns_folder(root)
        self._processes: list[subprocess.Popen[bytes]] = []
        self._is_stopped = False
        self._lock = threading.Lock()

    def run(self, cell: Cell) -> None:
        """Run a cell, and keep it as an experiment. A cell that fails keeps its folder, and raises `RunError`."""
        report = _CellReport(cell)
        self._follow(cell, report)
        if report.done_stages != list(cell.seeds):
            raise RunError(report.failure)
        save_experiment(self.root, cell.name, self.snapshot, cell.seeds, cell.root, cell.note)
        remove_cell(self.root, cell.root)

    def _follow(self, cell: Cell, report: Callable[[Event], None]) -> None:
        if self._is_stopped:
            return
        with start_cell(cell.root, self.turns, cell.seeds) as process:
            with self._lock:
                if self._is_stopped:
                    return
                self._processes.append(process)
            assert process.stdout
            for line in process.stdout:
                if line.endswith(b"\n"):  # a process that is stopped may leave half a line
                    report(json.loads(line))
        wait_for_keeper(cell.root)  # a stage that was stopped saves first

    @property
    def is_stopped(self) -> bool:
        """Whether the sweep is ending, so that a cell which ends now has not failed."""
        return self._is_stopped

    def stop(self) -> None:
        """Have the running cells save and stop, and start no more."""
        with self._lock:
            self._is_stopped = True
            for process in self._processes:
                assert process.stdin
                with suppress(OSError):
                    process.stdin.close()


@task(cache_policy=NO_CACHE, persist_result=False)
def cell_task(run: Callable[[], str | None]) -> Any:
    """Show a cell in Prefect. `run` returns why the cell failed, if it did."""
    failure = run()
    if failure:
        return Failed(message=failure, data=RunError(failure))
    return Completed()


def _run_cells(root: Path, cells: Sequence[Cell], jobs: int) -> dict[str, str]:
    """Run these cells, `jobs` at a time, and return why each of those that failed did, by its name."""
    runner = CellRunner(root)
    failures = {}

    def run(cell: Cell) -> str | None:
        try:
            runner.run(cell)
        except (RlhfError, OSError) as error:
            failures[cell.name] = str(error)
            if not runner.is_stopped:
                warn(f"{cell.name} failed: {error}")
            return str(error)
        say(f"Kept as the experiment {cell.name}.", is_done=True)
        return None

    with ThreadPoolTaskRunner[Any](max_workers=jobs) as threads:
        try:
            futures = []
            for cell in cells:
                named_task = cell_task.with_options(name="cell", task_run_name=cell.name)
                futures.append(threads.submit(named_task, {"run": functools.partial(run, cell)}))
            for future in futures:
                future.wait()
        except BaseException:
            runner.stop()
            say("Stopping. The running cells save first, and the same command goes on from there.")
            raise
    return failures


def _result_of(root: Path, cell: Cell, failures: dict[str, str]) -> CellResult:
    values = cell.combination.values
    if is_finished(root, cell):
        return CellResult(cell.name, values, read_experiment(root, cell.name).metrics)
    error = failures.get(cell.name, "It ended with an unexpected error, which Prefect's log has.")
    return CellResult(cell.name, values, {}, error, cell.root)


def _say_what_is_shared(cells: Sequence[Cell]) -> None:
    """Say which stages a grid over `seed` leaves alone."""
    seeds_by_stage = Counter(stage for stage, _ in {item for cell in cells for item in cell.seeds.items()})
    shared = [stage for stage in cells[0].seeds if seeds_by_stage[stage] == 1 and stage != "prepare"]
    if shared and max(seeds_by_stage.values()) > 1:
        say(f"These keep the workspace's seed: {', '.join(shared)}. With --seed-from sft, each seed has its own.")


def _sweep(request: Sweep, jobs: int | None) -> list[CellResult]:
    root = request.root
    upgrade_workspace(root)
    cells = request.make_cells(say)

    waiting = []
    for cell in cells:
        if is_finished(root, cell):
            say(f"{cell.name}: finished earlier", is_done=True)
            remove_cell(root, cell.root)
        else:
            waiting.append(cell)

    failures = {}
    if waiting:
        start_fork_server()
        jobs = min(jobs or cells_side_by_side(waiting[0]), len(waiting))
        say(f"{len(waiting)} of {len(cells)} cells to run, {jobs} at a time.")
        _say_what_is_shared(cells)
        failures = _run_cells(root, waiting, jobs)

    results = [_result_of(root, cell, failures) for cell in cells]
    publish_tables("sweep", lambda console: print_sweep(console, root, results))
    return results


@flow(name="rlhf-sweep", persist_result=False)
@reporting_failures
def sweep(
    workspace: str,
    stage: str,
    grid: dict[str, list[Any]],
    settings: dict[str, Any] | None = None,
    name: str | None = None,
    jobs: int | None = None,
    seed_from: str | None = None,
) -> Any:
    """Make one experiment for each combination of some settings. The workspace's own files stay as they are.

    Args:
        workspace: The workspace's folder.
        stage: Each cell runs this stage and what it needs, such as `evaluate_ppo`.
        grid: The values to try, by dotted key, such as `{"seed": [0, 1]}`.
        settings: Values for all cells, by dotted key.
        name: The start of each experiment's name.
        jobs: Cells that run at once. By default, as many as the hardware has room for.
        seed_from: The first stage that gets a cell's own seed, in a grid over `seed`.
    """
    root = open_workspace(workspace, None)
    request = Sweep(root, stage, grid, settings or {}, name, seed_from)
    request.check()
    if jobs is not None and jobs < 1:
        raise InputError(f"jobs is {jobs}, but must be 1 or more.")

    try:
        with hold_workspace(root), fork_server.shared():
            results = _sweep(request, jobs)
    except Skipped:
        return Completed(name="Skipped", message=SKIPPED)

    failed = [result.name for result in results if result.error]
    if failed and current_run().deployment_id:  # a caller finds the failures in the results
        raise RunError(f"{len(failed)} of {len(results)} cells failed: {', '.join(failed)}.")
    return results
