"""The host's limits, swaps and restarts, with pretended engines on a made-up machine. No test loads a model."""

import asyncio
import fcntl
import functools
import resource
import socket
import threading
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
from tokenizer_kit import tiny_tokenizer

from rlhf_core.config.cluster import SamplerRole
from rlhf_core.config.files import build_settings
from rlhf_core.config.hardware import NodeSpec
from rlhf_core.datasets.render.renderer import Renderer
from rlhf_core.endpoint.chat import ApiError, ChatRequest, Reply
from rlhf_core.environments.dialogue import Dialogue
from rlhf_core.errors import InputError, RunError
from rlhf_core.hosting import backend, devices, engine_process, supervisor
from rlhf_core.hosting.champion import Champion
from rlhf_core.hosting.engine import Engine, turn_for
from rlhf_core.hosting.engine_main import HostConnection
from rlhf_core.hosting.engine_messages import Add, frame
from rlhf_core.hosting.limits import Limits, RateLimit
from rlhf_core.hosting.served_models import ServedModel
from rlhf_core.hosting.sizing import EnginePlan
from rlhf_core.planner import occupancy
from rlhf_core.planner.occupancy import NodeShare, NodeState
from rlhf_core.runtime.events import Reporter
from rlhf_core.runtime.tickets import FolderBoard, Grant, Ticket

GIB = 2**30


@functools.cache
def dialogue(adds_bos=False):
    return Dialogue(Renderer(tiny_tokenizer(chat=True, adds_bos=adds_bos)))


def model(name, gib=32):
    """Only the second model's prompts begin with BOS."""
    plan = EnginePlan(SamplerRole(batch_size=2), 100, NodeShare(1, gpu_bytes=gib * GIB))
    return ServedModel(name, Path("/no/such/folder"), dialogue(name == "round-0002"), 13, plan, {})


def request(text="hi", **options):
    return ChatRequest([{"role": "user", "content": text}], **options)


async def until(condition):
    async with asyncio.timeout(120):
        while not condition():
            await asyncio.sleep(0.001)


class PretendedEngine(Engine):
    """It writes a reply only when the test says so."""

    def __init__(self, rig, served, gpus):
        super().__init__(served, gpus)
        self.rig, self.turns, self.holds_memory = rig, {}, False
        rig.engines.append(self)

    async def load(self):
        self.holds_memory = True
        assert min(self.rig.measure().gpus.values()) >= 0
        await until(lambda: self.model.name not in self.rig.slow)
        if self.model.name in self.rig.broken:
            raise RunError("Its weights are damaged.")

    def send(self, message):
        if isinstance(message, Add):
            self.turns[message.turn.episode] = message
        else:
            self.finish(message.number)

    def finish(self, *numbers):
        for number in numbers or list(self.turns):
            del self.turns[number]
            self.receive(number, Reply(self.model.name, "stop", 1))

    async def stop(self):
        self.holds_memory = False
        self.fail("stopped")


class Rig:
    def __init__(self, gpus, gib):
        self.gpus, self.gib = gpus, gib
        self.engines, self.said, self.slow, self.broken = [], [], set(), set()
        self.champion = "round-0001"

    def measure(self, limit=None):
        free = {f"gpu{index}": 80 * GIB for index in range(self.gpus)}
        for engine in self.engines:
            free[engine.gpus[0]] -= engine.holds_memory * engine.model.plan.needs.gpu_bytes
        return NodeState("here", NodeSpec(gpus=self.gpus, gpu_memory=80 * GIB, memory=1000 * GIB), free)

    def open(self, champion):
        if champion.name == "missing":
            raise InputError("It is not in DVC's cache.")
        return model(champion.name, self.gib)

    def ask(self, text="hi"):
        async def events():
            return [event async for event in self.backend.answer("key", request(text))]

        return asyncio.create_task(events())

    def has_said(self, text):
        return sum(text in line for line in self.said)


@pytest.fixture
def running(monkeypatch, tmp_path):
    monkeypatch.setenv("RLHF_QUEUE", str(tmp_path))
    monkeypatch.setattr(supervisor, "POLL_SECONDS", 0.001)
    monkeypatch.setattr(supervisor, "RELOAD_SECONDS", 0)

    @asynccontextmanager
    async def running(gpus=1, gib=32, **limits):
        rig = Rig(gpus, gib)
        monkeypatch.setattr(devices, "measure_this_machine", rig.measure)
        monkeypatch.setattr(occupancy, "measure_this_machine", rig.measure)
        report = Reporter(lambda event: rig.said.append(event["text"]))
        first = Champion(rig.champion, None)
        rig.backend = backend.HostBackend("key", Limits(**limits), rig.open(first))
        following = supervisor.Following(lambda: Champion(rig.champion, None), rig.open, first)
        room = devices.Devices("the host", gpus, report)
        keeper = supervisor.Supervisor(rig.backend, functools.partial(PretendedEngine, rig), room, report, 1, following)
        rig.task = asyncio.create_task(keeper.run(room.wait_for(rig.backend.model.plan.needs)))
        await until(lambda: rig.has_said("Serving"))
        try:
            yield rig
        finally:
            rig.task.cancel()
            await asyncio.wait([rig.task])
            room.close()
        assert not any(engine.holds_memory for engine in rig.engines) and not FolderBoard().tickets()

    return running


def in_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(test(**fixtures))

    return run


async def writer_of(asked):
    started, reply = await asked
    assert started.model == reply.content
    return started.model


async def refusal(asked):
    with pytest.raises(ApiError) as raised:
        await asked
    return raised.value.cause


@in_loop
async def test_a_prompt_is_counted_without_an_engine():
    host = backend.HostBackend("key", Limits(max_waiting=0), model("round-0001"))
    (started,) = [event async for event in host.answer("key", request(only_counts=True))]
    assert started.prompt_tokens == len(dialogue().first_prompt(request().messages, None))


def left_for_jobs():
    node = occupancy.idle_machine()
    return node.gpus, node.available_gpu_memory / GIB


@pytest.mark.parametrize(
    ("gpus", "gib", "new_gpu", "left"), [(1, 32, 0, (1, 48)), (4, 32, 0, (3, 80)), (2, 72, 1, (1, 80))]
)
@in_loop
async def test_a_new_champion_loads_beside_the_old_one_which_finishes_its_replies(running, gpus, gib, new_gpu, left):
    async with running(gpus, gib) as rig:
        assert left_for_jobs() == left
        rig.slow.add("round-0002")
        rig.champion = "round-0002"
        await until(lambda: len(rig.engines) == 2)
        old, new = rig.engines
        during_load = rig.ask()
        await until(lambda: old.turns)
        assert left_for_jobs() == left  # so a round that starts now is not refused

        rig.slow.clear()
        await until(lambda: rig.backend.model_name() == "round-0002")
        after_load = rig.ask()
        await until(lambda: new.turns)
        new.finish()
        assert await writer_of(after_load) == "round-0002" and old.holds_memory
        old.finish()
        assert await writer_of(during_load) == "round-0001"
        await until(lambda: not occupancy.grants_of(FolderBoard().tickets()))
        assert [ticket.kept_gpus for ticket in FolderBoard().tickets()] == [{f"gpu{new_gpu}": gib * GIB}]
        assert not old.holds_memory and left_for_jobs() == left


@pytest.mark.parametrize("is_round_running", [False, True])
@in_loop
async def test_without_room_requests_wait_while_the_old_model_drains_and_makes_way(running, is_round_running):
    async with running(gib=32 if is_round_running else 72) as rig:
        board, job = FolderBoard(), Ticket(id="job", job="dpo", grants=(Grant(node="here", gpus=("gpu0",)),))
        if is_round_running:
            board.post(job)
        (old,) = rig.engines
        before = rig.ask()
        await until(lambda: old.turns)
        rig.champion = "round-0002"
        await until(lambda: rig.has_said("new requests wait"))
        held = rig.ask()
        await until(lambda: rig.backend._head_of_line.locked())
        assert len(rig.engines) == 1 and len(old.turns) == 1

        old.finish()
        await until(lambda: len(rig.engines) == 2 and rig.engines[1].turns)
        assert rig.engines[1].turns[0].turn.tokens == dialogue(True).first_prompt(request().messages, None)
        rig.engines[1].finish()
        assert [await writer_of(before), await writer_of(held)] == ["round-0001", "round-0002"]
        board.remove(job)


@pytest.mark.parametrize(("champion", "gib", "engines"), [("missing", 32, 1), ("bad", 32, 2), ("bad", 72, 3)])
@in_loop
async def test_the_old_model_goes_on_if_the_champion_does_not_load(running, champion, gib, engines):
    async with running(gib=gib) as rig:
        rig.broken.add("bad")
        rig.champion = champion
        await until(lambda: rig.has_said(f"Still serving round-0001, in place of the champion, {champion}. It"))
        asked = rig.ask()
        await until(lambda: any(engine.turns for engine in rig.engines))
        (engine,) = [engine for engine in rig.engines if engine.holds_memory]
        engine.finish()
        assert await writer_of(asked) == "round-0001"
        assert len(rig.engines) == engines and not occupancy.grants_of(FolderBoard().tickets())

        rig.champion = "round-0003"
        await until(lambda: rig.backend.model_name() == "round-0003")
        assert rig.has_said("Still serving") == 1


@in_loop
async def test_a_dead_engine_fails_only_its_own_replies_and_is_restarted_until_it_no_longer_loads(running):
    async with running() as rig:
        begun = [rig.ask(), rig.ask()]
        await until(lambda: len(rig.engines[0].turns) == 2)
        waiting = rig.ask()
        rig.engines[0].fail("Its process was killed.")
        assert [await refusal(asked) for asked in begun] == ["server", "server"]
        await until(lambda: len(rig.engines) == 2 and rig.engines[1].turns)
        rig.engines[1].finish()
        assert await writer_of(waiting) == "round-0001" and rig.has_said("started again. Its process was killed.")

        rig.broken.add("round-0001")
        rig.engines[1].fail("Again.")
        assert await refusal(rig.ask()) == "server"
        with pytest.raises(RunError, match=r"cannot load round-0001 again\. Its weights are damaged"):
            await rig.task
        assert len(rig.engines) == 4


@in_loop
async def test_requests_wait_up_to_a_limit_leave_with_their_clients_and_end_before_the_host(running):
    async with running(max_waiting=1) as rig:
        (engine,) = rig.engines
        recorded = []
        rig.backend.record = lambda *exchange: recorded.append(exchange)
        first = rig.ask("first")
        await until(lambda: engine.turns)
        second = rig.ask("second")
        await until(lambda: len(engine.turns) == 2)
        assert [await refusal(rig.ask("x" * length)) for length in (90, 5000)] == ["context_length"] * 2
        third = rig.ask("third")
        assert await refusal(rig.ask()) == "overloaded"

        first.cancel()
        await until(lambda: 0 in engine.turns and engine.turns[0].request == request("third"))
        closing = asyncio.create_task(rig.backend.close())
        assert await refusal(rig.ask()) == "overloaded" and not closing.done()
        engine.finish(1, 0)
        await closing
        expected = [(await second, "second"), (await third, "third")]
        assert recorded == [(started.id, "round-0001", request(text), reply) for (started, reply), text in expected]


@in_loop
async def test_a_prompt_that_is_slow_to_tokenise_holds_up_no_other(running, monkeypatch):
    may_end, tokenise = threading.Event(), backend.prompt_tokens

    def slowly(dialogue, asked):
        assert asked != request("long") or may_end.wait(120)
        return tokenise(dialogue, asked)

    monkeypatch.setattr(backend, "prompt_tokens", slowly)
    async with running() as rig:
        slow, quick = rig.ask("long"), rig.ask()
        await until(lambda: rig.engines[0].turns)
        rig.engines[0].finish()
        await quick
        assert not slow.done()
        slow.cancel()
        may_end.set()


def test_only_the_key_is_let_in_and_only_so_often():
    host = backend.HostBackend("key", Limits(requests_per_minute=1), model("sft"))
    for key in ("", "ke", "key ", "kéy\udc80"):
        with pytest.raises(ApiError, match="not this host's"):
            host.admit(key)
    host.admit("key")
    with pytest.raises(ApiError, match="--requests-per-minute"):
        host.admit("key")

    clock = SimpleNamespace(now=0)
    rate, waits = RateLimit(2, lambda: clock.now), []
    for clock.now in (0, 20, 30, 59.5, 60, 61, 80):
        try:
            rate.count()
            waits.append(None)
        except ApiError as error:
            waits.append(error.retry_after)
    assert waits == [None, None, 30, 1, None, 19, None]


def test_a_turn_has_its_requests_sampling_and_ends_with_the_context():
    asked = request(temperature=0.5, top_p=0.9, top_k=7, seed=3, max_tokens=20)
    turn = turn_for(0, [1] * 30, asked, model("sft"))
    assert (turn.limit, turn.seed) == (20, 3)
    assert (turn.sampling.temperature, turn.sampling.top_p, turn.sampling.top_k) == (0.5, 0.9, 7)
    assert turn_for(0, [1] * 30, replace(asked, max_tokens=4096), model("sft")).limit == 70
    plain = turn_for(0, [1] * 30, request(), model("sft"))
    assert (plain.limit, plain.sampling.temperature, plain.sampling.is_truncated) == (70, 1, False)


def test_an_engine_that_starts_beside_a_thousand_open_connections_reads_its_socket():
    """The engine inherits the number that its socket has in the host, and `select` takes none above 1,023."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, 2048), hard_limit))
    hosts_end, engines_end = socket.socketpair()
    with hosts_end, engines_end, socket.socket(fileno=fcntl.fcntl(engines_end, fcntl.F_DUPFD, 1100)) as inherited:
        host = HostConnection(inherited)
        assert not host.has_message(0)
        hosts_end.sendall(frame("hello"))
        assert host.has_message(60)
        assert host.receive() == "hello"


def test_an_engine_that_does_not_load_in_time_is_given_up(monkeypatch):
    monkeypatch.setattr(engine_process, "LOAD_SECONDS", 0.01)
    monkeypatch.setattr(ServedModel, "require_unchanged", lambda self: None)

    async def load():
        engine = engine_process.EngineProcess(build_settings({"stall_seconds": None}), model("round-0001"), ())
        try:
            await engine.load()
        finally:
            await engine.stop()

    with pytest.raises(RunError, match=r"round-0001 did not load in 0\.01 seconds"):
        asyncio.run(load())
