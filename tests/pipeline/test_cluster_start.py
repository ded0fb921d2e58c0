"""Starting a cluster as docs/clusters.md says, with real Ray on loopback and a fresh home for each node."""

import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import psutil
import pytest
from s3_kit import free_ports

from rlhf_core.runtime.processes import descendants, end_processes

PAGE = (Path(__file__).parents[2] / "docs/clusters.md").read_text()
LAUNCH = [sys.executable, "-m", "rlhf_core.cluster.launch"]

#: Ray's own command, on loopback and without its API server. It would refuse to join a cluster on loopback.
RAY = """
from types import SimpleNamespace
from rlhf_core.runtime.patches.ray_internals import loopback_node

with loopback_node():
    from ray.scripts import scripts

    scripts.ray_constants = SimpleNamespace(**vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True})
    scripts.main()
"""

DRIVER = """
import sys
from rlhf_core.cluster.session import connect
from rlhf_core.config.cluster import Cluster
from rlhf_core.errors import InputError

try:
    with connect(Cluster(ray_address=sys.argv[1]), 0):
        print("Joined.")
except InputError as error:
    print(error)
"""


class Machines:
    """Machines that differ only in their home folders. `ssh` runs its command in the home of that name."""

    def __init__(self, folder):
        self.folder = folder
        self.port, *self.agent_ports = free_ports(3)
        self.address = f"127.0.0.1:{self.port}"
        self.nodes = []
        programs = {"ray": f"#!{sys.executable}\n{RAY}", "ssh": f'#!/bin/sh\nHOME={folder}/$1 exec sh -c "$2"\n'}
        (folder / "bin").mkdir()
        for name, text in programs.items():
            (folder / "bin" / name).write_text(text)
            (folder / "bin" / name).chmod(0o755)

    def environment(self, machine):
        (self.folder / machine).mkdir(exist_ok=True)
        return {name: value for name, value in os.environ.items() if not name.startswith("RAY_AUTH")} | {
            "HOME": str(self.folder / machine),
            "PATH": f"{self.folder}/bin:{os.environ['PATH']}",
            "RAY_TMPDIR": str(self.folder),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }

    def run(self, machine, *command, **variables):
        environment = self.environment(machine) | variables
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)

    def drive(self, machine, address=None, **variables):
        return self.run(machine, sys.executable, "-c", DRIVER, address or self.address, **variables)

    def start_node(self, machine, *flags):
        agent = f"--dashboard-agent-listen-port={self.agent_ports[len(self.nodes)]}"
        small = ["--num-cpus=0", f"--object-store-memory={2**27}", "--min-worker-port=0", "--max-worker-port=0"]
        command = [*LAUNCH, "shielded", "ray", "start", "--block", agent, *small, *flags]
        with (self.folder / f"{machine}.log").open("w") as log:
            self.nodes.append(subprocess.Popen(command, env=self.environment(machine), stdout=log, stderr=log))
        while "--block" not in (self.folder / f"{machine}.log").read_text():
            assert self.nodes[-1].poll() is None, (self.folder / f"{machine}.log").read_text()
            time.sleep(0.1)

    def processes(self):
        living = [node.pid for node in self.nodes if node.poll() is None]
        return [process for pid in living for process in [psutil.Process(pid), *descendants(pid)]]

    def token(self, machine):
        return self.folder / machine / ".ray/auth_token"


@pytest.fixture(scope="module")
def machines():
    folder = Path(tempfile.mkdtemp(prefix="rlhf-", dir="/tmp"))  # the path of a socket has to be short
    machines = Machines(folder)
    try:
        (folder / "node2").mkdir()
        (folder / "node3").symlink_to(folder / "head")  # as on a shared disk
        commands = re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)[0]
        shared = machines.run("head", "bash", "-e", "-c", commands)
        assert shared.returncode == 0, shared.stderr
        (folder / "sharing.log").write_text(shared.stdout + shared.stderr)
        machines.start_node("head", "--head", f"--port={machines.port}", "--include-dashboard=false")
        machines.start_node("node2", f"--address={machines.address}")
        yield machines
    finally:
        end_processes(machines.processes(), grace=0)
        shutil.rmtree(folder, ignore_errors=True)


def test_each_node_has_the_token_and_nobody_else_can_see_it(machines):
    token = machines.token("head").read_text()
    assert len(token) == 64 and machines.token("node2").read_text() == token
    assert machines.token("node2").stat().st_mode & 0o777 == 0o600
    assert not any(token in " ".join(process.cmdline()) for process in machines.processes())
    assert not any(token in log.read_text() for log in machines.folder.glob("*.log"))


def test_both_nodes_join_and_outlive_sigterm(machines):
    for process in machines.processes():
        process.send_signal(signal.SIGTERM)
    too_few = machines.run("head", *LAUNCH, "joined", machines.address, "3")
    assert (too_few.returncode, too_few.stdout) == (1, "2 of 3 nodes have joined Ray.\n")
    assert machines.run("node2", *LAUNCH, "joined", machines.address, "2").returncode == 0


@pytest.mark.parametrize(
    ("variables", "stored", "cause"),
    [
        ({}, None, "Ray needs a token, and there is none to read in {file}. Put the cluster's token there"),
        ({}, "wrong-one", "It refused the token in {file}. Put the cluster's token there"),
        ({"RAY_AUTH_TOKEN": "wrong-one"}, None, "It refused the token in RAY_AUTH_TOKEN."),
        ({"RAY_AUTH_TOKEN_PATH": "/no/token"}, None, "there is none to read in /no/token."),
        ({"RAY_AUTH_MODE": "disabled"}, None, "RAY_AUTH_MODE=disabled keeps this machine from sending one"),
    ],
    ids=["no token", "wrong file", "wrong variable", "missing file", "turned off"],
)
def test_a_driver_without_the_token_is_told_the_cause(machines, tmp_path, variables, stored, cause):
    file = machines.token(tmp_path.name)
    if stored:
        file.parent.mkdir(parents=True)
        file.write_text(stored)
    driver = machines.drive(tmp_path.name, **variables)
    assert f"cannot join {machines.address}." in driver.stdout and cause.format(file=file) in driver.stdout
    assert "wrong-one" not in driver.stdout + driver.stderr


def test_a_private_ray_makes_its_own_token(machines):
    assert machines.drive("laptop", "local").stdout == "Joined.\n"
    assert machines.token("laptop").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize(
    ("variables", "cure"),
    [({"HOME": "/dev/null/home"}, "Set HOME to a folder"), ({"RAY_AUTH_TOKEN_PATH": "/no/token"}, "PATH is unset")],
    ids=["no home", "missing file"],
)
def test_a_private_ray_that_can_have_no_token_names_the_cure(machines, variables, cure):
    assert cure in machines.drive("container", "local", **variables).stdout


@pytest.mark.skipif(not importlib.util.find_spec("opencensus"), reason="needs the kuberay extra")
def test_each_node_answers_kuberays_probe_without_a_token(machines):
    with httpx.Client(transport=httpx.HTTPTransport(retries=6), timeout=30) as client:
        for port in machines.agent_ports:
            assert client.get(f"http://127.0.0.1:{port}/api/healthz").status_code == 200
