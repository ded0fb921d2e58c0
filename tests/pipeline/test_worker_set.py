"""Placement, the watchdog and the blame for a fault, on real Ray actors that hold no model."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager

import pytest
import ray

from rlhf_core.cluster import reservation, turns
from rlhf_core.cluster.hardware import RayCluster
from rlhf_core.cluster.peers import Peers
from rlhf_core.cluster.session import connect
from rlhf_core.cluster.worker_group import WorkerGroup
from rlhf_core.cluster.worker_set import WorkerSet
from rlhf_core.config.files import build_settings
from rlhf_core.diagnostics.diagnosis import StageFailure
from rlhf_core.planner.occupancy import NodeShare
from rlhf_core.runtime import heartbeat
from rlhf_core.runtime.events import Reporter
from rlhf_core.runtime.processes import descendants, is_running

CALL = "operator:call"

#: Another job on the same Ray. It takes the node's cores, says so, and keeps them until it is killed.
HOLDER = """
import sys
from rlhf_core.cluster.hardware import RayCluster
from rlhf_core.cluster.turns import Turn
from rlhf_core.cluster.reservation import reserve
from rlhf_core.cluster.session import connect
from rlhf_core.config.cluster import Cluster
from rlhf_core.planner.occupancy import NodeShare
from rlhf_core.runtime.events import Reporter

with connect(Cluster(ray_address=sys.argv[1]), 0):
    turn = Turn(RayCluster(lambda: None), "sft of /other", Reporter())
    turn.measure()
    turn.wait({0: NodeShare(cores=1)})
    reserve({"policy": 1, "critic": 1}, None, print)
    print("holding", flush=True)
    sys.stdin.read()
"""


@pytest.fixture(scope="module", autouse=True)
def private_ray():
    with connect(build_settings({}).cluster, 0):
        yield


@contextmanager
def groups(*roles, **settings):
    worker_set = WorkerSet(build_settings(settings).cluster, roles)
    try:
        made = [WorkerGroup(worker_set, role, role) for role in roles]
        for group in made:
            group.introduce("time")
            group.finish()
        worker_set.watchdog.starting = False
        yield made
    finally:
        worker_set.close()


def test_a_private_ray_runs_no_agents():
    commands = [" ".join(process.cmdline()) for process in descendants() if is_running(process)]
    assert commands.count("cat") == 2
    assert not any(command.startswith(("ray::DashboardAgent", "ray::RuntimeEnvAgent")) for command in commands)


def test_pools_compute_at_the_same_time_and_roles_of_one_pool_take_turns(tmp_path):
    def meet(mine, theirs, seconds):
        (tmp_path / mine).touch()
        deadline = time.monotonic() + seconds
        while not (tmp_path / theirs).exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return (tmp_path / theirs).exists()

    with groups("policy", "reference", "critic", placement="paired") as (policy, reference, critic):
        apart = [policy.call(CALL, meet, "a", "b", 60), critic.call(CALL, meet, "b", "a", 60)]
        assert [pending.result() for pending in apart] == [[True], [True]]
        together = [policy.call(CALL, meet, "c", "d", 0.5), reference.call(CALL, meet, "d", "c", 0.5)]
        assert [pending.result() for pending in together] == [[False], [True]]


def _pending_groups():
    return [group for group in ray.util.placement_group_table().values() if group["state"] == "PENDING"]


def test_a_job_waits_for_the_one_that_holds_the_cores_and_starts_once_that_is_killed(monkeypatch):
    monkeypatch.setattr(turns, "QUIET_SECONDS", 0)
    monkeypatch.setattr(turns, "POLL_SECONDS", 0.2)
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")  # so that the other job stays on loopback
    address = ray.get_runtime_context().gcs_address
    command = [sys.executable, "-c", HOLDER, address]
    reasons = []

    def kill_the_holder(event):
        if event["kind"] == "waiting" and holder.poll() is None:
            reasons.append(event["text"])
            # This is what an autoscaler sees.
            reasons.append([group["bundles"] for group in _pending_groups()])
            holder.kill()
            holder.wait()

    turn = turns.Turn(RayCluster(lambda: None), "ppo of /ours", Reporter(kill_the_holder), patience=300)
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as holder:
        try:
            assert "holding\n" in holder.stdout
            turn.measure()
            cores = turn.nodes[0].cores
            room = turn.wait({0: NodeShare(cores=cores)})
            assert (room[0].cores, turn.others()) == (cores, [])
        finally:
            holder.kill()
            turn.leave()

    assert "is number 1 in the queue. sft of /other holds" in reasons[0]
    assert reasons[1] == [{0: {"CPU": cores}}]
    assert turn.hardware.board.tickets() == []


def test_devices_that_a_program_outside_the_queue_holds_are_waited_for_and_a_stop_withdraws_the_request(monkeypatch):
    monkeypatch.setattr(reservation, "PLACEMENT_SECONDS", 0.2)

    def stop(reason):
        raise KeyboardInterrupt(reason)

    with groups("policy"):
        with pytest.raises(KeyboardInterrupt, match="other programs on the Ray cluster hold them"):
            WorkerSet(build_settings({"placement": "apart"}).cluster, ["policy", "critic"], on_wait=stop)
        assert _pending_groups() == []


def test_slow_work_and_a_build_are_no_stall_but_a_hang_is(tmp_path):
    def slow_evaluation():
        for _ in range(25):
            heartbeat.beat("evaluating")
            time.sleep(0.2)

    def build():
        source = "constexpr long f(long n) { long x = 0; while (n--) x ^= n; return x; } static_assert(f(1e9) != 1);"
        limits = ["-fconstexpr-ops-limit=100000000000", "-fconstexpr-loop-limit=2000000000"]
        command = ["timeout", "7", "g++", "-std=c++17", *limits, "-fsyntax-only", "-xc++", "-"]
        return subprocess.run(command, input=source, text=True).returncode

    def waiting_for_ever():
        time.sleep(600)

    with groups("policy", stall_seconds=3) as (policy,):
        policy.call(CALL, slow_evaluation).result()
        if shutil.which("g++"):
            assert policy.call(CALL, build).result() == [124], "the compiler was still at work when it was ended"
        with pytest.raises(StageFailure) as raised:
            policy.call(CALL, waiting_for_ever).result()
    found = raised.value.diagnosis
    assert (found.cause, found.role, found.rank) == ("stalled", "policy", 0)
    assert "waiting_for_ever" in str(found)


@pytest.mark.parametrize(("dies", "cause", "rank"), [(True, "killed", 1), (False, "unknown", 0)])
def test_a_broken_connection_is_not_taken_for_an_error_of_the_rank_that_reports_it(tmp_path, dies, cause, rank):
    def meet(own_rank):
        import torch.distributed as dist

        dist.init_process_group("gloo", f"file://{tmp_path}/meeting", rank=own_rank, world_size=2)
        dist.barrier()

    def leave_or_wait(own_rank):
        import torch.distributed as dist

        if own_rank == 0:
            dist.barrier()
            return
        dist.destroy_process_group()
        if dies:
            threading.Timer(3, os.kill, (os.getpid(), signal.SIGKILL)).start()

    with groups("policy", roles={"policy": {"workers": 2}}) as (policy,):
        policy.each(CALL, [(meet, 0), (meet, 1)]).result()
        with pytest.raises(StageFailure) as raised:
            policy.each(CALL, [(leave_or_wait, 0), (leave_or_wait, 1)]).result()
    found = raised.value.diagnosis
    assert (found.cause, found.rank) == (cause, rank)
    assert ("lost its connection to another rank" in found.summary) is not dies


def test_a_failure_in_a_call_between_workers_is_blamed_on_the_callee_though_the_caller_is_stuck():
    def call_and_hang(engines):
        threading.Thread(target=engines.call, args=("builtins:exec", "raise RuntimeError('Executor failed.')")).start()
        time.sleep(60)

    with groups("policy", "sampler") as (policy, sampler), pytest.raises(StageFailure) as caught:
        policy.call(CALL, call_and_hang, Peers(sampler.actors)).result()
    assert (caught.value.diagnosis.cause, caught.value.diagnosis.role) == ("engine_fault", "sampler")


def test_the_users_network_variables_reach_workers_that_did_not_inherit_them(monkeypatch):
    given = {"NCCL_IB_HCA": "mlx5", "FI_PROVIDER": "efa", "VLLM_HOST_IP": "127.0.0.9", "VLLM_API_KEY": "secret"}
    for name, value in given.items():
        monkeypatch.setenv(name, value)
    with groups("policy") as (policy,):
        assert [policy.call("os:getenv", name).result()[0] for name in given] == ["mlx5", "efa", None, None]
