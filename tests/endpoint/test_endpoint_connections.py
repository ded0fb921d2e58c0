"""Keys, limits, long waits, clients that leave, and the server's start and end."""

import asyncio
import http.client
import json
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import anthropic
import httpx
import openai
import pytest
from protocol_kit import (
    BODY,
    CLIENTS,
    FIVE,
    KEY,
    PATHS,
    PATIENCE,
    QUESTION,
    Gate,
    ScriptedBackend,
    ask_chat,
    events_of,
    serving,
)

from rlhf_core.endpoint.app import make_app
from rlhf_core.endpoint.chat import ApiError, Delta, Reply
from rlhf_core.endpoint.server import Server
from rlhf_core.errors import InputError

MAX_BYTES = 10_000
KEEP_ALIVE_SECONDS = 0.02


@pytest.fixture(scope="module")
def endpoints():
    with serving(max_body_bytes=MAX_BYTES) as usual, serving(keep_alive_seconds=KEEP_ALIVE_SECONDS) as eager:
        yield usual, eager


@pytest.fixture
def endpoint(endpoints):
    endpoints[0].backend.reset()
    return endpoints[0]


@pytest.fixture
def eager(endpoints):
    """An endpoint that sends signs of life almost at once."""
    endpoints[1].backend.reset()
    return endpoints[1]


async def long_wait(request):
    await asyncio.sleep(5 * KEEP_ALIVE_SECONDS)


def connect(server):
    return http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=PATIENCE)


def status_of_unfinished_post(endpoint, headers, start=b""):
    with closing(connect(endpoint.server)) as connection:
        connection.putrequest("POST", PATHS[0])
        for name, value in headers.items():
            connection.putheader(name, value)
        connection.endheaders(start)
        return connection.getresponse().status


@pytest.mark.parametrize("path", [*PATHS, "/v1/messages/count_tokens", "/v1/models", "/v1/models/a", "/docs", "/"])
def test_every_path_needs_a_key(endpoint, path):
    for authorization in ("", "Bearer", "Bearer wrong", f"Basic {KEY}", b"Bearer \xe9"):
        for method in ("GET", "POST", "OPTIONS"):
            response = endpoint.http.request(method, path, json=BODY, headers={"authorization": authorization})
            assert response.status_code == 401
    assert endpoint.backend.requests == []


def test_an_inherited_token_does_not_hide_the_key(endpoint):
    headers = {"x-api-key": KEY, "authorization": "Bearer inherited"}
    assert endpoint.http.post("/v1/messages", json=BODY, headers=headers).status_code == 200


def test_there_are_no_other_pages(endpoint):
    for path in ("/docs", "/redoc", "/openapi.json", "/v1/chat/completions"):
        response = endpoint.http.get(path, headers={"origin": "null"})
        assert response.json()["error"]["code"] == "not_found"
        assert "access-control-allow-origin" not in response.headers
    with pytest.raises(anthropic.NotFoundError, match="not_found_error"):
        endpoint.anthropic.messages.batches.list()


def test_a_refusal_does_not_wait_for_the_body(endpoint):
    assert status_of_unfinished_post(endpoint, {"x-api-key": "wrong", "content-length": 100}) == 401
    assert status_of_unfinished_post(endpoint, {"x-api-key": KEY, "content-length": MAX_BYTES + 1}) == 413
    chunk = b"%x\r\n%s\r\n" % (MAX_BYTES + 1, b" " * (MAX_BYTES + 1))
    assert status_of_unfinished_post(endpoint, {"x-api-key": KEY, "transfer-encoding": "chunked"}, chunk) == 413
    endpoint.backend.refusal = ApiError("rate_limit", "Too many.", retry_after=1)
    assert status_of_unfinished_post(endpoint, {"x-api-key": KEY, "content-length": 100}) == 429


def test_a_client_that_sends_all_of_a_large_body_still_reads_the_refusal(endpoint):
    with pytest.raises(anthropic.RequestTooLargeError, match="10,000 bytes"):
        endpoint.anthropic.messages.create(model="any", max_tokens=1, messages=[QUESTION], system="x" * 8_000_000)
    assert endpoint.http.post(PATHS[0], content=json.dumps(BODY).ljust(MAX_BYTES)).status_code == 200


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("is_accepted", [False, True])
def test_a_client_that_leaves_closes_every_answer(endpoint, is_accepted, stream):
    gate = Gate()
    endpoint.backend.play([gate], before_start=[] if is_accepted else [gate])
    with closing(connect(endpoint.server)) as connection:
        connection.request("POST", PATHS[0], json.dumps(BODY | {"n": 2, "stream": stream}), {"x-api-key": KEY})
        assert gate.reached.wait(PATIENCE)
    for _ in range(2):
        assert endpoint.backend.closed.acquire(timeout=PATIENCE)


def test_a_choice_that_fails_closes_the_others(endpoint):
    endpoint.backend.play([Gate()], [ApiError("overloaded", "Full.")])
    assert endpoint.http.post(PATHS[0], json=BODY | {"n": 2}).status_code == 503
    for _ in range(2):
        assert endpoint.backend.closed.acquire(timeout=PATIENCE)


@pytest.mark.parametrize("path", PATHS)
def test_a_delta_arrives_before_the_reply_is_written(endpoint, path):
    gate = Gate()
    endpoint.backend.play([Delta("content", "It is"), gate, FIVE])
    with endpoint.http.stream("POST", path, json=BODY | {"stream": True}) as response:
        lines = response.iter_lines()
        assert any('"It is"' in line for line in lines)
        gate.opened.set()
        assert any('" 5."' in line for line in lines)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PATHS)
def test_a_waiting_client_keeps_getting_signs_of_life(eager, path, stream):
    gates = [Gate(), Gate()]
    eager.backend.play([gates[1], FIVE], before_start=[gates[0]])
    with eager.http.stream("POST", path, json=BODY | {"stream": stream}) as response:
        chunks = response.iter_text()
        for gate in gates:
            assert gate.reached.wait(PATIENCE)
            assert all(next(chunks) for _ in range(3))
            gate.opened.set()
        assert FIVE.content in "".join(chunks)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ask", CLIENTS)
def test_the_clients_skip_signs_of_life(eager, ask, stream):
    eager.backend.play([Delta("content", "It"), long_wait, FIVE], before_start=[long_wait])
    assert ask(eager, [QUESTION], stream)[1] == FIVE.content


@pytest.mark.parametrize("ask", CLIENTS)
@pytest.mark.parametrize("is_accepted", [False, True])
def test_a_late_error_in_a_stream_is_raised(eager, is_accepted, ask):
    steps = [long_wait, long_wait, ApiError("server", "The engine died.")]
    eager.backend.play([Delta("content", "It"), *steps], before_start=[] if is_accepted else steps)
    with pytest.raises((openai.APIError, anthropic.APIError), match="The engine died"):
        ask(eager, [QUESTION], stream=True)


def test_a_response_that_fails_says_so_in_its_last_event(eager):
    gate = Gate()
    eager.backend.play([gate, ApiError("server", "The engine died.")])
    with eager.http.stream("POST", "/v1/responses", json=BODY | {"stream": True}) as response:
        gate.opened.set()
        events = events_of(response.read().decode())
    assert [event["type"] for event in events[-2:]] == ["error", "response.failed"]
    assert events[-1]["response"]["error"] == {"code": "server_error", "message": "The engine died."}


@pytest.mark.parametrize("ask", CLIENTS)
def test_a_late_error_without_a_stream_is_not_taken_for_a_reply(eager, ask):
    failing = [long_wait, long_wait, ApiError("server", "The engine died.")]
    eager.backend.play(failing, failing, [FIVE])
    with pytest.raises((openai.APIConnectionError, anthropic.APIConnectionError)):
        ask(eager, [QUESTION], stream=False)
    assert ask(eager, [QUESTION], stream=False, max_retries=1)[1] == FIVE.content


@pytest.mark.parametrize("script", [[], [Delta("content", "No"), FIVE]], ids=["no reply", "another text"])
def test_a_backend_that_breaks_its_word_gives_an_error(endpoint, script):
    endpoint.backend.play(script)
    with pytest.raises(openai.APIError, match="reply"):
        ask_chat(endpoint, [QUESTION], stream=True)


def test_a_bug_is_logged_without_the_conversation(endpoint, caplog):
    endpoint.backend.play([KeyError(QUESTION["content"])])
    response = endpoint.http.post(PATHS[2], json=BODY)
    assert (response.status_code, response.json()["error"]["type"]) == (500, "api_error")
    ours = "".join(record.getMessage() for record in caplog.records if record.name.startswith(("rlhf", "uvicorn")))
    assert "KeyError" in ours
    assert QUESTION["content"] not in caplog.text + response.text
    assert KEY not in ours


def test_1024_clients_are_answered_at_once(endpoint):
    everyone = asyncio.Barrier(1024)

    async def repeat(request):
        await everyone.wait()
        return Reply(request.user, "stop", 1)

    endpoint.backend.play([repeat])
    connections = [connect(endpoint.server) for _ in range(1024)]
    for number, connection in enumerate(connections):
        connection.request("POST", PATHS[0], json.dumps(BODY | {"user": str(number)}), {"x-api-key": KEY})
    for number, connection in enumerate(connections):
        with closing(connection):
            assert json.load(connection.getresponse())["choices"][0]["message"]["content"] == str(number)


def test_a_port_that_cannot_be_used_is_an_input_error():
    app = make_app(ScriptedBackend())
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(InputError, match="already in use"):
        Server(app, taken.getsockname()[1])
    with pytest.raises(InputError, match="65535"):
        Server(app, 70_000)


def test_closing_lets_an_open_request_finish():
    gate = Gate()
    with serving() as endpoint, ThreadPoolExecutor() as pool, closing(connect(endpoint.server)) as idle:
        idle.request("GET", "/v1/models", headers={"x-api-key": KEY})
        idle.getresponse().read()
        endpoint.backend.play([gate, FIVE])
        asked = pool.submit(ask_chat, endpoint, [QUESTION], stream=False)
        assert gate.reached.wait(PATIENCE)

        closed = pool.submit(endpoint.server.close, PATIENCE)
        assert idle.sock.recv(1) == b""  # the server has begun to close
        gate.opened.set()
        assert asked.result()[1] == FIVE.content
        closed.result()
        assert endpoint.server.loop.is_closed()


def test_closing_ends_a_request_that_outlasts_the_grace():
    gate = Gate()
    with serving() as endpoint, ThreadPoolExecutor() as pool:
        endpoint.backend.play([gate])
        asked = pool.submit(endpoint.http.post, PATHS[0], json=BODY)
        assert gate.reached.wait(PATIENCE)
        endpoint.server.close(grace_seconds=0)
        assert asked.result().status_code == httpx.codes.SERVICE_UNAVAILABLE
        assert endpoint.backend.closed.acquire(timeout=PATIENCE)
