import json
import pickle

import pytest

from rlhf_core.diagnostics.diagnosis import Diagnosis, StageFailure, diagnose_death, diagnose_exception, diagnose_stall
from rlhf_core.diagnostics.observations import NodeView, ProcessView, WorkerId
from rlhf_core.diagnostics.training import chance_warning
from rlhf_core.diagnostics.watchdog import Watchdog
from rlhf_core.runtime.host_memory import host_memory, oom_kills

GIB = 2**30
POLICY, OTHER, REWARD = WorkerId("policy", 0, "n", 1), WorkerId("policy", 1, "n", 2), WorkerId("reward", 0, "n", 3)
SILENT = "Worker unexpectedly exits with a connection error code 2. End of file."


def view(state="running", beats=1, activity="optimiser step", memory=GIB, **more):
    return ProcessView(state, beats, activity, memory, 100.0 if state == "dead" else None, **more)


def node(used, **kills):
    return NodeView("127.0.0.1", 101.0, 100 * GIB, [(90.0, 40 * GIB), (99.0, used * GIB)], 0, kills)


@pytest.mark.parametrize(
    ("seen", "cause", "confidence"),
    [
        (node(99, cgroup=1, host=1), "host_oom", "certain"),
        (node(99, host=1), "host_oom", "likely"),
        (node(99), "host_oom", "likely"),
        (node(41, cgroup=0, host=1), "killed", "likely"),  # another container's kill
        (node(99, cgroup=0, host=0), "killed", "likely"),
    ],
)
def test_a_silent_death_is_put_down_to_memory_only_on_evidence(seen, cause, confidence):
    found = diagnose_death(POLICY, {POLICY: view("dead")}, seen, SILENT, node_alive=True)
    assert (found.cause, found.confidence, found.signal) == (cause, confidence, "SIGKILL")
    assert all(text in str(found) for text in ("optimiser step", "40.0 GiB at -11 s", "Kernel kills"))


def test_rays_victim_is_not_blamed_for_the_memory_that_others_held():
    views = {REWARD: view("dead", memory=2 * GIB), POLICY: view(memory=90 * GIB)}
    found = diagnose_death(REWARD, views, node(96), "Task was killed due to the node running low on memory.", True)
    assert (found.cause, found.role) == ("host_oom", "reward")
    assert "Held by: policy rank 0 (pid 1) 90.0 GiB, reward" in str(found)
    assert (
        Diagnosis(**json.loads(json.dumps(found.to_json())))
        == pickle.loads(pickle.dumps(StageFailure(found))).diagnosis
    )


def test_what_is_not_known_is_called_unknown():
    assert diagnose_death(POLICY, {POLICY: view()}, node(41), "The actor is unavailable.", True).cause == "unknown"
    assert (
        diagnose_death(POLICY, {POLICY: view("dead")}, node(41), "Worker exits by a system call.", True).cause
        == "unknown"
    )


@pytest.mark.parametrize(
    ("summary", "cause"),
    [
        ("OutOfMemoryError: CUDA out of memory. Tried to allocate 3.14 GiB", "device_oom"),
        ("RuntimeError: DefaultCPUAllocator: can't allocate memory", "host_oom"),
        ("KeyError: 'x'", "error"),
        ("RuntimeError: [gloo/transport/tcp/pair.cc:537] Read error [127.0.0.1]:15031: Connection reset", "unknown"),
        ("RuntimeError: [enforce fail at gloo/transport/tcp/pair.cc:456] op.preamble.length <= op.nbytes", "error"),
        ("ConnectionResetError: [Errno 104] Connection reset by peer", "error"),
    ],
)
def test_exceptions(summary, cause):
    assert diagnose_exception(POLICY, summary, "", {}, None).cause == cause


def test_a_stall_names_the_rank_that_is_not_in_the_collective():
    def stack(file):
        return f'Thread 0x1 (most recent call first):\n  File "{file}", line 1 in f\n  File "actor.py", line 2 in run\n'

    views = {
        POLICY: view(stacks=stack("distributed_c10d.py")),
        OTHER: view(beats=9, stacks=stack("slow.py")),
        REWARD: view(activity="idle"),
    }
    found = diagnose_stall(200, views)
    assert (found.cause, found.rank) == ("stalled", 1)
    assert "slow.py" in str(found) and "distributed_c10d.py" in str(found)


def first_stall(views_at, stall_seconds=None, starting=False):
    watchdog = Watchdog(stall_seconds)
    watchdog.starting = starting
    return next((t for t in range(20_000) if watchdog.stalled_for(t, {POLICY: views_at(t)})), None)


def test_the_watchdog_goes_by_progress():
    assert first_stall(lambda t: view(), 30) == 31
    assert first_stall(lambda t: view(beats=t // 25), 30) is None, "an evaluation of hours that keeps moving"
    assert first_stall(lambda t: view(compiler_seconds=t), 30) is None, "an extension that is being built"
    assert first_stall(lambda t: view(), 30, starting=True) == 1801
    assert first_stall(lambda t: view("stopped"), 30, starting=True) == 31
    assert first_stall(lambda t: view(beats=min(t, 300) // 100)) == 1301, "ten times the pace so far"


def test_a_reward_model_at_chance():
    assert "chance" in chance_warning(0.55, 100) and chance_warning(0.55, 1000) is None


@pytest.mark.parametrize("version", [1, 2])
def test_cgroup_limits_and_kill_counters(tmp_path, version):
    names = ["memory.max", "memory.current", "memory.events", "inactive_file", "0::/pod/job", "sys/fs/cgroup"]
    if version == 1:
        names = ["memory.limit_in_bytes", "memory.usage_in_bytes", "memory.oom_control", "total_inactive_file"]
        names += ["4:memory:/pod/job", "sys/fs/cgroup/memory"]
    limit, usage, kills, cache, membership, mount = names
    files = {
        "proc/self/cgroup": membership,
        "proc/vmstat": "pgfault 5\noom_kill 7",
        f"{mount}/pod/{limit}": "1000000",
        f"{mount}/pod/{usage}": "600000",
        f"{mount}/pod/memory.stat": f"{cache} 100000",
        f"{mount}/pod/job/{limit}": "max",
        f"{mount}/pod/job/{kills}": "oom 3\noom_kill 2",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert host_memory(tmp_path) == (1_000_000, 500_000)
    assert oom_kills(tmp_path) == {"host": 7, "cgroup": 2}


@pytest.mark.parametrize(
    ("summary", "cause"),
    [
        ("DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled system error (run with", "network_fault"),
        ("RuntimeError: NCCL error: unhandled cuda error (run with NCCL_DEBUG=INFO for details)", "device_fault"),
        ("DistBackendError: NCCL communicator was aborted on rank 3.", "network_fault"),
        ("AcceleratorError: CUDA error: uncorrectable ECC error encountered", "device_fault"),
        ("AcceleratorError: CUDA error: unspecified launch failure", "device_fault"),
        ("RuntimeError: Executor failed.", "engine_fault"),
        ("RuntimeError: cancelled", "engine_fault"),
        ("TimeoutError: RPC call to execute_model timed out.", "engine_fault"),
        ("AcceleratorError: CUDA error: out of memory", "device_oom"),
        ("AcceleratorError: CUDA error: device-side assert triggered", "error"),
        ("DistBackendError: NCCL error in: NCCLUtils.cpp:77, invalid usage", "error"),
    ],
)
def test_faults_that_a_restart_can_cure_are_told_from_bugs(summary, cause):
    assert diagnose_exception(POLICY, summary, "", {}, None).cause == cause


def test_nccl_out_of_memory_is_not_blamed_on_the_gpu():
    summary = "DistBackendError: NCCL error in: NCCLUtils.cpp:77, unhandled cuda error"
    traceback = f"{summary}\nLast error:\nCuda failure 2 'out of memory'"
    assert diagnose_exception(POLICY, summary, traceback, {}, None).cause == "device_oom"
