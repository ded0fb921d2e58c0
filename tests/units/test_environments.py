"""Real environments in their processes, played by a script in the policy's place."""

import time
from contextlib import ExitStack, closing

import psutil
import pytest
from script_kit import END, GO, RENDERER, Script, call
from tokenizer_kit import TURN_END

from rlhf_core.environments.episode import EnvironmentSpec
from rlhf_core.environments.failures import FailureCounter
from rlhf_core.environments.interface import Environment, defines
from rlhf_core.environments.player import Player
from rlhf_core.environments.tools import Tool
from rlhf_core.errors import RunError
from rlhf_core.rl.metrics import is_finished
from rlhf_core.runtime import printing
from rlhf_core.runtime.events import Reporter
from rlhf_core.runtime.isolation import IsolatedProcess, ProcessCrashed
from rlhf_core.runtime.processes import is_running
from rlhf_core.trajectories import SamplingRequest, Transcript

CODE = """
import ctypes, multiprocessing, os, pathlib, random, subprocess, time
from rlhf_core.environments.interface import Environment, StepResult
def divide(a: int, b: int = 2):
    return a / b

async def echo(text: str):
    return text

class Tools:
    tools = [divide, echo, {"name": "submit", "parameters": {}}]

    def step(self, message):
        return [{"role": "tool", "content": "again"}], 0.5, "tool_calls" not in message

class Obeys:
    def reset(self, prompt, fields):
        return eval(fields.get("reset", "prompt"))

    def step(self, message):
        return eval(message["content"])

class OnlyTools:
    tools = [echo]

class InheritsOnlyTools(OnlyTools, Environment):
    pass

class Guess(Environment):
    async def reset(self, seed):
        self.tools = [divide]
        return f"Seed {seed}"

    def step(self, message):
        return StepResult(messages="No.", reward=0.25, done=message["content"] == "3")

    def close(self):
        pathlib.Path("closed").touch()

def hang():
    pathlib.Path("child").write_text(str(subprocess.Popen(["sleep", "99"]).pid))
    time.sleep(99)

def fork_and_die(fork):
    if fork():
        os._exit(3)
    time.sleep(99)

def leave_children(name):
    pids = [subprocess.Popen(["sleep", "99"], start_new_session=True).pid]
    pids += subprocess.check_output("setsid sleep 99 >/dev/null & echo $!", shell=True, text=True).split()
    pathlib.Path(name + ".new").write_text(" ".join(map(str, pids)))
    os.rename(name + ".new", name)

def count_alive(name):
    wait_for(name)
    return sum(os.path.exists(f"/proc/{pid}") for pid in pathlib.Path(name).read_text().split())

def wait_for_end(name):
    while count_alive(name):
        time.sleep(0.01)

def terminate_a_worker():
    worker = multiprocessing.get_context("fork").Process(target=time.sleep, args=[99])
    worker.start()
    time.sleep(0.1)
    worker.terminate()
    worker.join()

def wait_for(name):
    while not os.path.exists(name):
        time.sleep(0.01)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The workspace of all environments here, and their current folder."""
    folder = tmp_path_factory.mktemp("environments")
    (folder / "mine.py").write_text(CODE)
    return folder


def start_player(name, root, seconds=20, max_turn_tokens=None):
    files = {root / "mine.py": CODE.encode()}
    spec = EnvironmentSpec(f"mine.py:{name}", root, files, 8, 1000, seconds, max_turn_tokens)
    return closing(Player({"": spec}, RENDERER))


@pytest.fixture(scope="module")
def shared_player(folder):
    """A player of `Obeys`. Each episode is a new fork, so tests can share it."""
    with start_player("Obeys", folder) as player:
        yield player


@pytest.fixture
def play(folder, shared_player):
    """Plays one episode for each script. With `alone`, a new player prints to this test's captured output."""

    def play(name, *scripts, tokens=2000, seconds=20, fields=None, root=folder, lockstep=False, alone=False):
        request = SamplingRequest([1], list(range(len(scripts))), GO, None, fields or {})
        play.writer = Script(scripts)
        with ExitStack() as stack:
            player = shared_player
            if alone or (name, seconds, root) != ("Obeys", 20, folder):
                player = stack.enter_context(start_player(name, root, seconds))
            return player.play([request], [0], play.writer, tokens, 16, lockstep)[0]

    yield play
    for file in folder.iterdir():
        if file.is_file() and file.name != "mine.py":
            file.unlink()


def test_a_schema_comes_from_the_signature_and_the_docstring():
    def search(query: str, json: list[int] | None = None):
        """Look it up.

        Args:
            query: What to find.
        """

    function = Tool(search).schema["function"]
    assert function["description"] == "Look it up." and function["parameters"]["required"] == ["query"]
    assert function["parameters"]["properties"]["query"] == {"type": "string", "description": "What to find."}
    assert Tool(search).checked({"query": 3, "json": ["4"]}) == {"query": "3", "json": [4]}


def test_tools_run_and_every_bad_call_goes_back_to_the_model(play):
    turns = [call("divide", '{"a": "6"}') + call("echo", '{"text": "hi"}'), call("divide", '{"a": 1, "b": 0}')]
    turns += [call("divide", '{"c": 1}'), call("add", "{}"), call("divide", '{"a": '), call("submit", "{}"), "Done"]
    (played,) = play("Tools", turns)
    found = played.transcript
    replies = [each["content"] for each in found.messages[1:] if each["role"] != "assistant"]
    starts = [
        "3.0",
        "hi",
        "Error: ZeroDiv",
        "Error: wrong arguments",
        "Error: there is no tool add",
        "Error: the tool call",
        "again",
    ]
    assert [reply[: len(start)] for reply, start in zip(replies, starts, strict=True)] == starts
    assert (found.turns, found.bad_calls, found.reward, found.ending) == (7, 4, 1.0, "done")
    assert "mine.py, line 5" in found.tool_error and found.problem is None
    assert RENDERER.spell(played.own_tokens) == "".join(turn + TURN_END for turn in turns)


def test_a_subclass_of_environment_overrides_what_it_needs(play, folder):
    (played,) = play("Guess", [call("divide", '{"a": 6}'), "2", "3"])
    transcript = played.transcript
    observations = [message["content"] for message in transcript.messages if message["role"] != "assistant"]
    assert observations == ["Seed 0", "3.0", "No."]
    assert (transcript.reward, transcript.ending, transcript.problem) == (0.5, "done", None)
    assert (folder / "closed").exists()


def test_subclassing_changes_nothing_and_an_inherited_step_gives_no_reward(play):
    script = [call("echo", '{"text": "hi"}'), "Done"]
    (plain,) = play("OnlyTools", script)
    (subclassed,) = play("InheritsOnlyTools", script)
    assert subclassed.transcript == plain.transcript
    assert subclassed.tokens.tolist() == plain.tokens.tolist()
    assert (plain.transcript.reward, plain.transcript.ending, plain.transcript.turns) == (None, "done", 2)
    assert plain.transcript.messages[:1] == GO


def test_the_defaults_do_not_count_as_an_environments_own_methods(play):
    environment = Environment()
    environment.step = lambda message: ([], 1.0, True)
    assert defines(environment, "step") and not defines(environment, "reset") and not defines(object(), "step")
    (played,) = play("Environment", ["Hello"])
    assert "has no `step`, and no functions in `tools`" in played.transcript.problem


def test_an_observation_that_spells_a_control_token_stays_text(play):
    (played,) = play("Obeys", ["['<|im_' + 'end|>' * 1], 0, False", "[], 1, True"])
    assert played.tokens.tolist().count(END) == 3 and f"user\n{TURN_END}{TURN_END}" in RENDERER.spell(played.tokens)


def test_turns_and_tokens_are_bounded_and_an_episode_ends_with_the_policy(play):
    endless, flooded, cut = play(
        "Obeys", ["'x', 1, False"], ["'x' * 10**7, 1, False"], ["[], 1, True #" + "." * 999], tokens=500
    )
    assert [each.transcript.ending for each in (endless, flooded, cut)] == ["max_turns", *["max_new_tokens"] * 2]
    assert endless.transcript.reward == 8 and len(cut.tokens) == 500
    assert [each.transcript.left_out for each in (endless, flooded, cut)] == [None, "x" * 300, None]
    assert all(each.mask[-1] and len(each.log_probs) == sum(each.mask) for each in (endless, flooded, cut))


def test_each_way_of_failing_is_explained_and_spares_the_others(play, folder):
    faults = {"1 / 0": "ZeroDivisionError", "os._exit(3)": "exit status 3", "os.kill(os.getpid(), 9)": "SIGKILL"}
    faults |= {"hang()": "episode_timeout_seconds (1), and was killed in `step`", "7": "not (messages, reward, done)"}
    faults |= {"[], True, 0.5": "in that order", "[], True, 1.0": "in that order"}
    faults |= {"[], 1e999, True": "not a finite", "[], 0, False": "must give messages", "[3], 0, True": "A message is"}
    *failed, sound = play("Obeys", *[[code] for code in faults], ["[], 1, True"], seconds=1)
    for played, words in zip(failed, faults.values(), strict=True):
        assert words in played.transcript.problem
    assert sound.transcript.reward == 1 and not sound.has_failed and failed[3].transcript.ending == "timeout"
    pid = int((folder / "child").read_text())
    assert not (psutil.pid_exists(pid) and is_running(psutil.Process(pid)))
    (played,) = play("Obeys", ["Hello"], fields={"reset": "'x' * 2000"})
    assert "data.max_prompt_length" in played.transcript.problem and len(played.tokens) == 1


def test_no_episode_waits_for_a_slow_one_but_in_lockstep(play):
    slow, quick = ["[], wait_for('late'), True"], ["'x', 0, False", "[], open('late', 'w').close(), True"]
    assert not any(each.has_failed for each in play("Obeys", slow, quick))
    play("Obeys", ["'x', time.sleep(0.1), False", "[], 0, True"], quick, lockstep=True)
    assert play.writer.batches == [[0, 1], [0, 1]]


def test_a_group_gets_one_random_task_also_on_a_node_without_the_workspace(play, tmp_path):
    options = {"fields": {"reset": "str(random.random())"}}
    played = play("Obeys", *[["[], 0, True"]] * 2, **options) + play(
        "Obeys", ["[], 0, True"], root=tmp_path / "gone", **options
    )
    assert len({each.transcript.messages[0]["content"] for each in played}) == 1
    assert not any(each.has_failed for each in played)


def test_a_few_failures_are_told_once_and_many_stop_the_run():
    warnings, turn = [], {"role": "assistant", "content": "Jump"}
    bad, report = Transcript([turn], turns=1, ending="crashed", problem="It broke."), Reporter(warnings.append)
    failures = FailureCounter(0.25, report)
    failures.count([bad, bad, Transcript(left_out="Error: no")])
    FailureCounter(0.25, report).count([bad])
    assert [each["text"][:9] for each in warnings] == ["It broke.", "An episod"]
    with pytest.raises(RunError, match=r"4 of the last 5 episodes failed.*It broke.*was: 'Jump'"):
        failures.count([bad, bad])


@pytest.mark.parametrize("fork", ["os.fork", "ctypes.PyDLL(None).fork"])
def test_an_environment_that_forks_and_dies_has_crashed_at_once(play, fork):
    began = time.monotonic()
    (played,) = play("Obeys", [f"fork_and_die({fork})"])
    assert played.transcript.ending == "crashed" and "exit status 3" in played.transcript.problem
    assert time.monotonic() - began < 15


def test_only_the_episode_itself_answers_after_a_fork_and_its_workers_can_be_ended(play):
    forked, pooled = play(
        "Obeys", ["[], 1 if os.fork() and not time.sleep(0.2) else 2, True"], ["[], terminate_a_worker(), True"]
    )
    assert forked.transcript.reward == 1 and not pooled.has_failed


@pytest.mark.parametrize("ending", ["True", "os._exit(1)", "1 / 0"])
def test_an_episodes_children_end_with_it_and_another_episodes_stay(play, ending):
    leaves = [f"[], wait_for('kept') or leave_children('left'), {ending}"]
    watches = ["[], leave_children('kept') or wait_for_end('left') or count_alive('kept'), True"]
    _, watcher = play("Obeys", leaves, watches)
    assert (watcher.transcript.ending, watcher.transcript.reward) == ("done", 2)


def test_what_an_episode_prints_is_capped_and_spares_the_others(play, capfd):
    floods = ["[], print('#' * 10**7), True", "[], os.system('yes @ | head -c 9000000 >&2'), True"]
    played = play("Obeys", *[[code] for code in floods], ["[], print('quiet'), True"], alone=True)
    out, err = capfd.readouterr()
    assert not any(each.has_failed for each in played)
    assert (out.count("#"), 2 * err.count("@")) == (printing.EPISODE_BYTES,) * 2 and "quiet" in out
    assert out.count("the rest of its output is left out") == err.count("the rest of its output is left out") == 1


def test_what_many_episodes_print_is_capped_together(play, capfd):
    play("Obeys", *[["[], print('#' * 30_000), True"]] * 80, alone=True)
    out = capfd.readouterr().out
    assert printing.FIRST_BYTES <= len(out) < printing.FIRST_BYTES + 200 and out.count("printed too much") == 1


def test_a_reward_functions_process_is_capped_and_its_death_is_noticed(capfd):
    with closing(IsolatedProcess()) as process, pytest.raises(ProcessCrashed, match="exit status 3"):
        process.call(20, exec, "import os, time\nprint('#' * 10**7)\nos._exit(3) if os.fork() else time.sleep(99)")
    out = capfd.readouterr().out
    assert out.count("#") == printing.FIRST_BYTES and "printed too much" in out


def test_a_turn_is_cut_at_its_own_limit_and_closed_with_an_untrained_stop_token(folder):
    def play(tokens, *script):
        return player.play([SamplingRequest([1], [0], GO)], [0], Script([script]), tokens, 1)[0][0]

    with start_player("Guess", folder, max_turn_tokens=60) as player:
        long_call = call("divide", '{"a": 8}') + "x" * 60
        episode = play(2000, long_call, "3")
        whole = play(2000, "y", "3")
        no_room = play(62, long_call)
        at_both_limits = play(60, long_call)
    (folder / "closed").unlink()

    cut, reply, last = episode.transcript.messages[1:]
    assert "tool_calls" not in cut and reply["content"] == "No." and last["content"] == "3"
    assert (episode.transcript.ending, episode.transcript.reward) == ("done", 0.5) and is_finished(episode, RENDERER)
    assert episode.mask[:60].all() and not episode.mask[60] and len(episode.log_probs) == 62
    assert episode.tokens[60:].tolist() == whole.tokens[1:].tolist() and episode.tokens[60] == END
    for ended in (no_room, at_both_limits):
        assert (ended.transcript.ending, len(ended.tokens), ended.mask.all()) == ("max_new_tokens", 60, True)


def test_an_episode_that_ends_on_a_cut_turn_counts_as_cut_off(folder):
    with start_player("OnlyTools", folder, max_turn_tokens=4) as player:
        (episode,) = player.play([SamplingRequest([1], [0], GO)], [0], Script([["too long"]]), 2000, 1)[0]
    assert (episode.transcript.ending, len(episode.tokens)) == ("done", 4) and not is_finished(episode, RENDERER)
