"""Real agents' programs against the endpoint in training, with a sampler that writes what it is told to."""

import random
import signal
from contextlib import closing
from dataclasses import replace

import numpy as np
import psutil
import pytest
from agent_kit import CLIENT, QUICK_PYTHON, ScriptedTurns
from tokenizer_kit import TURN_END, tiny_tokenizer

from rlhf_core.agents.calls import Call
from rlhf_core.agents.player import AgentPlayer
from rlhf_core.agents.spec import AgentSpec
from rlhf_core.agents.token_tree import as_trajectory, in_order
from rlhf_core.datasets.render.renderer import Renderer
from rlhf_core.environments.failures import FailureCounter
from rlhf_core.errors import InputError, RunError
from rlhf_core.runtime.events import Reporter
from rlhf_core.runtime.processes import is_running
from rlhf_core.trajectories import SamplingRequest, Trajectory, Transcript

TOKENIZER = tiny_tokenizer(chat=True)
TOKENIZER.eos_token = TURN_END
RENDERER = Renderer(TOKENIZER)
GO = [{"role": "user", "content": "Go"}]
#: The agent runs the code that its row gives it.
OBEYS = CLIENT + 'exec(task["fields"]["code"])\n'


def spec_of(root, command=(*QUICK_PYTHON, "agent.py"), **changes):
    spec = AgentSpec(command, root, {root / "agent.py": OBEYS.encode()}, 8, None, 2000, 300, 64)
    return replace(spec, **changes)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    (folder / "agent.py").write_text(OBEYS)
    return folder


@pytest.fixture(scope="module")
def player(folder):
    specs = {"": spec_of(folder), "with packages": spec_of(folder, ("python", "agent.py"))}
    with closing(AgentPlayer(specs, RENDERER)) as player:
        yield player


def request_for(code, task="", episodes=1):
    return SamplingRequest([1], list(range(episodes)), GO, None, {"code": code}, task)


@pytest.fixture
def play(player, monkeypatch):
    def play(code, script=lambda prompt: "Yes", task="", tokens=2000, positions=None, **changes):
        monkeypatch.setitem(player.specs, task, replace(player.specs[task], **changes))
        play.writer = ScriptedTurns(RENDERER, script)
        play.writer.positions = positions
        (episode,) = player.play([request_for(code, task)], [0], play.writer, tokens, 4)[0]
        assert not play.writer.cached and not play.writer.is_busy
        return episode

    return play


def contexts(episode):
    """Each trained token with all that it attends to, read off the tree."""
    tokens = [*episode.prompt, *episode.tokens.tolist()]
    parents = {branch.start: branch.parent for branch in episode.branches}
    paths = {-1: ()}
    for index, token in enumerate(tokens):
        paths[index] = (*paths[parents.get(index, index - 1)], token)
    return sorted(paths[len(episode.prompt) + index] for index in np.flatnonzero(episode.mask))


def sampled_contexts(writer):
    paths = []
    for turn in writer.requests:
        text = writer.script(RENDERER.spell(turn.tokens))
        written = [*RENDERER.encoder.plain([text])[0], RENDERER.terminator][: turn.limit]
        paths += [(*turn.tokens, *written[: count + 1]) for count in range(len(written))]
    return sorted(paths)


@pytest.mark.parametrize("seed", range(30))
def test_each_sampled_token_is_trained_once_in_its_own_context_in_any_order_of_arrival(seed):
    chance, calls, expected = random.Random(seed), [], []
    for number in range(chance.randint(1, 8)):
        known = chance.choice([[], *(call.path.tolist() for call in calls)])
        prompt = known[: chance.randint(0, len(known))] + chance.choices(range(3), k=chance.randint(0, 3)) or [0]
        turn = chance.choices(range(3), k=chance.randint(1, 3))
        calls.append(Call(None, np.array(prompt, np.int32), None, number, 0, Trajectory.of(turn, [-t for t in turn])))
        expected += [(*prompt, *turn[: count + 1]) for count in range(len(turn))]

    episode = as_trajectory(in_order(calls, by_time=False), Transcript())
    assert contexts(episode) == sorted(expected)
    assert (episode.log_probs == -episode.own_tokens).all()
    distinct = {tuple(call.path[: count + 1]) for call in calls for count in range(len(call.path))}
    assert len(episode.prompt) + len(episode.tokens) <= len(distinct) + len(expected)
    assert np.count_nonzero(~episode.mask) + len(episode.prompt) <= len(distinct)

    chance.shuffle(calls)
    again = as_trajectory(in_order(calls, by_time=False), Transcript())
    assert (again.tokens.tolist(), again.branches) == (episode.tokens.tolist(), episode.branches)


def test_a_conversation_keeps_its_tokens_though_the_client_drops_the_reasoning(play):
    episode = play(
        "first = ask(task['messages']); ask([*task['messages'], first, user('More')]); print('{\"reward\": 2}')",
        lambda prompt: "<think>Hm</think> Yes ",
    )
    assert not episode.branches and contexts(episode) == sampled_contexts(play.writer)
    assert RENDERER.spell(episode.tokens.tolist()).count("<think>Hm</think> Yes ") == 2
    assert [turn.episode for turn in play.writer.requests] == [0, 0]  # the second turn had the first one's cache
    transcript = episode.transcript
    assert (transcript.reward, transcript.ending, transcript.turns, transcript.opening) == (2, "done", 2, 1)
    assert transcript.messages[-1] == {"role": "assistant", "content": "Yes ", "reasoning": "Hm"}


SUMMARISES = """
rules = {"role": "system", "content": "Long rules"}
ask([rules, user("One")])
first = ask([rules, user("One")])
at_once(*([rules, user("One"), first, user(text)] for text in "AB"))
ask([rules, user("One"), {**first, "content": "Edited"}, user("C")])
ask([rules, user("A summary")])
"""


@pytest.mark.parametrize("needs_time_order", [False, True])
def test_retries_parallel_calls_edits_and_summaries_are_branches_of_one_episode(play, needs_time_order):
    episode = play(SUMMARISES, needs_time_order=needs_time_order)
    assert contexts(episode) == sampled_contexts(play.writer)
    text = RENDERER.spell([*episode.prompt, *episode.tokens.tolist()])
    assert text.count("Long rules") == 1 and text.count("One") == 1
    assert RENDERER.decode(episode.tokens[episode.last_turn_start :].tolist()) == "Yes"
    assert (text.index("Edited") > text.index("B<")) == needs_time_order

    transcript = episode.transcript
    assert [message["content"] for message in transcript.messages] == ["Long rules", "A summary", "Yes"]
    assert (transcript.turns, len(transcript.other_conversations), transcript.reward) == (6, 4, None)
    assert len({turn.seed for turn in play.writer.requests}) == 6


def test_a_turn_that_met_a_stop_string_is_not_gone_on_from(play):
    code = "first = ask(task['messages'], stop=['!']); ask([*task['messages'], first, user('More')])"
    episode = play(code, lambda prompt: "Yes! No")
    assert "!" not in RENDERER.spell(play.writer.requests[1].tokens)
    assert RENDERER.spell(episode.own_tokens.tolist()) == f"Yes!Yes! No{TURN_END}"


def test_a_turn_that_the_agent_gave_up_is_not_trained(play):
    code = """
with send([user("Slow")], stream=True) as connection:
    connection.recv(1)
ask([user("Quick")])
"""
    episode = play(code, lambda prompt: "a" * 10**6 if "Slow" in prompt else "Yes", tokens=10**7)
    assert RENDERER.decode(episode.own_tokens.tolist()) == "Yes" and episode.transcript.ending == "done"


FOR_EVER = """
messages = task["messages"]
while True:
    messages += [ask(messages), user("More")]
"""


@pytest.mark.parametrize(
    ("limits", "ending", "turns"),
    [
        ({"max_turns": 3}, "max_turns", 3),
        ({"tokens": 40}, "max_new_tokens", 2),
        ({"tokens": 2}, "max_new_tokens", 1),
    ],
)
def test_an_episode_at_its_limit_is_cut_off_and_scored(play, limits, ending, turns):
    episode = play(FOR_EVER, gives_only_reward=True, **limits)
    transcript = episode.transcript
    assert (transcript.ending, transcript.turns, transcript.problem, transcript.reward) == (ending, turns, None, 0)
    assert len(episode.tokens) <= limits.get("tokens", 2000)


@pytest.mark.parametrize("positions", [None, 200])
def test_a_request_past_the_episodes_tokens_cuts_it_off_whatever_the_samplers_context(play, positions):
    code = "ask([user('a')]); ask([user('b' * 300)])"
    transcript = play(code, tokens=100, positions=positions, prompt_limit=100).transcript
    assert (transcript.ending, transcript.problem) == ("max_new_tokens", None)


def test_an_agent_that_calls_on_past_its_limit_is_ended(play):
    code = "while True:\n    try: ask([user('Go')])\n    except RuntimeError: pass"
    assert play(code, max_turns=2).transcript.ending == "max_turns"


def test_a_turn_keeps_to_the_least_of_its_limits(play):
    code = "ask([user('a')], max_tokens=3); ask([user('b')], max_tokens=9); ask([user('c' * 10)])"
    episode = play(code, lambda prompt: "a" * 50, max_turn_tokens=5, positions=32)
    assert episode.transcript.ending == "turn_limit"
    assert [turn.limit for turn in play.writer.requests] == [3, 5, 32 - len(play.writer.requests[2].tokens)]
    assert "maximum context length is 32" in play("ask([user('c' * 99)])", positions=32).transcript.problem


def test_a_last_turn_of_the_length_that_the_agent_asked_for_is_not_cut_off(play):
    assert play("ask([user('a')], max_tokens=1)", lambda prompt: "a" * 50).transcript.ending == "done"


def test_running_into_a_limit_never_beats_a_negative_reward(player, folder, monkeypatch):
    code = """
import os
ask(task["messages"])
try:
    os.mkdir("first")
except FileExistsError:
    ask([user("b" * 999)])
print('{"reward": -3}')
"""
    monkeypatch.setitem(player.specs, "", replace(player.specs[""], gives_only_reward=True))
    writer = ScriptedTurns(RENDERER, lambda prompt: "Yes")
    group = player.play([request_for(code, episodes=2)], [0], writer, 100, 1)[0]
    outcomes = [(episode.transcript.ending, episode.transcript.reward) for episode in group]
    assert outcomes == [("done", -3), ("max_new_tokens", -3)]


def test_an_episodes_length_is_what_follows_its_first_request_however_the_calls_are_laid_out(play):
    lengths = set()
    for first, second in ("ab", "ba"):
        episode = play(f"ask([user('{first}' * 500)]); ask([user('{second}')]); ask([user('c')])", tokens=100)
        first_request = play.writer.requests[0].tokens
        assert episode.new_tokens == len(episode.prompt) + len(episode.tokens) - len(first_request)
        lengths.add(episode.new_tokens)
    assert len(lengths) == 1 and max(lengths) < 100


def test_parallel_calls_share_the_episodes_tokens(play):
    episode = play("at_once([user('a')], [user('b')], [user('c')])", lambda prompt: "a" * 5000, tokens=3000)
    assert len(episode.tokens) <= 3000 and episode.transcript.ending == "max_new_tokens"


@pytest.mark.parametrize(
    ("code", "changes", "problem"),
    [
        ("ask(task['messages']); 1 / 0", {}, "exit status 1. Its last error was: ZeroDivisionError"),
        ("ask(task['messages']); os.kill(os.getpid(), 11)", {}, "crashed with SIGSEGV"),
        ("print('{\"reward\": 1}')", {}, "ended without a turn of the policy"),
        ("time.sleep(600)", {"seconds": 0.3}, "took more than episode_timeout_seconds (0.3)"),
        ("ask([user('a' * 99)])", {"prompt_limit": 50}, "data.max_prompt_length"),
        ("ask(task['messages']); print({'reward': 1})", {}, "A reward has to be JSON"),
        ("ask(task['messages']); print('{\"reward\": NaN}')", {}, "finite number"),
        ('ask(task["messages"]); print(\'{"reward": "1"}\')', {}, "finite number"),
        ("ask(task['messages']); print('{\"reward\": 1}'); print('Bye')", {}, "printed more after its reward"),
        ("ask(task['messages'])\n\nimport json; json.loads('')", {}, "(<string>, line 3)"),
        ("ask(task['messages'])", {"gives_only_reward": True}, "its task has no other reward"),
    ],
)
def test_a_failed_agent_is_unscored_and_keeps_its_place(play, code, changes, problem):
    episode = play(code, **changes)
    assert episode.has_failed and problem in episode.transcript.problem
    assert episode.transcript.reward is None and len(episode.own_tokens) == len(episode.log_probs) > 0


@pytest.mark.parametrize("last", ["pass", "1 / 0", "while True: send([user('a')]).recv(1)"])
def test_no_process_outlives_its_agent(play, folder, last):
    code = f"""
import subprocess
child = subprocess.Popen(["sleep", "600"], start_new_session=True)
open("pids", "w").write(f"{{os.getpid()}} {{child.pid}}")
ask(task["messages"])
{last}
"""
    play(code, max_turns=1)
    for pid in map(int, (folder / "pids").read_text().split()):
        assert not psutil.pid_exists(pid) or not is_running(psutil.Process(pid))


def test_a_key_works_only_during_its_own_episode(play, folder):
    play("open('key', 'w').write(os.environ['OPENAI_API_KEY']); ask(task['messages'])")
    episode = play("os.environ['OPENAI_API_KEY'] = open('key').read(); ask(task['messages'])")
    assert "belongs to no running episode" in episode.transcript.problem


def test_an_agent_that_a_schedulers_notice_has_killed_plays_again(play, folder):
    code = f"""
ask(task["messages"])
if not os.path.exists("noticed"):
    open("noticed", "w").close()
    os.kill(os.getppid(), {int(signal.SIGTERM)})
    os.kill(os.getpid(), {int(signal.SIGTERM)})
"""
    episode = play(code)
    assert (episode.transcript.problem, episode.transcript.turns) == (None, 1)
    assert len({turn.seed for turn in play.writer.requests}) == 1 and len(play.writer.requests) == 2


@pytest.mark.parametrize("lockstep", [False, True])
def test_many_agents_take_their_places_in_turn(player, lockstep):
    code = "first = ask(task['messages']); ask([user(first['content'])]); print(json.dumps({'reward': 1}))"
    writer = ScriptedTurns(RENDERER, lambda prompt: "Yes")
    played = player.play([request_for(code, episodes=3)] * 3, [0, 2], writer, 200, 4, lockstep)
    assert {index: [each.transcript.reward for each in group] for index, group in played.items()} == {
        0: [1, 1, 1],
        2: [1, 1, 1],
    }


def test_a_trial_runs_up_to_the_first_call(player, folder):
    assert player.try_out(request_for("ask(task['messages']); open('went on', 'w')")) is None
    assert not (folder / "went on").exists()
    assert "No module named 'absent'" in player.try_out(request_for("import absent"))


def test_a_trial_counts_a_long_prompt_and_does_not_take_that_for_the_first_call(player):
    code = """
from urllib.request import Request, urlopen
body = json.dumps({"messages": [user("x" * 3000)]}).encode()
url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/messages/count_tokens"
counted = json.load(urlopen(Request(url, body, {"x-api-key": os.environ["ANTHROPIC_API_KEY"]})))
assert counted["input_tokens"] > 3000
ask(task["messages"])
"""
    assert player.try_out(request_for(code)) is None


def test_a_node_without_the_workspace_gets_the_agents_files(tmp_path):
    spec = spec_of(tmp_path / "elsewhere")
    with closing(AgentPlayer({"": spec}, RENDERER)) as player:
        assert player.try_out(request_for("ask(task['messages'])")) is None
    with pytest.raises(InputError, match=r"write \[python, agent\.py\]"):
        AgentPlayer({"": replace(spec, command=("agent.py",))}, RENDERER)


#: Each client streams a call of the tool, and then gets the answer to its result.
REAL_CLIENTS = """
import asyncio
import agents, anthropic, openai

schema = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
answers = []

tools = [{"type": "function", "function": {"name": "double", "parameters": schema}}]
client, messages = openai.OpenAI(), [user("Chat")]
with client.chat.completions.stream(model="gpt", messages=messages, tools=tools, temperature=0) as stream:
    message = stream.get_final_completion().choices[0].message
(call,) = message.tool_calls
assert json.loads(call.function.arguments) == {"a": 21}
messages += [message, {"role": "tool", "tool_call_id": call.id, "content": "42"}]
answers.append(client.chat.completions.create(model="gpt", messages=messages, tools=tools).choices[0].message.content)

options = {"model": "claude", "max_tokens": 200, "tools": [{"name": "double", "input_schema": schema}]}
client, messages = anthropic.Anthropic(), [user("Messages")]
assert client.messages.count_tokens(model="claude", messages=messages).input_tokens > len("Messages")
with client.messages.stream(messages=messages, **options) as stream:
    message = stream.get_final_message()
result = {"type": "tool_result", "tool_use_id": message.content[-1].id, "content": "42"}
messages += [{"role": "assistant", "content": message.content}, user([result])]
answers.append(client.messages.create(messages=messages, **options).content[-1].text)


@agents.function_tool
def double(a: int) -> int:
    return 2 * a


async def use_framework():
    run = agents.Runner.run_streamed(agents.Agent("Doubler", instructions="Be brief.", tools=[double]), "Responses")
    async for _ in run.stream_events():
        pass
    return run.final_output


answers.append(asyncio.run(use_framework()))
print(json.dumps({"reward": answers.count("It is 42.")}))
"""


@pytest.mark.slow
def test_the_real_clients_and_a_framework_run_unchanged_and_their_conversations_are_recognised(play):
    def script(prompt):
        if "tool\n42" in prompt:
            return "<think>Done</think>It is 42."
        return '<think>Hm</think>Well.<call>{"name":"double",  "arguments":{"a":21}}</call>'

    episode = play(REAL_CLIENTS, script, task="with packages", tokens=5000, max_turns=6)
    assert (episode.transcript.problem, episode.transcript.reward, episode.transcript.turns) == (None, 3, 6)
    assert len(episode.transcript.other_conversations) == 2
    assert contexts(episode) == sampled_contexts(play.writer)
    assert all(turn.sampling is None for turn in play.writer.requests)


def test_the_error_for_too_many_failures_names_the_two_commonest_causes():
    episodes = [Transcript(problem=problem) for problem in ["Hung."] * 3 + ["Crashed."] * 2 + ["Rare."]]
    with pytest.raises(RunError, match=r"3 of them had this cause: Hung\.\n2 had this cause: Crashed\.$"):
        FailureCounter(0.5, Reporter()).count(episodes)
