"""The keeper: a small process that has DVC run one stage on a flow's behalf, and sees it to its end.

Prefect kills a cancelled flow after 30 seconds, and a save may take longer. So the flow only asks for a stop. The
keeper gives the stage its time to save, ends what is left of it, and puts the earlier outputs back. It has a session
of its own, and takes the death of the flow as a request to stop.
"""

import math
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from ...runtime import signals
from ...runtime.processes import descendants, end_processes, is_running, signal_if_killed
from ...storage.journal import Journal, is_locked, workspace_lock

#: Time for a stage to stop its workers.
GRACE_SECONDS = 20
POLL_SECONDS = 0.05
#: Held for as long as a keeper lives.
LOCK = "keeper"


@contextmanager
def start_keeper(journal: Journal, grace: float, environment: dict[str, str]) -> Iterator[subprocess.Popen[bytes]]:
    """Start the keeper of a stage. A signal to it asks for a stop. As it ends, it prints DVC's exit status."""
    command = [sys.executable, "-P", "-m", __name__, journal.stage, str(grace)]
    with (
        journal.dvc_log.open("wb") as log,
        subprocess.Popen(
            command,
            cwd=journal.root,
            env=environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=log,
            start_new_session=True,
        ) as keeper,
    ):
        yield keeper


def is_keeper_alive(root: Path) -> bool:
    """Return whether a keeper is at work. If no flow is running, that means that a stopped stage still saves."""
    return is_locked(root, LOCK)


def wait_for_keeper(root: Path) -> None:
    """Wait until no keeper is at work."""
    with workspace_lock(root, LOCK, wait=math.inf):
        pass


def restore_outputs(journal: Journal) -> None:
    """Put back the outputs that DVC deleted before it ran the stage. Its cache still has those that dvc.lock names."""
    from .repository import locked_outputs  # only here, so that a keeper starts quickly

    root = journal.root
    missing = [path for path in locked_outputs(root, journal.stage) if not (root / path).exists()]
    if missing:
        command = [sys.executable, "-P", "-m", "dvc", "--wait-for-lock", "checkout", "--allow-missing", *missing]
        subprocess.run(command, cwd=root, capture_output=True)


def _listen_for_stops() -> queue.SimpleQueue[int]:
    """Return a queue of the signals that this process gets. The death of the flow counts as SIGTERM."""
    requests: queue.SimpleQueue[int] = queue.SimpleQueue()
    signals.handle((signal.SIGINT, *signals.NOTICES), lambda number, _: requests.put(number))

    def watch_flow() -> None:
        os.read(sys.stdin.fileno(), 1)  # the flow writes nothing, and the pipe closes however it ends
        requests.put(signal.SIGTERM)

    threading.Thread(target=watch_flow, daemon=True).start()
    return requests


def _running_stage(journal: Journal) -> psutil.Process | None:
    progress = journal.progress()
    if progress.get("state") == "running":
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(progress["start"]["pid"])
    return None


def _let_it_save(
    stage: psutil.Process, dvc: subprocess.Popen[bytes], requests: queue.SimpleQueue[int], seconds: float
) -> None:
    """Pass signals on to the stage alone, and wait while it saves. DVC then ends by itself."""
    first_signal = requests.get()
    with suppress(psutil.NoSuchProcess):
        stage.send_signal(first_signal)

    deadline = time.monotonic() + seconds
    if first_signal == signal.SIGINT:  # no scheduler's kill follows Ctrl-C, so the save may take its time
        deadline = math.inf
    while (is_running(stage) or dvc.poll() is None) and time.monotonic() < deadline:
        with suppress(queue.Empty, psutil.NoSuchProcess):
            stage.send_signal(requests.get(timeout=POLL_SECONDS))


def _end_the_rest(dvc: subprocess.Popen[bytes], stage: psutil.Process | None) -> None:
    """Interrupt DVC's process group, which holds the stage even if DVC is dead, and kill what is left after a while.

    Ray's processes block SIGINT, so they are still there for the stage to end its workers through.
    """
    family = []
    if dvc.poll() is None:
        family += [psutil.Process(dvc.pid), *descendants(dvc.pid)]
    if stage:
        family.append(stage)
    with suppress(ProcessLookupError):
        os.killpg(dvc.pid, signal.SIGINT)
    end_processes(family, GRACE_SECONDS)
    dvc.wait()


def keep(journal: Journal, grace: float) -> int:
    """Run the stage through DVC until it ends or a stop is asked for, and return DVC's exit status."""
    requests = _listen_for_stops()
    command = [sys.executable, "-P", "-m", f"{__package__}.repro_process", journal.stage]
    with workspace_lock(journal.root, LOCK, wait=math.inf):
        dvc = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=sys.stderr, start_new_session=True)
        with signal_if_killed([-dvc.pid]):
            while dvc.poll() is None and requests.empty():
                time.sleep(POLL_SECONDS)
            if dvc.returncode == 0:
                return 0
            stage = _running_stage(journal)
            if stage:
                if requests.empty():  # DVC was killed
                    requests.put(signal.SIGTERM)
                _let_it_save(stage, dvc, requests, grace + GRACE_SECONDS)
            _end_the_rest(dvc, stage)
        journal.wait_until_idle(GRACE_SECONDS)
        restore_outputs(journal)
    return dvc.returncode


if __name__ == "__main__":
    status = keep(Journal(Path.cwd(), sys.argv[1]), float(sys.argv[2]))
    with suppress(BrokenPipeError):  # the flow may be dead
        os.write(sys.stdout.fileno(), b"%d" % status)
