"""Two Ray nodes with pretended GPUs, each in a network namespace of its own. Neither has a way out of the two."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
import pytest

from rlhf_core.runtime.processes import descendants, end_processes

#: Each node's address, from a range that is set aside for examples, and its GPUs.
NODES = {"192.0.2.1": 2, "192.0.2.2": 1}
HEAD = "192.0.2.1:6379"
#: `ray start`, without the API server that asks cloud metadata addresses where it runs.
RAY = """
from unittest import mock
from ray.scripts import scripts
with mock.patch("ray._private.node.Node.start_api_server"):
    scripts.main()
"""


class Nodes:
    def __init__(self, folder):
        self.folder = folder
        self.notes = folder / "notes"
        self.started = []
        self.namespaces = []
        (folder / "nvidia-smi").write_text("#!/bin/sh\necho '0, GPU-0, 81559, 81000'\n")
        (folder / "nvidia-smi").chmod(0o755)
        self.environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"} | {
            "PATH": f"{folder}:{os.environ['PATH']}",
            "PYTHONPATH": str(Path(__file__).parent),
            "RAY_AUTH_TOKEN": secrets.token_hex(),
            "RAY_TMPDIR": str(folder),
            "GLOO_SOCKET_IFNAME": "wire",
            "REHEARSAL_NOTES": str(self.notes),
        }

    def _inside(self, node):
        return ["nsenter", "--target", str(self.namespaces[node].pid), "--user", "--net", "--preserve-credentials"]

    def run(self, node, *command, cwd=None, **variables):
        command = [*self._inside(node), *map(str, command)]
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 600}
        return subprocess.run(command, cwd=cwd, env=self.environment | variables, **options)

    def _add_namespace(self, *unshare):
        holder = subprocess.Popen([*unshare, "sh", "-c", "echo; exec sleep 3600"], stdout=subprocess.PIPE)
        self.started.append(holder)
        assert holder.stdout.readline(), "This machine allows no user and network namespaces."
        self.namespaces.append(holder)

    def wire(self):
        self._add_namespace("unshare", "--user", "--map-root-user", "--net")
        self._add_namespace(*self._inside(0), "unshare", "--net")
        link = f"link add name wire type veth peer name wire netns {self.namespaces[1].pid}"
        self.run(0, "ip", *link.split()).check_returncode()
        for node, address in enumerate(NODES):
            for words in (f"address add {address}/24 dev wire", "link set wire up", "link set lo up"):
                self.run(node, "ip", *words.split()).check_returncode()

    def start_ray(self):
        for node, (address, gpus) in enumerate(NODES.items()):
            place = ["--address", HEAD] if node else ["--head", "--include-dashboard=false"]
            sizes = [f"--num-gpus={gpus}", "--num-cpus=1", f"--object-store-memory={2**27}"]
            command = [sys.executable, "-c", RAY, "start", "--block", f"--node-ip-address={address}", *place, *sizes]
            with (log := self.folder / f"node-{node}.log").open("w") as output:
                ray = subprocess.Popen(
                    [*self._inside(node), *command],
                    env=self.environment | {"PYTHONUNBUFFERED": "1"},
                    stdout=output,
                    stderr=output,
                )
            self.started.append(ray)
            while "Ray runtime started" not in log.read_text():
                assert ray.poll() is None, log.read_text()
                time.sleep(0.2)

    def close(self):
        living = [each.pid for each in self.started if each.poll() is None]
        end_processes([process for pid in living for process in (psutil.Process(pid), *descendants(pid))], grace=0)


@pytest.fixture(scope="session")
def nodes():
    if not shutil.which("ip"):
        pytest.fail("The rehearsal needs `ip`, from the system package iproute2.")
    # Under /tmp, because the path of one of Ray's sockets may have only 107 bytes.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        nodes = Nodes(Path(folder))
        try:
            nodes.wire()
            nodes.start_ray()
            yield nodes
        finally:
            nodes.close()
