"""Stand-ins for the programs that the Slurm and KubeRay recipes call. Each notes what it does in the file `calls`."""

import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

PREAMBLE = """
import os, signal, subprocess, sys, time
from pathlib import Path

arguments = sys.argv[1:]

def note(text):
    with open("calls", "a") as calls:
        calls.write(text + "\\n")

def living_nodes():
    pids = [path.suffix[1:] for path in Path().glob("node.*")]
    states = [Path("/proc", pid, "stat") for pid in pids]
    return sum(state.exists() and ") Z " not in state.read_text() for state in states)
"""

#: A node, which SIGTERM ends unless it is blocked. Its one worker listens for that signal, as ours do.
RAY = """
if os.environ.get("RAY_FAILS"):
    sys.exit(1)
if os.fork() == 0:
    signal.signal(signal.SIGTERM, lambda *_: note("worker told"))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
    note("worker ready")
else:
    note("ray " + " ".join(arguments))
    Path(f"token.{os.getpid()}").write_text(os.environ.get("RAY_AUTH_TOKEN", ""))
    Path(f"node.{os.getpid()}").touch()
time.sleep(60)
"""

RLHF = """
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
Path("token.driver").write_text(os.environ.get("RAY_AUTH_TOKEN", ""))
note(f"rlhf {' '.join(arguments)} on {living_nodes()} nodes")
if "check" in arguments:
    sys.exit(int(os.environ.get("CHECK_STATUS", "0")))
signal.sigwait([signal.SIGTERM])
note("saving")
time.sleep(0.3)
note(f"saved on {living_nodes()} nodes")
sys.exit(130)
"""

#: The real interpreter, except where it would ask Ray how many nodes have joined.
PYTHON = """
if "joined" not in arguments:
    os.execv(PYTHON, [PYTHON, *arguments])
while living_nodes() < int(arguments[-1]):
    if os.environ.get("RAY_FAILS"):
        sys.exit(1)
    time.sleep(0.02)
"""

#: `env` of coreutils 8.30.
ENV = """
if any("-signal" in argument for argument in arguments):
    sys.exit("env: unrecognized option")
os.execv(ENV, ["env", *arguments])
"""


class Script:
    """A shell script that runs in a folder of its own, with the stand-ins first on its path."""

    def __init__(self, folder, command, variables, **more_programs):
        self.folder = folder
        programs = {"ray": RAY, "rlhf": RLHF, "python": PYTHON, "env": ENV, "sleep": "time.sleep(0.05)"}
        real = f"PYTHON = {sys.executable!r}\nENV = {shutil.which('env')!r}\n"
        for name, body in (programs | more_programs).items():
            (folder / name).write_text(f"#!{sys.executable} -S\n{real}{PREAMBLE}{body}")
            (folder / name).chmod(0o755)
        (folder / "calls").touch()
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        environment |= {**variables, "PATH": f"{folder}:{os.environ['PATH']}"}
        with (folder / "log").open("w") as log:
            self.process = subprocess.Popen(
                command, cwd=folder, env=environment, stdout=log, stderr=log, start_new_session=True
            )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def read(self, name="calls"):
        return (self.folder / name).read_text()

    def wait_for(self, text, name="calls"):
        deadline = time.monotonic() + 30
        while text not in self.read(name):
            assert time.monotonic() < deadline, f"No {text!r} in:\n{self.read()}{self.read('log')}"
            time.sleep(0.02)

    def wait_until_idle(self):
        """Wait until the shell sleeps in `wait`, and so has set its traps."""
        while psutil.Process(self.process.pid).status() == psutil.STATUS_RUNNING:
            time.sleep(0.02)
