"""The process of one stage: it takes the workspace's lock, keeps the stage's journal, and calls the supervisor."""

import os
import signal
import threading
import time
import traceback
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from rlhf_core.config.files import load_settings
from rlhf_core.config.params import Params
from rlhf_core.datasets.io.fingerprints import refresh_fingerprints
from rlhf_core.diagnostics.failures import begin_run, record_error, record_lost_driver, record_stop
from rlhf_core.errors import InputError
from rlhf_core.runtime import fork_server, signals
from rlhf_core.runtime.events import Reporter
from rlhf_core.runtime.processes import is_running
from rlhf_core.runtime.timing import PhaseClock
from rlhf_core.stage_inputs.model_locations import ModelLocations
from rlhf_core.stages.table import JOBS, SAMPLE_PAIRS
from rlhf_core.storage.journal import Journal, start_details, workspace_lock
from rlhf_core.workspace.dvc.repository import require_known
from rlhf_core.workspace.dvc.repro import PLANNED_STAGES
from rlhf_core.workspace.dvc.weight_links import share_weights
from rlhf_core.workspace.inputs.judgement_snapshots import update_snapshots
from rlhf_core.workspace.inputs.link_targets import pin_hub_models
from rlhf_core.workspace.inputs.links import refresh_links
from rlhf_core.workspace.inputs.start_link import link_start, link_start_if_found
from rlhf_core.workspace.locks import after_feedback
from rlhf_core.workspace.scaffold import find_workspace, mixed_with_example
from rlhf_core.workspace.stage_jobs import after_stage, job_of
from rlhf_core.workspace.upgrade import needs_upgrade, upgrade

from .display import Display
from .preloading import load_libraries
from .terminal import Screen, redirect_library_output
from .tracking import tracking


def run_stage(name: str, dvc_processes: list[psutil.Process]) -> None:
    """Run a stage in the current workspace, and record how it ended. DVC, if it started us, is the last process."""
    require_known(name, list(JOBS))
    root = find_workspace(Path.cwd())
    journal = Journal(root, name)
    is_under_dvc = bool(dvc_processes)
    _upgrade_first(root, is_under_dvc)

    is_forced = is_under_dvc and not {"--force", "-f"}.isdisjoint(dvc_processes[-1].cmdline())
    planned = None
    if PLANNED_STAGES in os.environ:
        planned = os.environ[PLANNED_STAGES].split(",")
    is_in_flow = planned is not None
    dvc_has_died = threading.Event()

    with ExitStack() as stack:
        if is_under_dvc and not is_in_flow and name != SAMPLE_PAIRS.name:
            # DVC has already deleted the stage's outputs, so the stage waits for the labelling page's sampling.
            with after_feedback(root):
                stack.enter_context(journal.exclusive())
        else:
            stack.enter_context(journal.exclusive())

        report = Reporter(journal.append)
        if not is_in_flow:  # a flow begins the journal, and shows its events
            begin_run(journal)
        terminal = stack.enter_context(redirect_library_output(journal.log))
        if not is_in_flow:
            report.listeners.append(stack.enter_context(Display(name, Screen(terminal))))
        stack.enter_context(fork_server.shared())
        if is_under_dvc:
            threading.Thread(target=_stop_when_dvc_dies, args=(dvc_processes, dvc_has_died), daemon=True).start()

        report.emit("start", **start_details())
        try:
            _work(journal, planned, report, is_under_dvc, is_forced)
        except Exception as error:
            with suppress(OSError):
                traceback.print_exc()
            failure = record_error(error, journal, report)
            report.emit("end", outcome="failed", exit_code=failure.exit_code, message=str(failure))
            raise failure from None
        except KeyboardInterrupt:
            if dvc_has_died.is_set() and not is_in_flow:
                record_lost_driver(journal, dvc_signal=None)
            else:
                record_stop(journal, signals.state.received)
            report.emit("end", outcome="interrupted", exit_code=1, message=f"{name} was interrupted.")
            raise
        report.emit("end", outcome="finished", exit_code=0, message="")


def _work(journal: Journal, planned: list[str] | None, report: Reporter, is_under_dvc: bool, is_forced: bool) -> None:
    root = journal.root
    name = journal.stage
    clock = PhaseClock()
    report.listeners.append(clock)
    settings = load_settings(root)
    params = settings.params

    _refresh_inputs(root, name, params, report)
    if planned is None and name in ("reward", "dpo"):  # a flow has done this before its first stage
        update_snapshots(root, params)
    share_weights(root)

    report.phase("loading libraries", 1, "steps")
    is_skipped = JOBS[name].is_skipped(params, ModelLocations(root, params))
    load_libraries(with_workers=not is_skipped)
    from rlhf_core.runner.supervisor import supervise

    report.advance()

    with tracking(root, name, settings, report):
        supervise(job_of(root, name, planned, is_under_dvc, is_forced), report)
    after_stage(root, name)
    report.note(f"Time by phase: {clock}.")


def _refresh_inputs(root: Path, name: str, params: Params, report: Reporter) -> None:
    """Bring the links, the hub commits and the data's fingerprints in line with the settings."""
    for link in refresh_links(root, params):
        report.note(f"{link} did not match the settings, and now does.")
    for line in pin_hub_models(root, params, name):
        report.note(line)
    if name == "ppo":
        link_start(root, params)
    else:
        link_start_if_found(root, params)
    if name == "prepare":
        for change in refresh_fingerprints(root, params):
            report.note(change)
        for file in mixed_with_example(root):
            report.warn(f"{file} is the example's data, and is mixed with yours. Delete it if that is not meant.")


def _stop_when_dvc_dies(dvc_processes: list[psutil.Process], dvc_has_died: threading.Event) -> None:
    """Stop the stage once DVC is gone. Nothing would record its result, or keep a second stage from starting."""
    while all(is_running(process) for process in dvc_processes):
        time.sleep(0.3)
    if not signals.state.received:  # otherwise the same signal has ended DVC
        dvc_has_died.set()
    os.kill(os.getpid(), signal.SIGTERM)


def _dvc_files(root: Path) -> list[bytes]:
    files = [root / "dvc.yaml", root / "dvc.lock"]
    return [file.read_bytes() for file in files if file.exists()]


def _upgrade_first(root: Path, is_under_dvc: bool) -> None:
    """Upgrade a workspace of an earlier release. DVC has read the old files by now, so it has to start anew."""
    if not needs_upgrade(root):
        return
    before = _dvc_files(root)
    with workspace_lock(root, "run"):
        for change in upgrade(root):
            print(f"upgrade: {change}", flush=True)
    if is_under_dvc and _dvc_files(root) != before:
        raise InputError("The workspace was of an earlier release, and is upgraded now. Run `dvc repro` again.")
