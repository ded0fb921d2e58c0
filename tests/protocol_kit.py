"""A scripted backend behind the real endpoint, and the real clients behind one interface."""

import asyncio
import json
import threading
from contextlib import contextmanager
from itertools import count

import anthropic
import httpx
import openai

from rlhf_core.endpoint.app import make_app
from rlhf_core.endpoint.chat import ApiError, Reply, Started
from rlhf_core.endpoint.server import Server

KEY = "right-key"
OTHER_KEY = "other-key"
MODEL = "round-3"
PROMPT_TOKENS = 11
#: A bound on waits that end at once unless something is broken.
PATIENCE = 60
QUESTION = {"role": "user", "content": "What is 2 + 3?"}
PARAMETERS = {"type": "object", "properties": {"a": {"type": "integer"}, "b": {"type": "integer"}}}
FUNCTION = {"name": "add", "description": "Adds.", "parameters": PARAMETERS}
TOOL = {"type": "function", "function": FUNCTION}
PATHS = ["/v1/chat/completions", "/v1/responses", "/v1/messages"]
#: A body that each of the three paths takes.
BODY = {"messages": [QUESTION], "input": [QUESTION]}
FIVE = Reply("It is 5.", "stop", 4)


def call(call_id, **arguments):
    return {"id": call_id, "type": "function", "function": {"name": "add", "arguments": arguments}}


class Gate:
    """A step of a script that waits until the test opens it."""

    def __init__(self):
        self.reached = threading.Event()
        self.opened = threading.Event()

    async def __call__(self, request):
        self.reached.set()
        while not self.opened.is_set():
            await asyncio.sleep(0.005)


class ScriptedBackend:
    """Answers each request with the next script, and repeats the last one.

    A step is an event, an exception, or an async function of the request, which may return an event.
    """

    def __init__(self):
        self.numbers = count()
        self.reset()

    def reset(self):
        self.requests = []
        self.closed = threading.Semaphore(0)
        self.refusal = None
        self.play([FIVE])

    def play(self, *scripts, before_start=()):
        self.scripts = list(scripts)
        self.before_start = before_start

    def admit(self, key):
        if key not in (KEY, OTHER_KEY):
            raise ApiError("authentication", "The key is wrong.")
        if self.refusal:
            raise self.refusal

    def model_name(self):
        return MODEL

    async def answer(self, key, request):
        self.requests.append(request)
        script = self.scripts.pop(0) if len(self.scripts) > 1 else self.scripts[0]
        closed = self.closed
        try:
            for step in [*self.before_start, Started(f"r{next(self.numbers)}", MODEL, PROMPT_TOKENS), *script]:
                event = await step(request) if callable(step) else step
                if isinstance(event, Exception):
                    raise event
                if event:
                    yield event
                await asyncio.sleep(0)
        finally:
            closed.release()


class Endpoint:
    def __init__(self, backend, app, server, http):
        self.backend = backend
        self.app = app
        self.server = server
        self.http = http
        self.openai = openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0)
        self.anthropic = anthropic.Anthropic(base_url=server.url, api_key=KEY, max_retries=0)

    def parsed(self, path, body):
        """Post a body, and return the request that the backend got."""
        response = self.http.post(path, json=body)
        assert response.status_code == 200, response.text
        return self.backend.requests[-1]


@contextmanager
def serving(**options):
    backend = ScriptedBackend()
    app = make_app(backend, **options)
    headers = {"authorization": f"Bearer {KEY}"}
    with Server(app) as server, httpx.Client(base_url=server.url, headers=headers, timeout=PATIENCE) as http:
        endpoint = Endpoint(backend, app, server, http)
        with endpoint.openai, endpoint.anthropic:
            yield endpoint


def events_of(text):
    """Return the payloads of a stream's events."""
    lines = [line.removeprefix("data: ") for line in text.split("\n") if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


# Each of these asks as a program would, and appends the reply and its calls' results to the history as one would.


def ask_chat(endpoint, history, stream, **options):
    completions = endpoint.openai.with_options(**options).chat.completions
    request = {"model": "any", "messages": history, "tools": [{"type": "function", "function": FUNCTION}]}
    if stream:
        with completions.stream(**request, stream_options={"include_usage": True}) as events:
            completion = events.get_final_completion()
    else:
        completion = completions.create(**request)
    message = completion.choices[0].message
    history.append(message)
    history += [{"role": "tool", "tool_call_id": made.id, "content": "5"} for made in message.tool_calls or []]
    return completion.model, message.content or "", completion.usage.prompt_tokens, completion.usage.completion_tokens


def ask_responses(endpoint, history, stream, **options):
    responses = endpoint.openai.with_options(**options).responses
    request = {"model": "any", "input": history, "tools": [{"type": "function", **FUNCTION}]}
    if stream:
        with responses.stream(**request) as events:
            response = events.get_final_response()
    else:
        response = responses.create(**request)
    history += response.output
    calls = [item for item in response.output if item.type == "function_call"]
    history += [{"type": "function_call_output", "call_id": made.call_id, "output": "5"} for made in calls]
    return response.model, response.output_text, response.usage.input_tokens, response.usage.output_tokens


def ask_anthropic(endpoint, history, stream, **options):
    messages = endpoint.anthropic.with_options(**options).messages
    tool = {"name": "add", "description": "Adds.", "input_schema": PARAMETERS}
    thinking = {"type": "adaptive"}
    request = {"model": "any", "messages": history, "tools": [tool], "max_tokens": 100, "thinking": thinking}
    if stream:
        with messages.stream(**request) as events:
            message = events.get_final_message()
    else:
        message = messages.create(**request)
    history.append({"role": "assistant", "content": message.content})
    calls = [block for block in message.content if block.type == "tool_use"]
    results = [{"type": "tool_result", "tool_use_id": made.id, "content": "5"} for made in calls]
    if results:
        history.append({"role": "user", "content": results})
    text = "".join(block.text for block in message.content if block.type == "text")
    return message.model, text, message.usage.input_tokens, message.usage.output_tokens


CLIENTS = [ask_chat, ask_responses, ask_anthropic]
