"""What each protocol reads from a request, ignores and refuses."""

import copy
import json

import pytest
from protocol_kit import BODY, FUNCTION, PARAMETERS, PATHS, QUESTION, TOOL, call, serving

from rlhf_core.endpoint.chat import ApiError, ChatRequest
from rlhf_core.endpoint.protocols.exchange import Caller
from rlhf_core.endpoint.protocols.fields import Fields
from rlhf_core.endpoint.protocols.response_store import ResponseStore
from rlhf_core.endpoint.protocols.table import PROTOCOLS

CHAT, RESPONSES, MESSAGES = PATHS
SHARED = {"model": "any", "temperature": 0.5, "top_p": 0.9, "top_k": 40, "seed": 3, "an_unknown_field": [1]}
ARGUMENTS = '{"a": 2, "b": 3}'


def texts(kind, *strings):
    return [{"type": kind, "text": string, "cache_control": {"type": "ephemeral"}} for string in strings]


#: The same request in each protocol, with the fields that are ignored, and those that are neutral.
FULL_BODIES = {
    CHAT: {
        "messages": [
            {"role": "developer", "content": texts("text", "Be", "brief.")},
            QUESTION,
            {
                "role": "assistant",
                "content": None,
                "reasoning": "Add.",
                "tool_calls": [{"id": "c1", "type": "function", "function": {"name": "add", "arguments": ARGUMENTS}}],
            },
            {"role": "tool", "tool_call_id": "c1", "content": texts("text", "5")},
            {"role": "user", "content": "And\nthen?", "name": "someone"},
        ],
        "tools": [{"type": "function", "function": FUNCTION | {"strict": True}}],
        "tool_choice": {"type": "function", "function": {"name": "add"}},
        "parallel_tool_calls": False,
        "max_tokens": 5,
        "max_completion_tokens": 100,
        "stop": "END",
        "user": "u1",
        "n": 1,
        "stream_options": {"include_usage": True},
        "response_format": {"type": "text"},
        "frequency_penalty": 0.0,
        "logprobs": False,
        "logit_bias": {},
        "reasoning_effort": "high",
        "service_tier": "auto",
    },
    RESPONSES: {
        "instructions": "Be\nbrief.",
        "input": [
            QUESTION,
            {"type": "reasoning", "id": "rs_1", "summary": texts("summary_text", "Add.")},
            {"type": "function_call", "call_id": "c1", "name": "add", "arguments": ARGUMENTS},
            {"type": "function_call_output", "call_id": "c1", "output": "5"},
            {"type": "message", "role": "user", "content": texts("input_text", "And", "then?")},
        ],
        "tools": [{"type": "function", "strict": True, **FUNCTION}],
        "tool_choice": {"type": "function", "name": "add"},
        "parallel_tool_calls": False,
        "max_output_tokens": 100,
        "stop": ["END", ""],
        "safety_identifier": "u1",
        "text": {"format": {"type": "text"}, "verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "reasoning": {"effort": "high"},
        "metadata": {"a": "b"},
    },
    MESSAGES: {
        "system": texts("text", "x-anthropic-billing-header: cch=1", "Be", "brief."),
        "messages": [
            QUESTION,
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Add.", "signature": "any"},
                    {"type": "redacted_thinking", "data": "any"},
                    {"type": "tool_use", "id": "c1", "name": "add", "input": {"a": 2, "b": 3}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c1", "content": "5"}, *texts("text", "And")],
            },
            {"role": "user", "content": "then?"},
        ],
        "tools": [{"name": "add", "description": "Adds.", "input_schema": PARAMETERS}],
        "tool_choice": {"type": "tool", "name": "add", "disable_parallel_tool_use": True},
        "max_tokens": 100,
        "stop_sequences": ["END"],
        "metadata": {"user_id": "u1"},
        "output_config": {"effort": "high"},
    },
}


@pytest.fixture(scope="module")
def endpoint():
    with serving() as endpoint:
        yield endpoint


@pytest.mark.parametrize("path", PATHS)
def test_the_same_request_in_each_protocol(endpoint, path):
    assert endpoint.parsed(path, FULL_BODIES[path] | SHARED) == ChatRequest(
        messages=[
            {"role": "system", "content": "Be\nbrief."},
            QUESTION,
            {"role": "assistant", "content": "", "reasoning": "Add.", "tool_calls": [call("c1", a=2, b=3)]},
            {"role": "tool", "content": "5", "tool_call_id": "c1"},
            {"role": "user", "content": "And\nthen?"},
        ],
        tools=[TOOL],
        tool_choice="required",
        required_tool="add",
        parallel_tool_calls=False,
        max_tokens=100,
        stop=("END",),
        temperature=0.5,
        top_p=0.9,
        top_k=40,
        seed=3,
        user="u1",
    )
    assert endpoint.parsed(path, BODY | {"tools": [], "temperature": None}) == ChatRequest([QUESTION])


def test_a_last_message_of_the_assistant_is_a_prefill(endpoint):
    begun = {"role": "assistant", "content": "It is"}
    assert endpoint.parsed(MESSAGES, {"messages": [QUESTION, begun]}) == ChatRequest([QUESTION], prefill="It is")

    history = [QUESTION, begun, {"role": "assistant", "content": " 5."}, QUESTION]
    assert endpoint.parsed(MESSAGES, {"messages": history}).messages[1]["content"] == "It is 5."


def test_settings_reach_the_backend_in_the_range_that_samplers_take(endpoint):
    request = endpoint.parsed(CHAT, BODY | {"top_k": -1, "seed": -1, "max_tokens": 8.0})
    assert (request.top_k, request.seed, request.max_tokens) == (None, 2**63 - 1, 8)
    request = endpoint.parsed(CHAT, BODY | {"top_p": 0})
    assert (request.top_p, request.top_k) == (None, 1)


def with_arguments(arguments):
    made = {"id": "c1", "function": {"name": "add", "arguments": arguments}}
    return {"messages": [QUESTION, {"role": "assistant", "tool_calls": [made]}]}


def with_part(kind):
    messages = [{"role": "user", "content": [{"type": kind}]}]
    return {"messages": messages, "input": messages}


@pytest.mark.parametrize(
    "path, fields, message",
    [
        (CHAT, {"response_format": {"type": "json_schema"}}, "`response_format` is not supported"),
        (CHAT, {"logprobs": True}, "`logprobs` is not supported"),
        (CHAT, {"presence_penalty": 0.5}, "`presence_penalty` is not supported"),
        (CHAT, {"logit_bias": {"1": 5}}, "`logit_bias` is not supported"),
        (CHAT, {"web_search_options": {}}, "`web_search_options` is not supported"),
        (CHAT, {"n": 129}, "`n` must be between 1 and 128"),
        (CHAT, {"max_tokens": 0}, "`max_tokens` must be between 1"),
        (CHAT, {"max_tokens": True}, "`max_tokens` must be a number"),
        (CHAT, {"stop": ["a"] * 65}, "at most 64 strings"),
        (CHAT, {"messages": []}, "`messages` must hold at least one"),
        (CHAT, {"messages": [{"role": "user", "text": "Hi"}]}, "`messages[0].content` is required"),
        (RESPONSES, {"input": [{"role": "user", "text": "Hi"}]}, "`input[0].content` is required"),
        (MESSAGES, {"messages": [{"role": "user", "text": "Hi"}]}, "`messages[0].content` is required"),
        (CHAT, {"tool_choice": "required"}, "`tools` is empty"),
        (CHAT, {"tools": [TOOL], "tool_choice": {"function": {"name": "sub"}}}, "'sub', which is not among"),
        (MESSAGES, {"tools": [{"name": "add", "input_schema": {"properties": ["a"]}}]}, ".properties` must be an"),
        (CHAT, with_part("image_url"), "`messages[0].content[0]` has the type 'image_url'"),
        (CHAT, with_arguments("{a: 1"), "`messages[1].tool_calls[0].function.arguments` is not valid JSON"),
        (CHAT, with_arguments('{"a": NaN}'), "is not valid JSON"),
        (CHAT, with_arguments('{"a": "\\ud800"}'), "is not valid JSON"),
        (CHAT, with_arguments("[1]"), "must be an object"),
        (RESPONSES, {"text": {"format": {"type": "json_schema"}}}, "`text.format` is not supported"),
        (RESPONSES, {"tools": [{"type": "web_search"}]}, "`tools[0].type` is 'web_search'"),
        (RESPONSES, {"background": True}, "`background` is not supported"),
        (RESPONSES, {"input": [{"type": "computer_call"}]}, "`input[0].type` is 'computer_call'"),
        (RESPONSES, with_part("input_file"), "no images, audio or files"),
        (MESSAGES, {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "`tools[0].type`"),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema"}}}, "`output_config.format` is not supported"),
        (MESSAGES, {"messages": FULL_BODIES[MESSAGES]["messages"][:2]}, "needs a `tool_result`"),
        (MESSAGES, with_part("image"), "no images, audio or files"),
    ],
)
def test_a_refusal_names_the_field(endpoint, path, fields, message):
    response = endpoint.http.post(path, json=BODY | fields)
    assert response.status_code == 400
    assert response.json()["error"]["type"] == "invalid_request_error"
    assert message in response.json()["error"]["message"]


BAD_VALUES = {
    "NaN": b"NaN",
    "infinite": b"1e999",
    "lone surrogate": b'"\\ud83d"',
    "not UTF-8": b'"\xff"',
    "cut off": b'{"a": ',
    "deep": b"[" * 100 + b"]" * 100,
    "very deep": b"[" * 100_000,
    "many digits": b"9" * 10_000,
    "many values": b"[" + b"0," * 1_000_000 + b"0]",
}


@pytest.mark.parametrize("value", BAD_VALUES.values(), ids=BAD_VALUES)
def test_json_that_cannot_be_rendered_or_stored_is_refused(endpoint, value):
    body = json.dumps(BODY | {"extra": "VALUE"}).encode().replace(b'"VALUE"', value)
    response = endpoint.http.post(CHAT, content=body)
    assert response.status_code == 400
    assert response.json()["error"]["message"].startswith("The request's body")


def places_in(value, place=()):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield (*place, key)
            yield from places_in(value[key], (*place, key))


@pytest.mark.parametrize("path", PATHS)
def test_any_value_in_any_place_is_read_or_refused(path):
    outcomes = set()
    for *parents, last in places_in(FULL_BODIES[path] | SHARED):
        for value in (None, True, -1, 10**400, 0.5, "", "x", [], [None], [[]], [{}], {}, {"type": []}):
            body = owner = copy.deepcopy(FULL_BODIES[path] | SHARED)
            for key in parents:
                owner = owner[key]
            owner[last] = value
            try:
                request = PROTOCOLS[path].exchange(Fields(body), Caller("key", None, ResponseStore())).request
            except ApiError as error:
                outcomes.add(error.cause)
            else:
                assert all(isinstance(message["content"], str) for message in request.messages)
                outcomes.add("read")
    assert outcomes == {"read", "invalid_request"}
