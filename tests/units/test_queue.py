"""The queue for shared hardware, on made-up nodes and a real folder of tickets. No test starts a process."""

import itertools
from contextlib import ExitStack
from dataclasses import replace
from types import SimpleNamespace

import pytest

from rlhf_core.cluster import hardware, turns
from rlhf_core.cluster.room import count_copies
from rlhf_core.config.hardware import NodeSpec
from rlhf_core.errors import InputError
from rlhf_core.planner.occupancy import NodeShare, NodeState, find_room, idle_specs
from rlhf_core.runtime.events import Reporter
from rlhf_core.runtime.tickets import FolderBoard, Grant, Ticket

GIB = 2**30


def node(name="a", gpus=0, free=1000, full_gpus=()):
    spec = NodeSpec(gpus=gpus, gpu_memory=80 * GIB, memory=1000 * GIB, available_memory=free * GIB)
    free_bytes = {f"{name}{index}": GIB if index in full_gpus else 79 * GIB for index in range(gpus)}
    return NodeState(name, spec, free_bytes)


def needs(*gpus, memory=10):
    return {index: NodeShare(count, 0, memory * GIB, 60 * GIB) for index, count in enumerate(gpus)}


class Pretended:
    def __init__(self, folder, nodes):
        self.board = FolderBoard(folder)
        self.nodes = nodes
        self.asked = []

    def measure(self, grants):
        return list(self.nodes)

    def ask_for(self, shares):
        self.asked = list(shares)


@pytest.fixture
def clock(monkeypatch):
    """Time passes only in `sleep`, which also runs the next of `happenings`."""
    clock = SimpleNamespace(now=0.0, happenings={})

    def sleep(seconds):
        clock.now += seconds
        assert clock.now < 10_000, "It would wait for ever."
        clock.happenings.pop(clock.now, lambda: None)()

    monkeypatch.setattr(turns, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    return clock


@pytest.fixture
def job(tmp_path, clock):
    with ExitStack() as cleanup:

        def arrive(name, nodes, **options):
            events = []
            turn = turns.Turn(Pretended(tmp_path / "queue", nodes), name, Reporter(events.append), **options)
            cleanup.callback(turn.leave)
            turn.events = events
            turn.measure()
            return turn

        yield arrive


def test_jobs_that_both_fit_get_different_gpus_and_say_nothing(job):
    first, second = job("first", [node(gpus=4)]), job("second", [node(gpus=4)])
    assert first.wait(needs(2))[0].gpus == ("a0", "a1")
    assert second.wait(needs(2))[0].gpus == ("a2", "a3")
    assert first.events == second.events == []


def test_a_job_says_what_it_waits_for_and_starts_when_the_holder_leaves(job, clock):
    holder, waiter = job("sft of /one", [node(gpus=4)]), job("ppo of /two", [node(gpus=4)])
    holder.wait(needs(3))
    clock.happenings[700] = holder.leave
    assert waiter.wait(needs(2))[0].gpus == ("a0", "a1")

    reason = (
        "It needs 2 GPUs and 10.0 GiB of host memory, and is number 1 in the queue. "
        "sft of /one holds 3 GPUs and 10.0 GiB of host memory."
    )
    assert [event["kind"] for event in waiter.events] == ["phase", "waiting", "waiting", "advance", "note"]
    assert (waiter.events[1]["text"], clock.now) == (reason, 700)


def test_a_small_job_does_not_overtake_a_large_one(job):
    holder, large, small = (job(name, [node(gpus=4)]) for name in ("holder", "large", "small"))
    holder.wait(needs(2))
    assert large.try_to_start(needs(4)) is None and small.try_to_start(needs(1)) is None
    assert "number 2 in the queue" in small.reason and small.reason.endswith("The next to start is large.")
    assert (large.hardware.asked, small.hardware.asked) == ([needs(4)[0]], [])

    holder.leave()
    assert small.try_to_start(needs(1)) is None
    assert large.try_to_start(needs(4)) and large.hardware.asked == []
    assert small.try_to_start(needs(1)) is None and "number 1 in the queue. large holds 4 GPUs" in small.reason


def test_a_job_holds_nothing_until_all_its_nodes_are_free(job):
    nodes = [node("a", 8), node("b", 8)]
    holder, first, second = (job(name, nodes) for name in ("holder", "first", "second"))
    holder.wait(needs(1))
    for waiter in (first, second):
        assert waiter.try_to_start(needs(8, 8)) is None and waiter.ticket.grants == ()
    holder.leave()
    assert second.try_to_start(needs(8, 8)) is None and first.try_to_start(needs(8, 8))


def test_a_job_that_sees_other_gpus_does_not_queue_behind_one_that_waits(job):
    machine = node(gpus=2)
    left = [replace(machine, gpus={"a0": 79 * GIB})]
    right = [replace(machine, gpus={"a1": 79 * GIB})]
    job("holder", left).wait(needs(1))
    assert job("waiter", left).try_to_start(needs(1)) is None
    assert job("other", right).try_to_start(needs(1))[0].gpus == ("a1",)


def test_jobs_without_gpus_wait_only_for_memory_even_if_the_holder_has_not_filled_its_share(job):
    for name in ("one", "two", "three"):
        assert job(name, [node()]).try_to_start(needs(0, memory=300))
    large = job("large", [node()])
    assert large.try_to_start(needs(0, memory=300)) is None
    assert job("small", [node()]).try_to_start(needs(0, memory=1)) is None


@pytest.mark.parametrize("is_holder", [True, False])
def test_a_dead_job_frees_its_place(job, tmp_path, is_holder):
    blocker, dead, waiter = (job(name, [node(gpus=2)]) for name in ("blocker", "dead", "waiter"))
    if not is_holder:
        blocker.wait(needs(2))
    assert bool(dead.try_to_start(needs(2))) is is_holder
    blocker.leave()
    assert waiter.try_to_start(needs(2)) is None

    dead.hardware.board._locks[dead.ticket.id].close()  # as the kernel does
    assert waiter.try_to_start(needs(2))
    assert {path.stem for path in (tmp_path / "queue").iterdir()} == {waiter.ticket.id}


def test_a_suspended_waiter_is_passed_over_and_a_suspended_holder_is_not(job, clock):
    holder, suspended, waiter = (job(name, [node(gpus=1)]) for name in ("holder", "suspended", "waiter"))
    holder.wait(needs(1))
    suspended.try_to_start(needs(1))
    clock.happenings[500] = holder.leave
    assert waiter.wait(needs(1)) and clock.now == 500
    assert suspended.try_to_start(needs(1)) is None


def test_two_jobs_that_take_the_same_gpu_at_once_do_not_both_start(job, monkeypatch):
    slow, quick = job("slow", [node(gpus=1)]), job("quick", [node(gpus=1)])

    def overtaken(*arguments):
        quick._post(grants=(Grant(node="a", gpus=("a0",)),))
        return find_room(*arguments)

    monkeypatch.setattr(turns, "find_room", overtaken)
    assert slow.try_to_start(needs(1)) is None and slow.ticket.grants == ()


def test_memory_that_a_killed_job_still_fills_is_waited_for_but_not_for_ever(job, clock):
    nodes = [node(gpus=1, full_gpus=[0])]
    waiter = job("waiter", nodes)
    assert waiter.wait(needs(1)) is None and clock.now == turns.RELEASE_SECONDS
    assert "other programs have yet to free the memory" in waiter.reason

    clock.happenings[clock.now + 5] = lambda: nodes.__setitem__(0, node(gpus=1))
    assert waiter.wait(needs(1)) and waiter.ticket.number == 1


def test_a_new_node_is_used_and_a_lost_one_has_the_job_planned_again(job, clock):
    nodes = [node("a", 8)]
    job("holder", nodes).wait(needs(8))
    clock.happenings[5] = lambda: nodes.append(node("b", 8))
    assert job("second", nodes).wait(needs(8))[0].node == "b"
    clock.happenings[9] = nodes.pop
    assert job("third", nodes).wait(needs(8, 8)) is None and clock.now == 9


def test_a_job_with_no_patience_names_the_holder(job):
    job("sft of /one", [node(gpus=1)]).wait(needs(1))
    with pytest.raises(InputError, match="sft of /one holds 1 GPU and"):
        job("check", [node(gpus=1)], patience=20).wait(needs(1))


def test_the_plan_sees_the_memory_that_other_jobs_will_give_back():
    (grant,) = find_room(needs(2, memory=600), [node(gpus=2, free=900)], []).values()

    def idle(free):
        (spec,) = idle_specs([node(gpus=2, free=free, full_gpus=[0, 1])], [grant])
        return spec.available_memory / GIB, spec.available_gpu_memory / GIB

    # In the last case, some other program has taken memory since.
    assert [idle(900), idle(350), idle(100)] == [(900, 79), (900, 79), (700, 79)]


def test_shares_find_nodes_whenever_some_assignment_fits():
    nodes = [node("a", 8), node("b", 4), node("c", 2)]
    for counts in itertools.permutations([8, 4, 1]):
        room = find_room(needs(*counts), nodes, [])
        assert [room[counts.index(count)].node for count in (8, 4, 1)] == ["a", "b", "c"]
    assert find_room(needs(8, 8), nodes, []) == "devices"
    assert find_room(needs(8, memory=990), nodes, []) == "memory"


def test_copies_of_a_job_are_counted_by_gpus_and_by_memory():
    nodes = [node("a", 8), node("b", 8)]
    wanted = [needs(2), needs(3), needs(8, 8), needs(1, memory=400)]
    assert [count_copies(shares, nodes) for shares in wanted] == [8, 4, 1, 4]


def test_gpus_that_ray_has_given_away_are_told_from_those_of_the_queue():
    measured = node(gpus=4, full_gpus=[0, 2, 3])
    state = hardware.gpu_node("n", measured, 4, {"GPU": 1}, [Grant(node="n", gpus=("n/0", "n/1"))])
    assert (state.outside_gpus, state.gpus["n/2"]) == ({"n/3"}, 79 * GIB)


def test_a_damaged_or_newer_ticket_stops_nobody(job, tmp_path):
    holder = job("holder", [node(gpus=1)])
    holder.wait(needs(1))
    for text in ("", "[", '{"format": 2, "id": "x", "job": "y"}'):
        (tmp_path / "queue" / f"{holder.ticket.id}.json").write_text(text)
        assert FolderBoard(tmp_path / "queue").tickets() == []


def test_a_folder_that_cannot_be_written_names_the_cure(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="Set RLHF_QUEUE"):
        FolderBoard(tmp_path / "file" / "queue").post(Ticket(id="x", job="y"))
