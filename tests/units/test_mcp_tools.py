"""Real MCP servers, by command and by URL, whose tools a script calls in the policy's place."""

import json
import runpy
import shutil
from pathlib import Path

import pytest
from script_kit import call, dead_url, player_of, replies, serving, transcripts
from starlette.responses import Response

from rlhf_core.environments.server_access import Secrets, shown_url
from rlhf_core.environments.server_files import files_with_servers
from rlhf_core.environments.tool_servers import ServerTool, result_text, tool_schema
from rlhf_core.errors import InputError
from rlhf_core.workspace.inputs.user_imports import imported_files

SECRET = "sk-0123456789"
ADD = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 1, "description": "How many."}},
    "required": ["n"],
    "additionalProperties": False,
}
SERVER = f"""
import os, subprocess
import anyio
from mcp import MCPError, types
from mcp.server import Server
from mcp.server.stdio import stdio_server

NAMES = ["add", "refuse", "picture", "whoami", "start", "die", "unavailable"]
numbers = []

async def list_tools(context, params):
    start = int(params.cursor or 0) if params else 0
    schemas = {{"add": {ADD!r}}}
    tools = [types.Tool(name=name, input_schema=schemas.get(name, {{"type": "object"}})) for name in NAMES]
    return types.ListToolsResult(tools=tools[start : start + 3], next_cursor=str(start + 3) if start < 6 else None)

def text(value, **more):
    return types.CallToolResult(content=[types.TextContent(text=str(value))], **more)

async def call_tool(context, params):
    if params.name == "add":
        if "n" not in params.arguments:
            raise MCPError(types.INVALID_PARAMS, "n is missing")
        numbers.append(params.arguments["n"] + 0)
        return text(sum(numbers))
    if params.name == "refuse":
        return text("No.\\nNever.", is_error=True)
    if params.name == "picture":
        return types.CallToolResult(content=[types.ImageContent(data="AAAA", mime_type="image/png")])
    if params.name == "whoami" and context.request:
        return text(context.request.headers["authorization"])
    if params.name == "whoami":
        return text([os.environ.get(name) for name in ("KEY", "MCP_SECRET", "DO_NOT_TRACK")])
    if params.name == "start":
        child = subprocess.Popen(["sleep", "99"], start_new_session=True, stdin=-3, stdout=-3)
        return text(f"{{os.getpid()}} {{child.pid}}")
    assert __name__ == "__main__"
    os._exit(1)

server = Server("test", on_list_tools=list_tools, on_call_tool=call_tool)

async def main():
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())

if __name__ == "__main__":
    anyio.run(main)
"""
ENVIRONMENTS = """
import sys
from rlhf_core.environments.mcp_server import McpServer

def add(n: int):
    return "from the function"

def double(n: int):
    return 2 * n

class Local:
    server = McpServer(command=[sys.executable, "server.py"], env={"KEY": "${MCP_SECRET}"})
    tools = [double, server]

    def step(self, message):
        return [], float(self.server.call("add", n=0)), True

class Chosen:
    def reset(self, fields):
        self.tools = [add, McpServer(**fields)]
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mcp")
    (folder / "server.py").write_text(SERVER)
    (folder / "mine.py").write_text(ENVIRONMENTS)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MCP_SECRET", SECRET)
        patch.setenv("DO_NOT_TRACK", "1")
        yield folder


@pytest.fixture(scope="module")
def player(folder):
    with player_of(folder, "mine.py:Chosen") as player:
        yield player


@pytest.fixture(scope="module", params=["with sessions", "without sessions"])
def remote(folder, request):
    """The arguments for a server behind a gateway. One that refuses `initialize` has no sessions."""
    app = runpy.run_path(folder / "server.py")["server"].streamable_http_app()
    ended_sessions = []

    async def gateway(scope, receive, send):
        if scope["type"] != "http":
            return await app(scope, receive, send)
        if dict(scope["headers"]).get(b"authorization") != f"Bearer {SECRET}".encode():
            return await Response(status_code=401)(scope, receive, send)
        if scope["method"] == "DELETE":
            ended_sessions.append(dict(scope["headers"])[b"mcp-session-id"])

        unread = [await receive()]
        body = unread[0].get("body", b"")
        if b'"unavailable"' in body:
            return await Response(status_code=503)(scope, receive, send)
        if b'"initialize"' in body and request.param == "without sessions":
            return await Response(status_code=400)(scope, receive, send)

        async def receive_again():
            return unread.pop() if unread else await receive()

        await app(scope, receive_again, send)

    with serving(gateway) as url:
        arguments = {"url": f"{url}/mcp", "headers": {"Authorization": "Bearer ${MCP_SECRET}"}, "prefix": "far_"}
        yield arguments, ended_sessions if request.param == "with sessions" else None


def names(transcript):
    return [tool["function"]["name"] for tool in transcript.tools]


@pytest.mark.slow
def test_each_episode_has_a_server_of_its_own_that_ends_with_it_on_a_node_without_the_files(folder, tmp_path):
    root = shutil.copytree(folder, tmp_path / "workspace")
    files = {path: path.read_bytes() for path in files_with_servers(root, "mine.py:Local")}
    shutil.rmtree(root)

    start = call("start", "{}")
    first = [start, call("add", '{"n": 2}') + call("double", '{"n": 4}'), call("add", '{"n": 3}'), "Done"]
    second = [start, call("add", '{"n": 10}'), call("whoami", "{}"), call("die", "{}")]
    with player_of(root, "mine.py:Local", files) as player:
        ended, crashed = transcripts(player, first, second)
        pids = f"{replies(ended)[0]} {replies(crashed)[0]}".split()
        assert len(set(pids)) == 4
        assert not any(Path("/proc", pid).exists() for pid in pids)

    assert names(ended) == ["double", "add", "refuse", "picture", "whoami", "start", "die", "unavailable"]
    assert ended.tools[1]["function"]["parameters"] == ADD
    assert (replies(ended)[1:], ended.reward, ended.problem) == (["2", "8", "5"], 5.0, None)
    assert replies(crashed)[1:] == ["10", "['${MCP_SECRET}', None, '1']"]
    assert (crashed.ending, crashed.bad_calls) == ("crashed", 0)
    assert "server.py` failed in a call of die (ConnectionClosedError" in crashed.problem


@pytest.mark.slow
def test_a_tools_error_goes_to_the_model_and_a_servers_failure_does_not(player, remote, capfd):
    arguments, ended_sessions = remote
    errors = [call("far_refuse", "{}"), call("far_add", "{}"), call("far_add", '{"n": "x"}'), "Done"]
    results = [call("far_picture", "{}"), call("far_whoami", "{}"), call("add", '{"n": 1}'), "Done"]
    refused, served, failed = transcripts(player, errors, results, [call("far_unavailable", "{}")], **arguments)

    assert replies(refused)[:2] == ["Error: No.\nNever.", "Error: n is missing"]
    assert replies(refused)[2].startswith("Error: ")
    assert (refused.bad_calls, refused.problem) == (3, None)
    assert "'No.\\nNever.' from the tool far_refuse" in refused.tool_error
    assert replies(served) == [
        "[image/png left out: only text can be shown]",
        "Bearer ${MCP_SECRET}",
        "from the function",
    ]
    assert (served.bad_calls, served.problem) == (0, None)
    assert "failed in a call of unavailable (HTTP 503" in failed.problem
    assert ended_sessions is None or len(set(ended_sessions)) >= 2
    assert SECRET not in repr([refused, served, failed, capfd.readouterr()])


@pytest.mark.slow
def test_only_the_chosen_tools_can_be_called(player, remote):
    (episode,) = transcripts(player, [call("far_whoami", "{}"), "Done"], **remote[0], only=["picture"])
    assert names(episode) == ["add", "far_picture"]
    assert replies(episode) == ["Error: there is no tool far_whoami. The tools are: add, far_picture"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"prefix": ""}, "has two tools named add. Give the MCP server http://127.0.0.1"),
        ({"only": ["ad"]}, "has no tool ad, which `only` names. It has: add, refuse"),
        ({"headers": {}}, "could not be reached (HTTP 401"),
        ({"headers": {"Key": "${MCP_UNSET}"}}, "needs the environment variable MCP_UNSET"),
        ({"command": ["true"]}, "needs either `command` or `url`"),
        ({"url": None, "headers": None, "command": "true false"}, "`command` and `only` are lists"),
        ({"url": None, "headers": None, "command": ["./absent"]}, "`absent` did not start (FileNotFoundError"),
        ({"url": None, "headers": None, "command": ["true", SECRET]}, "`true` did not start (ConnectionClosedError"),
    ],
)
def test_a_server_that_cannot_be_used_fails_the_episode_and_says_why(player, remote, change, problem):
    (episode,) = transcripts(player, ["Done"], **remote[0] | change)
    assert problem in episode.problem


@pytest.mark.slow
def test_a_server_out_of_reach_is_named_without_its_query(player):
    with dead_url() as url:
        (episode,) = transcripts(player, ["Done"], url=f"{url}/mcp?key={SECRET}")
    assert episode.problem.startswith(f"The MCP server {url}/mcp could not be reached (")
    assert SECRET not in episode.problem


def test_a_missing_package_names_the_extra(tmp_path):
    (tmp_path / "mine.py").write_text("import sys; sys.modules['mcp'] = None\n" + ENVIRONMENTS)
    with pytest.raises(InputError, match="Install this package's `mcp` extra"):
        player_of(tmp_path, "mine.py:Local")


@pytest.mark.parametrize(
    "entry",
    [
        "McpServer(command=['python', 'kit/server.py', '--log', 'log.txt'])",
        "McpServer(command=[sys.executable, '-m', 'kit.server'])",
        "McpServer(command=[*COMMAND, '--quiet'])",
        "mcp_server.McpServer(command=['python', Path(__file__).parent / 'kit' / 'server.py'])",
    ],
)
def test_a_servers_script_and_its_imports_are_inputs_of_the_stage(tmp_path, entry):
    (tmp_path / "kit").mkdir()
    code = f"COMMAND = ['python', 'kit/server.py']\nclass Mine:\n    tools = [{entry}, 'other.py']"
    texts = {"mine.py": code, "kit/server.py": "import notes", "notes.py": "", "other.py": "", "log.txt": ""}
    for name, text in texts.items():
        Path(tmp_path, name).write_text(text)
    linked = imported_files(tmp_path, "data/links/ppo_imports", {"ppo": {"environment": "mine.py:Mine"}})
    assert sorted(linked) == ["kit-server.py", "notes.py"]


def test_every_kind_of_result_becomes_text():
    blocks = [
        {"type": "resource", "resource": {"uri": "file:///a", "text": "A file."}},
        {"type": "resource", "resource": {"uri": "file:///b", "blob": "AAAA", "mimeType": "application/pdf"}},
        {"type": "resource_link", "uri": "file:///c", "name": "c"},
        {"type": "audio", "data": "AAAA"},
    ]
    assert result_text(blocks, {"città": 1}).splitlines() == [
        "A file.",
        "[application/pdf left out: only text can be shown]",
        "[resource: file:///c]",
        "[audio left out: only text can be shown]",
        '{"città": 1}',
    ]
    assert result_text([{"type": "text", "text": "1"}], {"result": 1}) == "1"


def test_a_template_that_writes_only_types_is_told_the_rest_of_a_schema_in_words():
    properties = {"unit": {"$ref": "#/$defs/Unit", "title": "Unit"}, "anything": True}
    parameters = {"type": "object", "properties": properties, "$defs": {"Unit": {"type": "string", "enum": ["C"]}}}
    before = json.dumps(parameters)
    tool = ServerTool(None, "heat", tool_schema("heat", None, parameters))
    assert tool.schema_in_words["function"]["parameters"]["properties"] == {
        "unit": {"type": "string", "enum": ["C"], "description": '{"enum": ["C"]}'},
        "anything": {},
    }
    assert json.dumps(tool.schema["function"]["parameters"]) == before


def test_secrets_are_hidden_and_never_quoted(monkeypatch):
    for name, value in {"KEY": f"{SECRET}\n", "REGION": "eu", "BROKEN": f"{SECRET}\nmore"}.items():
        monkeypatch.setenv(name, value)
    secrets = Secrets("server")
    assert secrets.filled_headers({"A": "$5 ${KEY} ${REGION}"}) == {"A": f"$5 {SECRET} eu"}
    assert secrets.hide_within({"a": [f"euro {SECRET}", 1]}) == {"a": ["euro ${KEY}", 1]}
    with pytest.raises(InputError, match=r"^The header A of the server has a character that cannot be sent\.$"):
        secrets.filled_headers({"A": "${BROKEN}"})
    with pytest.raises(InputError, match=r"must hold no credentials\. Put them in `headers`\.$"):
        shown_url("MCP server", f"http://me:{SECRET}@localhost/mcp", ("http",))
