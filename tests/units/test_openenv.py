"""Episodes on a small server that speaks OpenEnv's protocol, played by a script in the policy's place."""

import json
from contextlib import suppress
from typing import Literal

import pytest
from fastapi import FastAPI, WebSocket, WebSocketDisconnect
from pydantic import BaseModel, ValidationError
from script_kit import call, dead_url, player_of, replies, serving, transcripts

pytestmark = pytest.mark.slow

SECRET = "hf_0123456789"
ENVIRONMENTS = """
from rlhf_core.environments.openenv import OpenEnv

class Plain(OpenEnv):
    headers = {"Authorization": "Bearer ${OPENENV_SECRET}"}

    def reset(self, prompt, messages, fields, seed):
        vars(self).update(fields)
        return super().reset(prompt, messages, fields, seed)

class Custom(Plain):
    def reset_arguments(self, fields, seed):
        return {"seed": fields["secret"]}

    def action(self, text):
        return {"number": int(text.removeprefix("I say "))}

    def text(self, observation):
        return observation["hint"].upper()
"""
TOOL = {"name": "say", "description": "Say it.", "input_schema": {"type": "object", "properties": {"word": {}}}}


class Action(BaseModel, extra="forbid"):
    metadata: dict = {}


class Guess(Action):
    number: int

    def play(self, seed):
        if self.number < 0:
            raise RuntimeError(f"bad key {SECRET}")
        if self.number == seed:
            return {"hint": "Right"}, True, True
        return {"hint": "Wrong", "metadata": {"secret": seed}, "unused": None}, None, False


class Move(Action):
    kind: Literal["walk", "stop"]
    steps: int = 1

    def play(self, seed):
        return {"at": self.steps, "seen": []}, self.steps / 4, self.kind == "stop"


class CallTool(Action):
    type: Literal["call_tool"] = "call_tool"
    tool_name: str
    arguments: dict = {}

    def play(self, seed):
        word = self.arguments["word"]
        observation = {"tool_name": "say", "result": None, "error": None}
        if word.endswith("_error"):
            return observation | {"error": {"error_type": word, "message": "It broke."}}, -0.25, False
        result = {"content": [{"type": "text", "text": word}], "structured_content": {}, "is_error": word == "no"}
        return observation | {"result": result}, 1, word == "end"


class Server:
    """Has the messages, error codes and order of events of the server in the package `openenv`."""

    def __init__(self):
        self.limit = 16
        self.sessions = 0
        self.app = FastAPI()
        self.app.get("/{game}/schema")(self.schema)
        self.app.websocket("/{game}/ws")(self.session)

    def schema(self, game: str):
        return {"action": globals()[game].model_json_schema()}

    async def session(self, socket: WebSocket, game: str):
        assert socket.headers["authorization"] == f"Bearer {SECRET}"
        await socket.accept()
        if self.sessions >= self.limit:
            await socket.send_json(error("CAPACITY_REACHED", "Server at capacity", max_sessions=self.limit))
            return await socket.close()

        self.sessions += 1
        state = {}
        with suppress(WebSocketDisconnect):
            try:
                while (message := await socket.receive_json())["type"] != "close":
                    if message["data"] == {"number": 999}:
                        break
                    await socket.send_json(answer(globals()[game], message, state))
            finally:
                self.sessions -= 1
            await socket.close()


def error(code, message, **more):
    return {"type": "error", "data": {"message": message, "code": code, **more}}


def observed(observation, reward=None, done=False):
    return {"type": "observation", "data": {"observation": observation, "reward": reward, "done": done}}


def answer(action_class, message, state):
    if message["type"] == "reset":
        state["seed"] = message["data"]["seed"]
        return observed({"hint": "Begin", "metadata": dict(state)}, reward=100)
    if action_class is CallTool and message["data"] == {"type": "list_tools"}:
        return observed({"tools": [TOOL]})
    try:
        return observed(*action_class(**message["data"]).play(state["seed"]))
    except ValidationError as problem:
        return error("VALIDATION_ERROR", "Invalid message", errors=problem.errors())
    except RuntimeError as problem:
        return error("EXECUTION_ERROR", str(problem))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("openenv")
    (folder / "mine.py").write_text(ENVIRONMENTS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENENV_SECRET", SECRET)
        yield folder


@pytest.fixture(scope="module")
def player(folder):
    with player_of(folder, "mine.py:Plain") as player:
        yield player


@pytest.fixture
def server():
    server = Server()
    with serving(server.app) as server.url:
        yield server


def test_a_turn_is_the_actions_only_field_and_a_prompts_episodes_share_their_seed(player, server):
    slow, quick = transcripts(
        player, ["<think>7?</think> 3", "many", "[THINK]3?[/THINK]7"], ["7"], url=f"{server.url}/Guess/"
    )

    assert slow.messages[0] == {"role": "user", "content": "Go\n\nBegin"}
    assert replies(slow)[0] == "Wrong"
    assert replies(slow)[1].startswith("Error: invalid action. number: Input should be a valid integer")
    assert (slow.turns, slow.bad_calls, slow.reward, slow.ending) == (3, 1, 1.0, "done")
    assert (quick.turns, quick.bad_calls, quick.reward, quick.ending) == (1, 0, 1.0, "done")
    assert server.sessions == 0


def test_an_action_of_several_fields_is_asked_for_as_json(player, server):
    script = ["Walk", 'So:\n```json\n{"kind": "walk", "steps": 2}\n```', '{"kind": "stop"}']
    (episode,) = transcripts(player, script, url=server.url.replace("http", "ws") + "/Move/ws")

    schema = json.loads(episode.messages[0]["content"].partition("fits this schema: ")[2])
    assert list(schema["properties"]) == ["kind", "steps"]
    assert replies(episode) == ["Error: invalid action. the reply must be a JSON object", '{"at": 2, "seen": []}']
    assert (episode.bad_calls, episode.reward, episode.ending) == (1, 0.75, "done")


def test_a_subclass_says_how_to_reset_act_and_read(folder, server):
    with player_of(folder, "mine.py:Custom") as player:
        (episode,) = transcripts(player, ["I say 7", "I pass", "I say 4"], url=f"{server.url}/Guess", secret=4)
    assert episode.messages[0]["content"] == "Go\n\nBEGIN"
    assert replies(episode) == ["WRONG", "Error: invalid action. invalid literal for int() with base 10: 'I pass'"]
    assert (episode.reward, episode.ending) == (1.0, "done")


def test_mcp_actions_become_tools_whose_steps_are_rewarded(player, server):
    def say(*words):
        return "".join(call("say", json.dumps({"word": word})) for word in words)

    scripts = [say("a", "no", "execution_error"), say("end", "late")], [say("a"), "Bye"], [say("transport_error")]
    ended, left, failed = transcripts(player, *scripts, url=f"{server.url}/CallTool")

    function = {"name": "say", "description": "Say it.", "parameters": TOOL["input_schema"]}
    assert ended.tools == [{"type": "function", "function": function}]
    assert replies(ended) == ["a", "Error: no", "Error: It broke."]
    assert ended.messages[3] == {"role": "tool", "name": "say", "tool_call_id": "call00001", "content": "Error: no"}
    assert (ended.bad_calls, ended.reward, ended.ending) == (2, 2.75, "done")
    assert (left.turns, left.reward, left.ending) == (2, 1.0, "done")
    assert "could not reach its own tool (It broke.)" in failed.problem


def test_episodes_wait_their_turn_at_a_full_server(player, server):
    server.limit = 1
    episodes = transcripts(player, *[["1", "2", "7"]] * 4, url=f"{server.url}/Guess")
    assert [(episode.reward, episode.problem) for episode in episodes] == [(1.0, None)] * 4

    server.limit = 0
    (episode,) = transcripts(player, ["7"], url=f"{server.url}/Guess", wait_seconds=0.1)
    assert "had no free session for 0.1 seconds, and its limit is 0. Raise its max_concurrent_envs" in episode.problem


def test_a_servers_failure_leaves_the_episode_unscored(player, server):
    raised, hung_up = transcripts(player, ["-1"], ["999"], url=f"{server.url}/Guess")
    assert raised.problem.endswith("/Guess failed in `step` (EXECUTION_ERROR: bad key ${OPENENV_SECRET}).")
    assert "hung up in `step`" in hung_up.problem
    assert (raised.ending, hung_up.ending) == ("crashed", "crashed")


def test_a_wrong_url_is_named(player, server):
    with dead_url() as dead:
        problems = {dead: "could not be reached", server.url: "/schema (HTTP 404)", "": "must begin with http://"}
        for url, problem in problems.items():
            assert problem in transcripts(player, ["7"], url=url)[0].problem
