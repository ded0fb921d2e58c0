"""Runs side jobs: work on the cluster that is planned, restarted and resumed as a stage is, but is not in `dvc.yaml`.

A side job is a row in `SIDE_JOBS` of `stages/table.py`, a module with `run(context)`, and a `JobRequest`. Each run has
a folder of its own under `.rlhf/jobs`, for its settings, journal, lock and outputs. So it writes nothing that a
pipeline reads, and it may run beside one.
"""

import json
import math
import shutil
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.files import PARAMS_FILE, Settings, load_settings, write_settings
from ..errors import error_for
from ..runner.job import Job
from ..runtime.processes import signal_if_killed
from ..stage_inputs.requests import JobRequest, load_request, store_request
from ..stages.table import SIDE_JOBS
from ..storage.journal import FOLDER, BusyError, Journal, is_locked, workspace_lock
from ..storage.runs import ABANDONED_SECONDS, digest_of

JOBS_FOLDER = f"{FOLDER}/jobs"
#: Held in a job's folder by the command that has asked for the job.
_LOCK = "command"
_STANDARD_ERROR = 2


@dataclass(frozen=True)
class SideJob:
    """A side job's folder, which this process holds."""

    #: The folder that relative paths in the settings start from. It need not be a workspace.
    root: Path
    name: str
    #: The outputs appear here, under the paths that the job's row lists.
    home: Path

    def run(self, request: JobRequest, settings: Settings, inputs: Mapping[str, Any] | None = None) -> dict[str, Any]:
        """Run the job to its end, and return its metrics. `inputs` is as for `run_side_job`."""
        write_settings(self.home, settings)
        store_request(self.home, request, side_job_inputs(self.name, request, settings, inputs or {}))
        run_process(self)
        return json.loads((self.home / "metrics" / f"{self.name}.json").read_bytes())


def run_side_job(
    root: Path,
    name: str,
    request: JobRequest,
    settings: Settings | None = None,
    inputs: Mapping[str, Any] | None = None,
    outputs: Mapping[str, Path] | None = None,
) -> dict[str, Any]:
    """Run a side job, and return what it gave to `context.write_results`. Its progress goes to standard error.

    `settings` are by default those in `root`. `inputs` holds hashes of what else the result depends on, such as data.
    A job that was cut short resumes if these, the request and the settings that its row lists are the same.
    `outputs` says where to move those of the row's `outs` that are wanted.
    """
    settings = settings or load_settings(root)
    with open_side_job(root, name, side_job_inputs(name, request, settings, inputs or {})) as job:
        metrics = job.run(request, settings, inputs)
        for output, target in (outputs or {}).items():
            shutil.move(job.home / output, target)
    return metrics


@contextmanager
def open_side_job(root: Path, name: str, key: Mapping[str, Any]) -> Iterator[SideJob]:
    """Hold the folder of the job that `key` names. It is deleted after the block, unless a job has failed in it."""
    root = root.resolve()
    home = root / JOBS_FOLDER / f"{name}-{digest_of(key)[:12]}"
    home.mkdir(parents=True, exist_ok=True)
    home.touch()  # a job that is resumed is not abandoned, however long ago it stopped
    _remove_abandoned(root)

    with ExitStack() as stack:
        try:
            stack.enter_context(workspace_lock(home, _LOCK))
        except BusyError:
            raise BusyError(f"The same `rlhf {name}` is under way in another process.") from None
        Journal(home, name).wait_until_idle(math.inf)  # a job whose command was killed may still be saving

        try:
            yield SideJob(root, name, home)
        except BaseException:
            if not Journal(home, name).folder.exists():  # nothing was started, so there is no log and no progress
                _remove(home)
            raise
        _remove(home)


def is_any_running(root: Path) -> bool:
    """Return whether a side job of this workspace is under way."""
    return any(is_locked(home, _LOCK) for home in (root / JOBS_FOLDER).glob("*"))


def job_in(root: Path, name: str, home: Path) -> Job:
    """Describe the side job in this folder for the supervisor."""
    request = load_request(home)
    outputs = [*SIDE_JOBS[name].outs, f"metrics/{name}.json"]
    return Job(root, name, outputs, lambda: request.inputs, [name], request=request)


def run_process(job: SideJob) -> None:
    """Run a side job whose request is written, in a process of its own."""
    journal = Journal(job.home, job.name)
    journal.begin()
    status = run_stage_command(job.root, [job.name, "--side-job", str(job.home)], _STANDARD_ERROR)
    if status:
        raise error_for(status)(why_it_failed(journal))


def run_stage_command(root: Path, arguments: Sequence[str], stdout: int | None = None) -> int:
    """Run `rlhf stage`, which shows its own progress, and return its exit status. It stops when this process does."""
    with (
        subprocess.Popen(["rlhf", "stage", *arguments], cwd=root, stdout=stdout) as process,
        signal_if_killed([process.pid]),
    ):
        try:
            return process.wait()
        finally:
            process.terminate()  # it is still running if this process was asked to stop
            process.wait()


def why_it_failed(journal: Journal) -> str:
    """Return the message with which a job has ended, and say where its log is."""
    messages = [event["message"] for event in journal.read() if event["kind"] == "end"]
    if not messages:
        messages = [f"{journal.stage} ended with no last word, as on SIGKILL. The same command resumes it."]
    return f"{messages[-1]} The log is {journal.log}."


def side_job_inputs(name: str, request: JobRequest, settings: Settings, others: Mapping[str, Any]) -> dict[str, Any]:
    """Collect all that a job's result depends on, as JSON values."""
    values = {}
    for key in SIDE_JOBS[name].settings:
        value = settings.params.model_dump(mode="json")
        for part in key.split("."):
            value = value[part]
        values[key] = value
    return json.loads(json.dumps({"request": request.identity(), PARAMS_FILE: values, **others}))


def _remove(home: Path) -> None:
    """Delete a job's folder, and those above it that it leaves empty."""
    shutil.rmtree(home, ignore_errors=True)
    with suppress(OSError):
        home.parent.rmdir()
        home.parent.parent.rmdir()


def _remove_abandoned(root: Path) -> None:
    """Delete the folders of jobs in which nothing has been written for a long time."""
    for home in (root / JOBS_FOLDER).glob("*"):
        with suppress(OSError, BusyError):
            last_change = max(path.stat().st_mtime for path in (home, *home.rglob("*")))
            if last_change < time.time() - ABANDONED_SECONDS:
                with workspace_lock(home, _LOCK):
                    shutil.rmtree(home)
