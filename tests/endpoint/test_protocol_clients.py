"""The real clients and a real agent framework, against a scripted backend."""

import asyncio

import anthropic
import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from protocol_kit import (
    BODY,
    CLIENTS,
    FIVE,
    FUNCTION,
    KEY,
    MODEL,
    OTHER_KEY,
    PROMPT_TOKENS,
    QUESTION,
    TOOL,
    ask_anthropic,
    call,
    events_of,
    serving,
)
from pydantic import TypeAdapter

from rlhf_core.endpoint.app import reply_id
from rlhf_core.endpoint.chat import ApiError, Delta, Reply
from rlhf_core.endpoint.protocols.response_store import ResponseStore

ODD_TEXT = ' a\n\ndata: "b"\r\n\u2028 \x00 é 😀 '
CALLS = [call("c1", a=2, b=3), call("c2", text=ODD_TEXT, nested={"list": [1.5, None, True]}), call("c3")]
FULL = Reply("Let me add.", "tool_calls", 9, "I should add.", CALLS)
SCRIPTS = {
    "only the reply": [FULL],
    "all deltas": [
        Delta("reasoning", "I should"),
        Delta("reasoning", " add."),
        Delta("content", "Let me"),
        Delta("content", " add."),
        FULL,
    ],
    "the start of the reasoning": [Delta("reasoning", "I sh"), Delta("content", ""), FULL],
    "the start of both texts": [Delta("reasoning", "I sh"), Delta("content", "Let"), FULL],
    "only calls": [Reply("", "tool_calls", 3, tool_calls=CALLS)],
    "only reasoning": [Reply("", "stop", 3, "Hm.")],
    "nothing": [Reply("", "stop", 1)],
    "odd text": [Delta("content", ODD_TEXT[:4]), Reply(ODD_TEXT, "stop", 3, ODD_TEXT)],
}


@pytest.fixture(scope="module")
def shared_endpoint():
    with serving() as endpoint:
        yield endpoint


@pytest.fixture
def endpoint(shared_endpoint):
    shared_endpoint.backend.reset()
    return shared_endpoint


@pytest.mark.filterwarnings("ignore:Pydantic serializer warnings")
@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ask", CLIENTS)
@pytest.mark.parametrize("script", SCRIPTS.values(), ids=SCRIPTS)
def test_a_reply_that_is_sent_back_is_the_same_message(endpoint, script, ask, stream):
    reply = script[-1]
    endpoint.backend.play(script, [FIVE])
    history = [QUESTION]
    assert ask(endpoint, history, stream) == (MODEL, reply.content, PROMPT_TOKENS, reply.completion_tokens)

    thanks = {"role": "user", "content": "Thanks."}
    ask(endpoint, [*history, thanks], stream)
    results = [{"role": "tool", "content": "5", "tool_call_id": made["id"]} for made in reply.tool_calls]
    request = endpoint.backend.requests[1]
    assert request.messages == [QUESTION, reply.message, *results, thanks]
    assert request.tools == [TOOL]
    assert request.stream == stream


@pytest.mark.parametrize(
    "path, whole, event",
    [
        ("/v1/chat/completions", ChatCompletion, ChatCompletionChunk),
        ("/v1/responses", Response, ResponseStreamEvent),
        ("/v1/messages", anthropic.types.Message, anthropic.types.RawMessageStreamEvent),
    ],
)
def test_replies_fit_the_clients_own_schemas(endpoint, path, whole, event):
    endpoint.backend.play(SCRIPTS["all deltas"])
    body = BODY | {"thinking": {"type": "adaptive"}, "stream_options": {"include_usage": True}}
    public_id = whole.model_validate(endpoint.http.post(path, json=body).json()).id
    assert reply_id(public_id) == f"r{next(endpoint.backend.numbers) - 1}" != public_id

    payloads = events_of(endpoint.http.post(path, json=body | {"stream": True}).text)
    assert len(TypeAdapter(list[event]).validate_python(payloads)) > 5


def test_the_order_of_a_responses_events(endpoint):
    endpoint.backend.play([Reply("a", "tool_calls", 1, "b", CALLS[:1])])
    events = list(endpoint.openai.responses.create(model="any", input="Hi", stream=True))

    def text(name):
        return ["content_part.added", f"{name}.delta", f"{name}.done", "content_part.done"]

    expected = ["created", "in_progress"]
    arguments = ["function_call_arguments.delta", "function_call_arguments.done"]
    for inner in (text("reasoning_text"), text("output_text"), arguments):
        expected += ["output_item.added", *inner, "output_item.done"]
    assert [event.type.removeprefix("response.") for event in events] == [*expected, "completed"]
    assert [event.sequence_number for event in events] == list(range(len(events)))


def test_the_order_of_a_messages_events(endpoint):
    endpoint.backend.play([Reply("a", "tool_calls", 1, "b", CALLS[:1])])
    body = BODY | {"stream": True, "thinking": {"type": "enabled", "budget_tokens": 1024}}
    events = events_of(endpoint.http.post("/v1/messages", json=body).text)

    expected = [("message_start", None)]
    for index, deltas in enumerate([["thinking_delta", "signature_delta"], ["text_delta"], ["input_json_delta"]]):
        expected += [(name, index) for name in ["content_block_start", *deltas, "content_block_stop"]]
    names = [(event.get("delta", {}).get("type", event["type"]), event.get("index")) for event in events]
    assert names == [*expected, ("message_delta", None), ("message_stop", None)]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "reply, finish_reason, status, stop_reason",
    [
        (FIVE, "stop", "completed", "end_turn"),
        (FULL, "tool_calls", "completed", "tool_use"),
        (Reply("It", "length", 1), "length", "incomplete", "max_tokens"),
        (Reply("It", "stop_string", 1, stop_string="END"), "stop", "completed", "stop_sequence"),
    ],
)
def test_each_protocol_says_why_a_turn_ended(endpoint, reply, finish_reason, status, stop_reason, stream):
    endpoint.backend.play([reply])
    completion = endpoint.openai.chat.completions.create(model="any", messages=[QUESTION], stream=stream)
    response = endpoint.openai.responses.create(model="any", input="Hi", stream=stream)
    message = endpoint.anthropic.messages.create(model="any", messages=[QUESTION], max_tokens=1, stream=stream)
    if stream:
        completion = list(completion)[-1]
        last_event = list(response)[-1]
        assert last_event.type == f"response.{status}"
        response = last_event.response
        message = list(message)[-2].delta

    assert completion.choices[0].finish_reason == finish_reason
    assert response.status == status
    assert (message.stop_reason, message.stop_sequence) == (stop_reason, reply.stop_string)


def test_anthropic_gets_no_thinking_unless_it_asks(endpoint):
    endpoint.backend.play([Delta("reasoning", "H"), Reply("5", "stop", 3, "Hm.")])
    request = {"model": "any", "messages": [QUESTION], "max_tokens": 9}
    with endpoint.anthropic.messages.stream(**request) as events:
        streamed = events.get_final_message()
    assert [block.text for block in streamed.content] == ["5"]
    assert [block.text for block in endpoint.anthropic.messages.create(**request).content] == ["5"]


def test_counting_tokens_leaves_the_backend_before_it_writes(endpoint):
    endpoint.backend.play([AssertionError()])
    assert endpoint.anthropic.messages.count_tokens(model="any", messages=[QUESTION]).input_tokens == PROMPT_TOKENS
    assert endpoint.backend.closed.acquire(blocking=False)


def test_both_clients_list_the_model(endpoint):
    assert [model.id for model in endpoint.openai.models.list()] == [MODEL]
    assert [model.display_name for model in endpoint.anthropic.models.list()] == [MODEL]
    assert endpoint.openai.models.retrieve("org/any").id == MODEL


@pytest.mark.parametrize("stream", [False, True])
def test_each_choice_has_its_own_seed(endpoint, stream):
    async def write_seed(request):
        return Reply(str(request.seed), "stop", 2)

    def ask(**options):
        request = {"model": "any", "messages": [QUESTION], "n": 3, **options}
        if not stream:
            return endpoint.openai.chat.completions.create(**request)
        with endpoint.openai.chat.completions.stream(**request, stream_options={"include_usage": True}) as events:
            return events.get_final_completion()

    endpoint.backend.play([write_seed])
    completion = ask(seed=7)
    assert [choice.message.content for choice in completion.choices] == ["7", "8", "9"]
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (PROMPT_TOKENS, 6)
    assert len({choice.message.content for choice in ask().choices + ask().choices}) == 6


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("ask", CLIENTS)
@pytest.mark.parametrize(
    "cause, status, anthropic_status",
    [
        ("invalid_request", 400, 400),
        ("context_length", 400, 400),
        ("authentication", 401, 401),
        ("not_found", 404, 404),
        ("too_large", 413, 413),
        ("rate_limit", 429, 429),
        ("server", 500, 500),
        ("overloaded", 503, 529),
    ],
)
def test_an_early_error_has_its_status(endpoint, cause, status, anthropic_status, ask, stream):
    endpoint.backend.play([], before_start=[ApiError(cause, "The cause.", retry_after=1.5)])
    with pytest.raises((openai.APIStatusError, anthropic.APIStatusError), match=r"The cause\.") as raised:
        ask(endpoint, [QUESTION], stream)
    assert raised.value.status_code == (anthropic_status if ask is ask_anthropic else status)
    assert raised.value.response.headers["retry-after"] == "2"


def test_a_long_prompt_gets_the_error_that_frameworks_look_for(endpoint):
    endpoint.backend.play([], before_start=[ApiError("context_length", "9 > 8")])
    with pytest.raises(openai.BadRequestError, match="This model's maximum context length is") as raised:
        endpoint.openai.responses.create(model="any", input="Hi")
    assert raised.value.code == "context_length_exceeded"
    with pytest.raises(anthropic.BadRequestError, match="prompt is too long: 9 > 8") as raised:
        ask_anthropic(endpoint, [QUESTION], stream=False)
    assert raised.value.body["error"]["type"] == "invalid_request_error"


@pytest.mark.parametrize("stream", [False, True])
def test_previous_response_id_continues_a_conversation(endpoint, stream):
    def create(**request):
        response = endpoint.openai.responses.create(model="any", stream=stream, **request)
        return list(response)[-1].response if stream else response

    asking = Reply("", "tool_calls", 2, "Add.", CALLS[:1])
    endpoint.backend.play([asking], [FIVE])
    first = create(input=QUESTION["content"], instructions="Old.")
    output = {"type": "function_call_output", "call_id": "c1", "output": [{"type": "input_text", "text": "5"}]}
    second = create(input=[output], previous_response_id=first.id)
    create(input="Why?", instructions="New.", previous_response_id=second.id)

    assert endpoint.backend.requests[2].messages == [
        {"role": "system", "content": "New."},
        QUESTION,
        asking.message,
        {"role": "tool", "content": "5", "tool_call_id": "c1"},
        FIVE.message,
        {"role": "user", "content": "Why?"},
    ]


def test_a_request_that_names_nobody_belongs_to_the_user_whose_response_it_continues(endpoint):
    endpoint.backend.play([FIVE])
    create = endpoint.openai.responses.create
    first = create(model="any", input="Hi", safety_identifier="customer-17")
    second = create(model="any", input="More", previous_response_id=first.id)
    create(model="any", input=[{"type": "item_reference", "id": second.output[0].id}])
    create(model="any", input="More", previous_response_id=first.id, user="customer-18")
    create(model="any", input="Hi")
    assert [request.user for request in endpoint.backend.requests] == [*["customer-17"] * 3, "customer-18", None]


def test_a_stored_response_is_private_to_its_key(endpoint):
    endpoint.backend.play([FULL])
    stored = endpoint.openai.responses.create(model="any", input="Hi")
    references = [{"type": "item_reference", "id": item.id} for item in stored.output]
    assert endpoint.parsed("/v1/responses", {"input": references}).messages == [FULL.message]

    other = endpoint.openai.with_options(api_key=OTHER_KEY)
    with pytest.raises(openai.NotFoundError, match="previous_response_id"):
        other.responses.create(model="any", input="Hi", previous_response_id=stored.id)
    with pytest.raises(openai.NotFoundError, match=r"input\[0\]"):
        other.responses.create(model="any", input=references)

    unstored = endpoint.openai.responses.create(model="any", input="Hi", store=False)
    with pytest.raises(openai.NotFoundError):
        endpoint.openai.responses.create(model="any", input="Hi", previous_response_id=unstored.id)


def test_the_store_drops_the_conversation_that_was_continued_longest_ago():
    items = [{"content": "x" * 10_000}]
    store = ResponseStore(max_bytes=35_000)
    for name in ("a", "b", "c"):
        store.add(KEY, name, items, None)
    store.add(KEY, "a2", items, store.get(KEY, "a"))
    assert [name for name in ("a", "a2", "b", "c") if store.get(KEY, name)] == ["a", "a2", "c"]

    # A conversation that was dropped while its request ran comes back whole, and is counted.
    previous = store.get(KEY, "a2")
    store.add(KEY, "large", items * 3, None)
    assert store.get(KEY, "a") is None
    store.add(KEY, "a3", items, previous)
    assert [response.id for response in store.get(KEY, "a3").chain()] == ["a3", "a2", "a"]
    assert 30_000 < store.size <= 35_000


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("model_class", ["OpenAIResponsesModel", "OpenAIChatCompletionsModel"])
def test_the_agents_sdk_runs_a_tool(endpoint, model_class, stream):
    import agents

    agents.set_tracing_disabled(True)

    @agents.function_tool
    def add(a: int, b: int) -> int:
        """Adds."""
        return a + b

    async def run():
        async with openai.AsyncOpenAI(base_url=f"{endpoint.server.url}/v1", api_key=KEY) as client:
            model = getattr(agents, model_class)("any", client)
            agent = agents.Agent(name="adder", instructions="Use the tool.", tools=[add], model=model)
            if not stream:
                return await agents.Runner.run(agent, QUESTION["content"])
            result = agents.Runner.run_streamed(agent, QUESTION["content"])
            async for _ in result.stream_events():
                pass
            return result

    asking = Reply("Let me add.", "tool_calls", 9, "I should add.", [call("c1", a=2, b=3), call("c2", a=1, b=1)])
    endpoint.backend.play([Delta("reasoning", "I sh"), asking], [FIVE])
    assert asyncio.run(run()).final_output == FIVE.content

    request = endpoint.backend.requests[1]
    request.messages[2].setdefault("reasoning", asking.reasoning)  # with chat completions, the SDK leaves it out
    assert request.messages == [
        {"role": "system", "content": "Use the tool."},
        QUESTION,
        asking.message,
        {"role": "tool", "content": "5", "tool_call_id": "c1"},
        {"role": "tool", "content": "2", "tool_call_id": "c2"},
    ]
    assert request.tools[0]["function"]["name"] == FUNCTION["name"]
