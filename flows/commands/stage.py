"""`rlhf stage`, which is what `dvc.yaml` calls."""

import os
import signal
import sys
import threading
import time
import traceback
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from rlhf_core.errors import InputError
from rlhf_core.runtime import fork_server, signals
from rlhf_core.runtime.process_setup import import_quickly

if TYPE_CHECKING:
    import psutil

    from rlhf_core.runtime.events import Reporter
    from rlhf_core.storage.journal import Journal

PRELOADED = [
    *(f"rlhf_core.workers.{name}" for name in ("model", "training_state", "sampler", "classifier")),
    *("rlhf_core.runner.supervisor", "rlhf_core.workspace.dvc.repro", "rlhf_flows.cli", "rlhf_flows.tracking"),
    *("dvc.repo", "aiohttp", "tensorboard.summary"),
]


def _dvc_processes() -> list["psutil.Process"]:
    """The shell between DVC and this command, if that is still there, and DVC. With no DVC, the list is empty."""
    import psutil

    parents = psutil.Process(int(os.environ.get(fork_server.CLIENT, os.getpid()))).parents()[:2]
    if "DVC_STAGE" not in os.environ:
        return []
    return parents if "-c" in parents[0].cmdline()[:4] else parents[:1]


def _end_with(processes: list["psutil.Process"], orphaned: threading.Event) -> None:
    """Stop the stage once DVC is killed: nothing would record its result, or stop a second one."""
    from rlhf_core.runtime.processes import is_running

    while all(map(is_running, processes)):
        time.sleep(0.3)
    if not signals.state.received:  # otherwise the same signal has ended DVC
        orphaned.set()
    os.kill(os.getpid(), signal.SIGTERM)


def preload() -> None:
    """Import, in the fork server, what stages and workers need. CUDA does not survive a fork, so a GPU ends it."""
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"
    import_quickly("rlhf_core.workers.device")
    from rlhf_core.workers.device import gpu_count

    if gpu_count():
        sys.exit()
    os.environ["DS_ACCELERATOR"] = "cpu"
    for module in PRELOADED:
        import_quickly(module)


def load_libraries() -> None:
    """Import what the driver needs, while the fork server imports what the workers do."""
    from rlhf_core.planner.measure.hardware import visible_gpus

    if fork_server.is_enabled() and not visible_gpus():
        fork_server.start(f"{__name__}:preload")
    import_quickly("rlhf_core.runner.supervisor")


def _upgrade_first(root: Path, is_under_dvc: bool) -> None:
    """Upgrade a workspace of an earlier release. DVC has read the old files by now, so it has to start anew."""
    from rlhf_core.storage.journal import workspace_lock
    from rlhf_core.workspace.upgrade import needs_upgrade, upgrade

    if not needs_upgrade(root):
        return
    files = [root / "dvc.yaml", root / "dvc.lock"]
    before = [file.read_bytes() for file in files if file.exists()]
    with workspace_lock(root, "run"):
        for change in upgrade(root):
            print(f"upgrade: {change}", flush=True)
    if is_under_dvc and before != [file.read_bytes() for file in files if file.exists()]:
        raise InputError("The workspace was of an earlier release, and is upgraded now. Run `dvc repro` again.")


def _work(journal: "Journal", planned: list[str] | None, report: "Reporter", is_forced: bool) -> None:
    from rlhf_core.config.files import load_settings
    from rlhf_core.datasets.io.fingerprints import refresh_fingerprints
    from rlhf_core.runtime.timing import PhaseClock
    from rlhf_core.workspace.dvc.weight_links import share_weights
    from rlhf_core.workspace.inputs.judgement_snapshots import take_in
    from rlhf_core.workspace.inputs.link_targets import pin_hub_models
    from rlhf_core.workspace.inputs.links import refresh_links
    from rlhf_core.workspace.scaffold import mixed_with_example
    from rlhf_core.workspace.stage_jobs import after_stage, job_of

    from ..tracking import tracking

    root, name = journal.root, journal.stage
    report.listeners.append(clock := PhaseClock())
    settings = load_settings(root)
    params = settings.params
    for link in refresh_links(root, params):
        report.note(f"{link} did not match the settings, and now does.")
    for line in pin_hub_models(root, params, name):
        report.note(line)
    if name == "prepare":
        for change in refresh_fingerprints(root, params.data):
            report.note(change)
        for file in mixed_with_example(root):
            report.warn(f"{file} is the example's data, and is mixed with yours. Delete it if that is not meant.")
    if planned is None and name in ("reward", "dpo"):  # a flow has done this before its first stage
        take_in(root, params)
    share_weights(root)
    report.phase("loading libraries", 1, "steps")
    load_libraries()

    from rlhf_core.runner.supervisor import supervise

    report.advance()
    with tracking(root, name, settings, report):
        supervise(job_of(root, name, planned, "DVC_STAGE" in os.environ, is_forced), report)
    after_stage(root, name)
    report.note(f"Time by phase: {clock}.")


def stage(name: Annotated[str, typer.Argument(metavar="NAME")]) -> None:
    """Run one stage, whether or not it is up to date. This is what dvc.yaml calls."""
    dvc = _dvc_processes()
    if dvc and fork_server.CLIENT not in os.environ:  # all stages of one `dvc repro` share a fork server
        os.environ.setdefault(fork_server.SERVER, f"{dvc[-1].pid}-{dvc[-1].create_time():.0f}")
        fork_server.run_in_fork("rlhf_flows.cli:main")

    from rlhf_core.diagnostics.failures import begin_run, record_error, record_lost_driver, record_stop
    from rlhf_core.runtime.events import Reporter
    from rlhf_core.stages.table import JOBS, SAMPLE_PAIRS
    from rlhf_core.storage.journal import Journal, start_details
    from rlhf_core.workspace.dvc.repository import require_known
    from rlhf_core.workspace.dvc.repro import PLANNED_STAGES
    from rlhf_core.workspace.locks import after_feedback
    from rlhf_core.workspace.scaffold import find_workspace

    from ..display import Display
    from ..terminal import Screen, noise_to

    require_known(name, list(JOBS))
    journal = Journal(find_workspace(Path.cwd()), name)
    _upgrade_first(journal.root, is_under_dvc=bool(dvc))
    is_forced = bool(dvc) and not {"--force", "-f"}.isdisjoint(dvc[-1].cmdline())
    planned = os.environ[PLANNED_STAGES].split(",") if PLANNED_STAGES in os.environ else None
    orphaned = threading.Event()
    with ExitStack() as stack:
        # DVC has already deleted the stage's outputs, so it waits for the labelling page's sampling.
        with after_feedback(journal.root) if dvc and planned is None and name != SAMPLE_PAIRS.name else nullcontext():
            stack.enter_context(journal.exclusive())
        report = Reporter(journal.append)
        if planned is None:  # otherwise the flow has begun the journal, and shows it
            begin_run(journal)
        terminal = stack.enter_context(noise_to(journal.log))
        if planned is None:
            report.listeners.append(stack.enter_context(Display(name, Screen(terminal))))
        stack.enter_context(fork_server.shared())
        if dvc:
            threading.Thread(target=_end_with, args=(dvc, orphaned), daemon=True).start()
        report.emit("start", **start_details())
        try:
            _work(journal, planned, report, is_forced)
        except Exception as error:
            with suppress(OSError):
                traceback.print_exc()
            failure = record_error(error, journal, report)
            report.emit("end", outcome="failed", exit_code=failure.exit_code, message=str(failure))
            raise failure from None
        except KeyboardInterrupt:
            if orphaned.is_set() and planned is None:
                record_lost_driver(journal, dvc_signal=None)
            else:
                record_stop(journal, signals.state.received)
            report.emit("end", outcome="interrupted", exit_code=1, message=f"{name} was interrupted.")
            raise
        report.emit("end", outcome="finished", exit_code=0, message="")
