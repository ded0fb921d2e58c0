"""A client of the fork server has to behave as if it had done the work itself."""

import os
import signal
import sys
import time

import psutil
import pytest
from workspace_kit import command, finish, start

from rlhf_core.runtime import fork_server

JOBS = """
import concurrent.futures, os, re, signal, sys, time

def preload():
    os.preloaded = True

def report():
    print(hasattr(os, "preloaded"), os.environ["NOTE"], os.getcwd(), sys.argv[1:])
    sys.exit(3)

def show_start():
    print(open("/proc/self/environ").read())

def keep_a_pool():
    os.pool = concurrent.futures.ProcessPoolExecutor(1)
    print(os.pool.submit(os.getpid).result())

def wait():
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        print(os.getpid(), flush=True)
        for _ in range(300):
            time.sleep(0.1)
    except KeyboardInterrupt:
        sys.exit(130)

def hold_the_interpreter():
    print(os.getpid(), flush=True)
    re.match("(a*)*b", "a" * 100)
"""
CLIENT = (
    "import sys, jobs; from rlhf_core.runtime.fork_server import *; run_in_fork(f'jobs:{sys.argv[1]}'); jobs.report()"
)


@pytest.fixture
def folder(tmp_path, monkeypatch):
    (tmp_path / "jobs.py").write_text(JOBS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.delenv(fork_server.SERVER)
    with fork_server.shared():
        fork_server.start("jobs:preload")
        yield tmp_path
        name = os.environ[fork_server.SERVER]
        (server,) = [
            process
            for process in psutil.process_iter(["environ", "cmdline"])
            if (process.info["environ"] or {}).get(fork_server.SERVER) == name and "-m" in process.info["cmdline"]
        ]
    assert has_ended(server)


def has_ended(process):
    psutil.wait_procs([process], timeout=5)
    return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE


@pytest.mark.parametrize(("server", "is_forked"), [(None, True), ("off", False), ("1-gone", False)])
def test_the_work_gets_the_clients_surroundings_with_or_without_a_server(folder, server, is_forked):
    environment = {"NOTE": "café", **({fork_server.SERVER: server} if server else {})}
    output = command(folder, sys.executable, "-c", CLIENT, "report", "a b", expect=3, environment=environment)
    assert output == f"{is_forked} café {folder} ['report', 'a b']\n"


@pytest.mark.parametrize(
    ("job", "target", "sent", "status"),
    [
        ("wait", "client", signal.SIGTERM, 130),
        ("wait", "fork", signal.SIGKILL, -signal.SIGKILL),
        ("hold_the_interpreter", "client", signal.SIGKILL, -signal.SIGKILL),
    ],
)
def test_a_client_and_its_fork_end_together(folder, job, target, sent, status):
    client = start(folder, sys.executable, "-c", CLIENT, job)
    fork = psutil.Process(int(client.stdout.readline()))
    while not signal_is_caught(client.pid, signal.SIGTERM):
        time.sleep(0.05)
    time.sleep(0.5)  # until both have come to rest in their waits
    (client if target == "client" else fork).send_signal(sent)
    finish(client, expect=status)
    assert has_ended(fork)


def test_a_client_that_a_fork_could_not_stand_in_for_does_its_own_work(folder):
    for prefix in (["nice"], ["env", "HF_HOME=elsewhere"]):
        output = command(folder, *prefix, sys.executable, "-c", CLIENT, "report", expect=3, environment={"NOTE": ""})
        assert output.startswith("False")


def test_a_fork_has_a_heap_that_reuses_freed_tensors(folder):
    assert "glibc.malloc.tcache_count=0" in command(folder, sys.executable, "-c", CLIENT, "show_start")


def test_a_fork_ends_the_pool_that_a_users_function_keeps(folder):
    assert not psutil.pid_exists(int(command(folder, sys.executable, "-c", CLIENT, "keep_a_pool")))


def signal_is_caught(pid, number):
    with open(f"/proc/{pid}/status") as status:  # noqa: PTH123
        return int(status.read().partition("SigCgt:")[2].split()[0], 16) >> (number - 1) & 1
