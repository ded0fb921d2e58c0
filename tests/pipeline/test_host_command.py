"""`rlhf host` as a user starts it, with the real clients."""

import asyncio
import json
import signal
from concurrent.futures import ThreadPoolExecutor

import agents
import httpx
import openai
from host_kit import Host, check_both_clients, check_sampling, save_scripted_model
from workspace_kit import leftovers


async def run_agent(host):
    added = []

    @agents.function_tool
    def add(a: int, b: int) -> str:
        added.append((a, b))
        return "Three"

    async with openai.AsyncOpenAI(base_url=f"{host.url}/v1", api_key=host.key, max_retries=0) as client:
        agent = agents.Agent("adder", tools=[add], model=agents.OpenAIResponsesModel("any", client))
        run = agents.Runner.run_streamed(agent, "Add", run_config=agents.RunConfig(tracing_disabled=True))
        async for _ in run.stream_events():
            pass
    return added, run.final_output


def endless_stream(host):
    body = {"model": "any", "messages": [{"role": "user", "content": "Loop"}], "stream": True, "max_tokens": 400}
    headers = {"x-api-key": host.key}
    return httpx.stream("POST", f"{host.url}/v1/chat/completions", json=body, headers=headers, timeout=600)


def test_a_host_serves_real_clients_survives_its_engine_and_finishes_its_requests(root):
    agents.set_tracing_disabled(True)
    model = save_scripted_model(root / "mine")
    host = Host(root, "mine", "--max-body-mib", "0.1", "--set", "roles.sampler.engine=builtin", key=None)
    (model / "tokenizer.json").write_text("the host has its own")

    check_both_clients(host)
    check_sampling(host)
    assert asyncio.run(run_agent(host)) == ([(1, 2)], "It is 3")
    with ThreadPoolExecutor(24) as pool:
        replies = [reply.json() for reply in pool.map(host.chat, ["Greet", "Three"] * 12)]
    assert [reply["choices"][0]["message"]["content"] for reply in replies] == ["Hello there", "It is 3"] * 12
    assert {reply["model"] for reply in replies} == {"mine"} and host.addresses() == {"127.0.0.1"}

    assert httpx.get(f"{host.url}/v1/models", headers={"x-api-key": "wrong"}).status_code == 401
    assert host.chat("x" * 3000).json()["error"]["code"] == "context_length_exceeded"
    assert host.chat("x" * 200_000).status_code == 413
    feedback = host.post("feedback", id=replies[0]["id"], label=True)
    assert feedback.status_code == 404 and "--record" in feedback.text
    assert host.chat("my secret plans", max_tokens=1).is_success
    assert not [path for path in root.rglob("*") if path.is_file() and b"secret plans" in path.read_bytes()]

    host.engines()[0].kill()
    host.until(lambda: "The engine of mine has ended" in host.output)
    assert host.chat("Greet").json()["choices"][0]["message"]["content"] == "Hello there"

    with endless_stream(host) as stream:
        lines = stream.iter_lines()
        next(lines)
        for process in host.family():  # as a scheduler does
            process.send_signal(signal.SIGTERM)
        *chunks, done = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    assert done == "[DONE]"
    assert "".join(json.loads(chunk)["choices"][0]["delta"].get("content") or "" for chunk in chunks) == "Loop" * 400
    assert host.process.wait(120) == 0 and "secret" not in host.output and "Traceback" not in host.output
    assert not list((root / ".rlhf/hosts").glob("host-*"))
    assert not [process for process in leftovers(root, seconds=0) if "rlhf" in " ".join(process.cmdline()[1:])]
