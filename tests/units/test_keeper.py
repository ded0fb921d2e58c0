"""A stage that is stopped gets to save, and its earlier output comes back, whatever becomes of the flow."""

import signal
import sys
import time

import psutil
import pytest
from workspace_kit import command, finish, leftovers, start

import rlhf_flows
from rlhf_core.storage.journal import Journal
from rlhf_core.workspace.dvc.keeper import is_keeper_alive, wait_for_keeper

#: Trains until it gets a signal. Its save then lasts until the file `may-save` is there.
STAGE = """
import signal, time
from pathlib import Path
from rlhf_core.storage.journal import Journal, start_details

if not Path("endless").read_text():
    Path("model").write_text("earlier")
    raise SystemExit
journal, numbers = Journal(Path.cwd(), "train"), {signal.SIGTERM, signal.SIGINT}
signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
with journal.exclusive():
    journal.append({"kind": "start", "time": time.time(), **start_details()})
    Path("told").write_text(signal.sigwait(numbers).name)
    while not Path("may-save").exists():
        time.sleep(0.05)
    Path("saved").touch()
raise SystemExit(1)
"""
FLOW = """
from pathlib import Path
from rlhf_core.workspace.dvc.repro import reproduce

try:
    reproduce(Path.cwd(), "train", [], print)
except BaseException as error:
    print(repr(error))
"""


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = rlhf_flows.init(tmp_path_factory.mktemp("keeper") / "workspace", blank=True)
    (root / "stage.py").write_text(STAGE)
    (root / "endless").write_text("")
    (root / "dvc.yaml").write_text("stages: {train: {cmd: python stage.py, deps: [endless], outs: [model]}}")
    command(root, "dvc", "repro", "train")
    (root / "endless").write_text("yes")
    return root


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.fixture
def flow(trained):
    """A flow's process whose stage is training, so that DVC has deleted the earlier model."""
    for name in ("told", "may-save", "saved"):
        (trained / name).unlink(missing_ok=True)
    process = start(trained, sys.executable, "-c", FLOW)
    until(lambda: Journal(trained, "train").progress().get("state") == "running")
    assert not (trained / "model").exists()
    yield process
    (trained / "may-save").touch()


@pytest.mark.parametrize("is_asked_first", [False, True])
def test_the_save_outlives_a_flow_that_is_killed(trained, flow, is_asked_first):
    if is_asked_first:
        flow.send_signal(signal.SIGINT)
        until((trained / "told").exists)
    flow.kill()
    finish(flow, expect=-signal.SIGKILL)
    until((trained / "told").exists)
    assert is_keeper_alive(trained)
    (trained / "may-save").touch()
    wait_for_keeper(trained)
    assert (trained / "told").read_text() == ("SIGINT" if is_asked_first else "SIGTERM")
    assert (trained / "saved").exists() and (trained / "model").read_text() == "earlier"
    assert not leftovers(trained)


def test_the_flow_puts_the_output_back_if_the_keeper_is_killed(trained, flow):
    (trained / "may-save").touch()
    (keeper,) = psutil.Process(flow.pid).children()
    keeper.kill()
    assert "ended with status -9" in finish(flow)
    assert (trained / "saved").exists() and (trained / "model").read_text() == "earlier"
    assert not leftovers(trained)
