"""The Slurm script, with stand-ins that treat signals as Slurm 22.05 does, and the `env` of coreutils 8.30."""

import os
import signal
from pathlib import Path

import pytest
from launch_kit import Script

SCRIPT = Path(__file__).parents[2] / "recipes/slurm.sbatch"

#: It hears SIGTERM even if that was blocked or ignored, and then kills its task.
SRUN = """
note("srun " + " ".join(arguments))
command = arguments[[argument.startswith("-") for argument in arguments].index(False) :]
exported = "--export=ALL" in arguments or os.environ.get("SLURM_EXPORT_ENV") != "NONE"
task = subprocess.Popen(command, env=os.environ if exported else {"PATH": os.environ["PATH"]})

def kill_task(*_):
    task.kill()
    note("srun killed its task")

signal.signal(signal.SIGTERM, kill_task)
signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])
sys.exit(task.wait())
"""

SCONTROL = """
note("scontrol " + " ".join(arguments))
print("a\\nb" if "hostnames" in arguments else " PreemptTime=" + os.environ.get("PREEMPTED", "None"))
"""


def submit(folder, *arguments, nodes=2, **variables):
    job = {"SLURM_JOB_NODELIST": "[a-b]", "SLURM_JOB_NUM_NODES": str(nodes), "SLURM_JOB_ID": "7", **variables}
    return Script(folder, ["bash", "-x", SCRIPT, *arguments], job, srun=SRUN, scontrol=SCONTROL)


@pytest.mark.parametrize(
    ("send", "number", "preempted", "requeues"),
    [
        (os.kill, signal.SIGUSR1, "None", True),
        (os.killpg, signal.SIGTERM, "2026-01-01", True),
        (os.killpg, signal.SIGTERM, "None", False),
    ],
    ids=["time limit", "pre-emption", "cancelled"],
)
def test_all_nodes_outlive_the_save_and_it_requeues_unless_cancelled(tmp_path, send, number, preempted, requeues):
    with submit(tmp_path, "run", "ppo", PREEMPTED=preempted) as job:
        job.wait_for("rlhf run ppo --set ray_address=a:6379 on 2 nodes")
        job.wait_until_idle()
        send(job.process.pid, number)
        assert job.process.wait(30) == 130
        job.wait_for("srun killed its task")
    before, saved, after = job.read().partition("saved on 2 nodes")
    assert saved and "requeue" not in before
    assert ("scontrol requeue 7" in after) == requeues
    assert "--exclude=a" in before and "--address=a:6379" in before


def test_a_job_that_is_cancelled_after_the_warning_stays_ended(tmp_path):
    slow_save = 'note("rlhf")\nwhile not Path("done").exists():\n    time.sleep(0.02)\nsys.exit(130)'
    driver = f'signal.signal(signal.SIGTERM, lambda *_: note("saving"))\n{slow_save}'
    variables = {"SLURM_JOB_NODELIST": "a", "SLURM_JOB_NUM_NODES": "1", "SLURM_JOB_ID": "7"}
    with Script(tmp_path, ["bash", SCRIPT], variables, scontrol=SCONTROL, rlhf=driver) as job:
        job.wait_for("rlhf")
        job.wait_until_idle()
        job.process.send_signal(signal.SIGUSR1)
        job.wait_for("saving")
        job.process.terminate()
        (tmp_path / "done").touch()
        assert job.process.wait(30) == 130
    assert "requeue" not in job.read()


def test_each_job_shares_a_new_token_with_its_nodes_and_shows_it_nowhere(tmp_path):
    tokens = set()
    for folder in (tmp_path / "first", tmp_path / "second"):
        folder.mkdir()
        with submit(folder, "check", SLURM_EXPORT_ENV="NONE") as job:
            assert job.process.wait(30) == 0
        token = job.read("token.driver")
        assert len(token) == 64
        assert [path.read_text() for path in folder.glob("token.*")] == [token] * 3
        assert token not in job.read() + job.read("log")
        tokens.add(token)
    assert len(tokens) == 2


def test_a_failed_command_gives_its_status_and_is_not_requeued(tmp_path):
    with submit(tmp_path, "check", nodes=1, CHECK_STATUS="3") as job:
        assert job.process.wait(30) == 3
    assert "requeue" not in job.read() and "srun" not in job.read()


def test_a_ray_that_does_not_start_ends_the_job_at_once(tmp_path):
    with submit(tmp_path, "check", RAY_FAILS="1") as job:
        assert job.process.wait(30) == 1
    assert "Ray did not start" in job.read("log") and "rlhf check" not in job.read()
