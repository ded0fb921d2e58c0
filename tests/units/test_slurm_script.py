"""The Slurm script, with stand-ins for the programs that it calls."""

import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "recipes/slurm.sbatch"
PROGRAMS = {
    "srun": 'echo "srun $*" >> calls',
    "python": "true",
    "ray": "true",
    "scontrol": 'echo "scontrol $*" >> calls; printf "a\\nb\\n PreemptTime=$PREEMPTED\\n"',
    "rlhf": 'trap "sleep .2;echo saved >> calls; exit 130" TERM; echo "rlhf $*" >> calls; while :; do sleep 0.05; done',
}


@pytest.mark.parametrize(
    ("number", "preempted", "requeues"),
    [(signal.SIGUSR1, "None", True), (signal.SIGTERM, "2026-01-01", True), (signal.SIGTERM, "None", False)],
    ids=["time limit", "pre-emption", "cancelled"],
)
def test_it_waits_for_the_save_and_requeues_unless_cancelled(tmp_path, number, preempted, requeues):
    for name, body in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    (calls := tmp_path / "calls").touch()
    job = {"SLURM_JOB_NODELIST": "[a-b]", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "7", "PREEMPTED": preempted}
    environment = {**os.environ, **job, "PATH": f"{tmp_path}:{os.environ['PATH']}"}
    with subprocess.Popen(["bash", SCRIPT, "run", "ppo"], cwd=tmp_path, env=environment) as script:
        while "rlhf run ppo --set ray_address=a:6379" not in calls.read_text() and script.poll() is None:
            time.sleep(0.05)
        time.sleep(0.1)
        script.send_signal(number)
    after_the_save = calls.read_text().split("saved\n")[1]
    assert script.returncode == 130 and ("scontrol requeue 7" in after_the_save) == requeues
    assert "--exclude=a" in calls.read_text() and "--address=a:6379" in calls.read_text()
