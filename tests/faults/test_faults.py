"""Real faults in real processes. Each run has to end with the weights of an undisturbed one, bit for bit."""

import json
import os
import shutil
import signal
import subprocess
import time
from contextlib import suppress

import psutil
import pytest
import ray
import torch
from ray.cluster_utils import Cluster
from rig import copy_workspace, open_rig
from s3_kit import Outage
from workspace_kit import command, curve, events, finish, leftovers, make_workspace, start, weights

from rlhf_core.config.files import update_settings
from rlhf_core.runtime.patches.ray_internals import loopback_node
from rlhf_core.runtime.processes import descendants

ROLES = ["policy", "critic", "reference", "reward", "sampler"]
SETTINGS = {
    "sft": {"batch_size": 16, "epochs": 8, "learning_rate": 0.01},
    "ppo": {"steps": 16, "rollout_batch_size": 16, "max_new_tokens": 8, "kl_target": 1.0, "learning_rate": 0.001},
    "roles.policy": {"workers": 2, "zero_stage": 2},
    "checkpoint_every_steps": 2,
    "stall_seconds": 4,
    "max_restarts": 5,
}
#: Run at the start of every Python process. The driver then syncs only once.
STALE_SAMPLER = """
import sys
if sys.orig_argv[2:3] == ["check"]:
    from rlhf_core.workers.remote_sampler import RemoteSampler
    sync = RemoteSampler.load_weights
    RemoteSampler.load_weights = lambda sampler, policy: policy.connected or sync(sampler, policy)
"""


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    root = make_workspace(tmp_path_factory.mktemp("undisturbed") / "workspace")
    with open_rig(ROLES, policy={"workers": 2}, sampler={"engine": "builtin"}) as rig:
        rig.run(root, "prepare", "sft", "reward", "ppo", settings=SETTINGS)
    return root


@pytest.fixture
def root(undisturbed, tmp_path):
    return copy_workspace(undisturbed, tmp_path / "workspace")


class Run:
    """A stage under `dvc repro`, watched from outside."""

    def __init__(self, root, stage, *prefix, environment=None, command=None):
        self.root, self.stage = root, stage
        (root / ".rlhf/stages" / stage / "events.jsonl").unlink(missing_ok=True)
        command = command or [*prefix, "dvc", "repro", "--single-item", "--force", stage]
        self.process = start(root, *command, environment=environment)

    def of_kind(self, kind):
        return [event for event in events(self.root, self.stage) if event["kind"] == kind]

    def until(self, condition, pause=0.02):
        deadline = time.monotonic() + 300
        while not (result := condition()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                self.process.terminate()
                pytest.fail(f"The run ended or hung before the fault:\n{self.process.communicate()[0]}")
            time.sleep(pause)
        return result

    def workers_after(self, step, attempt=1):
        """The process id of each (role, rank), once that attempt has trained past that step."""

        def reached():
            attempts, steps = self.of_kind("workers"), [event for event in self.of_kind("advance") if event["metrics"]]
            if len(attempts) == attempt and steps and steps[-1]["time"] > attempts[-1]["time"]:
                return steps[-1]["done"] >= step and attempts[-1]["workers"]
            return None

        return {(worker["role"], worker["rank"]): worker["pid"] for worker in self.until(reached)}

    def diagnoses(self):
        found = (event["diagnosis"] for event in self.of_kind("diagnosis"))
        return [(each["cause"], each["role"], each["rank"], each["signal"], each["phase"]) for each in found]


def explain(root):
    return json.loads(command(root, "rlhf", "explain", "--json"))


def failed_check(root, name, *arguments, environment=None):
    checked = json.loads(command(root, "rlhf", "check", "--json", *arguments, expect=1, environment=environment))
    assert not checked["ok"] and [check["name"] for check in checked["checks"] if not check["ok"]] == [name]
    return checked["checks"][-1]["detail"]


def assert_undisturbed(root, undisturbed, stage):
    torch.testing.assert_close(
        weights(root / "models" / stage), weights(undisturbed / "models" / stage), atol=0, rtol=0
    )
    assert (root / "plots" / f"{stage}.json").read_text() == (undisturbed / "plots" / f"{stage}.json").read_text()
    assert not leftovers(root)


def test_sigkill_of_each_role(root, undisturbed):
    run = Run(root, "ppo")
    for attempt, role in enumerate(ROLES, start=1):
        os.kill(run.workers_after(2 * attempt + 1, attempt)[role, 0], signal.SIGKILL)
    output = finish(run.process)
    assert run.diagnoses() == [("killed", role, 0, "SIGKILL", "training") for role in ROLES]
    assert output.count("Resuming after step") == 5 and "Memory in use on" in output and "Kernel kills" in output
    assert (explain(root)["role"], explain(root)["recovered"]) == ("sampler", True)
    assert_undisturbed(root, undisturbed, "ppo")


def saved_on_notice(run, output):
    last = run.of_kind("step")[-1]["values"]["step"]
    assert f"The state after step {last} was saved" in output and not leftovers(run.root)
    return last


def test_stops_on_two_ranks_and_then_three_lose_no_step_and_one_rank_ends_the_run(root, undisturbed):
    update_settings(root, {"checkpoint_every_steps": None, "roles.policy.zero_stage": 3, "stall_seconds": None})
    command(root, "dvc", "commit", "--force", "prepare")
    run = Run(root, "sft", command=["rlhf", "run", "sft"])
    run.workers_after(5)
    run.process.terminate()
    stopped = saved_on_notice(run, finish(run.process, expect=130))

    # As a scheduler does it: every process of the job gets the signal. Without forks, as on a machine with GPUs.
    update_settings(root, {"roles.policy.workers": 3})
    unforced = ["dvc", "repro", "--single-item", "sft"]
    run = Run(root, "sft", command=unforced, environment={"RLHF_FORK_SERVER": "off"})
    run.workers_after(stopped + 5)
    for process in [psutil.Process(run.process.pid), *descendants(run.process.pid)]:
        process.send_signal(signal.SIGHUP)
    output = finish(run.process, expect=-signal.SIGHUP)
    assert f"Resuming after step {stopped}." in output
    stopped = saved_on_notice(run, output)

    # A worker alone gets notice, as on a spot machine.
    update_settings(root, {"roles.policy.workers": 1})
    run = Run(root, "sft", command=unforced)
    worker = psutil.Process(run.workers_after(stopped + 1)["policy", 0])
    worker.suspend()  # so that the stage cannot finish before the driver next looks
    worker.terminate()
    time.sleep(2)
    worker.resume()
    assert f"Resuming after step {stopped}." in finish(run.process)
    assert run.diagnoses() == [("killed", "policy", 0, "SIGTERM", "training")]
    steps = [event["values"]["step"] for event in run.of_kind("step")]
    assert steps == list(range(stopped + 1, steps[-1] + 1))
    assert curve(root, "sft", "loss") == pytest.approx(curve(undisturbed, "sft", "loss"), abs=1e-4)
    torch.testing.assert_close(weights(root / "models/sft"), weights(undisturbed / "models/sft"), atol=2e-3, rtol=0)


def test_a_crash_a_stopped_rank_and_a_kill_during_a_save(root, undisturbed):
    run = Run(root, "sft")
    os.kill(run.workers_after(5)["policy", 1], signal.SIGSEGV)
    os.kill(run.workers_after(15, attempt=2)["policy", 1], signal.SIGSTOP)
    writer = psutil.Process(run.workers_after(25, attempt=3)["policy", 0])

    def caught_writing():
        pattern = ".rlhf/store/checkpoints/sft/*/*/policy/.partial-*"
        if subprocess.run(["sh", "-c", f"ls -d {pattern}"], cwd=root, capture_output=True).returncode:
            return False
        writer.suspend()
        time.sleep(0.2)
        return any(root.glob(pattern)) or writer.resume()

    run.until(caught_writing, pause=0)
    writer.kill()
    output = finish(run.process)
    assert run.diagnoses() == [
        ("crashed", "policy", 1, "SIGSEGV", "training"),
        ("stalled", "policy", 1, "SIGSTOP", "training"),
        ("killed", "policy", 0, "SIGKILL", "training"),
    ]
    assert "policy rank 0" in output.partition("No worker has made")[2]
    assert_undisturbed(root, undisturbed, "sft")


def test_sigkill_of_the_driver_and_of_dvc_and_a_damaged_checkpoint(root, undisturbed):
    run = Run(root, "sft")
    run.workers_after(7)
    os.kill(run.of_kind("start")[0]["pid"], signal.SIGKILL)
    finish(run.process, expect=255)
    assert not leftovers(root)
    assert [explain(root)[key] for key in ("cause", "role", "phase")] == ["killed", "driver", "training"]

    run = Run(root, "sft")
    run.workers_after(17)
    run.process.kill()
    assert "Resuming after step" in finish(run.process, expect=-signal.SIGKILL)
    assert not leftovers(root)
    assert [explain(root)[key] for key in ("cause", "role")] == ["killed", "dvc"]

    newest = max(root.glob(".rlhf/store/checkpoints/sft/*/*/manifest.json")).parent
    next(newest.glob("policy/*.bin")).write_bytes(b"damaged")
    earlier = sorted(newest.parent.glob("*/manifest.json"))[-2].parent
    output = finish(Run(root, "sft").process)
    assert f"{newest.name} is damaged" in output and f"Resuming after step {int(earlier.name[5:])}." in output
    assert explain(root)["recovered"]
    assert_undisturbed(root, undisturbed, "sft")


def test_a_memory_kill_by_ray_and_a_full_disk(root, undisturbed, tmp_path):
    memory = psutil.virtual_memory()
    threshold = (memory.total - memory.available + 3.5 * 2**30) / memory.total
    update_settings(root, {"max_restarts": 0, "stall_seconds": None})
    run = Run(root, "sft", environment={"RAY_memory_usage_threshold": f"{threshold:.3f}"})
    stopped = psutil.Process(run.workers_after(5)["policy", 1])
    stopped.suspend()  # so that the stage cannot finish first
    ballast = torch.ones(2**30)
    output = finish(run.process, expect=255)
    del ballast
    assert explain(root)["cause"] == "host_oom" and "Held by: policy rank" in output
    assert not leftovers(root) and not (root / "models/sft").exists()

    own_mounts = [
        "unshare",
        "--map-root-user",
        "--mount",
        "sh",
        "-c",
        'mount -t tmpfs -o size=64k none "$0" && exec "$@"',
    ]
    (tmp_path / "small").mkdir()
    if not shutil.which("unshare") or subprocess.run([*own_mounts, tmp_path / "small", "true"]).returncode:
        pytest.skip("the full disk needs `unshare` and a mount namespace")
    update_settings(root, {"store": str(tmp_path / "small")})
    assert "would fill" in finish(Run(root, "sft", *own_mounts, tmp_path / "small").process, expect=255)
    update_settings(root, {"memory_check": "warn"})
    assert "The disk is full" in finish(Run(root, "sft", *own_mounts, tmp_path / "small").process, expect=255)
    assert not leftovers(root) and not (root / "models/sft").exists()

    update_settings(root, {"store": ".rlhf/store"})
    assert "Resuming after step" in finish(Run(root, "sft").process)
    assert_undisturbed(root, undisturbed, "sft")


def test_two_nodes_that_share_no_disk_train_through_s3_and_survive_an_outage_and_the_loss_of_one(
    root, undisturbed, tmp_path, s3_server, monkeypatch, request
):
    way = Outage(s3_server)
    request.addfinalizer(way.__exit__)
    for name, value in way.environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("RAY_TMPDIR", (folder := f"/tmp/rlhf-test-{os.getpid()}"))
    driver = {"RLHF_SCRATCH": str(tmp_path / "driver"), "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}

    def add_node(name):
        monkeypatch.setenv("RLHF_SCRATCH", str(tmp_path / name))
        with loopback_node():
            return nodes.add_node(num_cpus=1, object_store_memory=2**27, include_dashboard=False)

    nodes = Cluster()
    try:
        add_node("first")
        store = f"s3://{s3_server.bucket}/store"
        update_settings(
            root, {"ray_address": nodes.address, "store": store, "checkpoint_every_steps": 20, "stall_seconds": None}
        )
        (older := tmp_path / "site/peft-0.1.dist-info").mkdir(parents=True)
        (older / "METADATA").write_text("Name: peft\nVersion: 0.1\n")
        with monkeypatch.context() as patch:
            patch.setenv("PYTHONPATH", str(older.parent), prepend=os.pathsep)
            second = add_node("second")
        assert "has peft 0.1, and the driver" in command(root, "rlhf", "stage", "sft", expect=2, environment=driver)
        shutil.rmtree(older)

        run = Run(root, "sft", environment=driver)
        workers = run.workers_after(23)
        way.down = True
        run.until(lambda: any("store does not answer" in event["text"] for event in run.of_kind("warning")))
        way.down = False
        run.workers_after(43)
        held = [psutil.Process(pid) for pid in workers.values()]
        for process in held:  # so that the stage cannot finish first
            process.suspend()
        nodes.remove_node(second, allow_graceful=False)
        for process in held:
            with suppress(psutil.NoSuchProcess):
                process.resume()
        run.until(lambda: any("waiting for a node" in event["name"] for event in run.of_kind("phase")))
        assert "A node is dead" in failed_check(root, "nodes", environment=driver)
        add_node("third")
        assert "Resuming after step" in finish(run.process)
        checked = json.loads(command(root, "rlhf", "check", "--json", environment=driver))
        assert checked["ok"] and "2 ranks on 2 nodes gather at" in checked["checks"][3]["detail"]
        way.down = True
        assert "Check that the bucket exists" in failed_check(root, "store", environment=driver)
    finally:
        nodes.shutdown()
        shutil.rmtree(folder, ignore_errors=True)
    assert not ray.is_initialized()
    assert [found[0] for found in run.diagnoses()] == ["node_lost"]
    assert all(any((tmp_path / name).glob("models/*/model.safetensors")) for name in ("first", "second", "third"))
    assert_undisturbed(root, undisturbed, "sft")


def test_the_check_names_a_sync_that_leaves_the_sampler_stale(root, tmp_path):
    (site := tmp_path / "site").mkdir()
    (site / "sitecustomize.py").write_text(STALE_SAMPLER)
    path = os.pathsep.join([str(site), os.environ.get("PYTHONPATH", "")])
    detail = failed_check(root, "weight sync", "--set=roles.sampler.sync=direct", environment={"PYTHONPATH": path})
    assert "through gloo, the sampler is stale" in detail and "roles.sampler.sync: store" in detail
    assert not leftovers(root) and not list(root.glob(".rlhf/store/checks/*"))
