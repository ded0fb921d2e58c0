"""Turns a request into the tokens that the model reads."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from ..datasets.render.chat_template import PROBE_ANSWER, Unrenderable
from ..datasets.render.turn_text import NextTurn
from ..datasets.rows import Message, Tools
from ..environments.call_syntaxes import PROBE_KEY, PROBE_TOOL, PROBE_VALUE
from ..environments.dialogue import TURN_MARKER, Dialogue, tool_call
from .chat import ApiError, ChatRequest

#: The punctuation that closes a tool's name, such as `",`. It stops before a tag, and before the arguments.
_END_OF_NAME = re.compile(r"[^\w\s{\[<]*")


def offered_tools(request: ChatRequest) -> Tools:
    """Return the tools that the model is shown."""
    if request.tool_choice == "none":
        return None
    return request.tools or None


def prompt_tokens(dialogue: Dialogue, request: ChatRequest) -> list[int]:
    """Tokenise a whole request through the chat template. Raises `ApiError` if the template cannot write it."""
    messages = _with_tool_names(request.messages)
    with _as_api_error():
        tokens = dialogue.first_prompt(messages, offered_tools(request))
        return tokens + _given_tokens(dialogue, request)


def tokens_after_turn(dialogue: Dialogue, request: ChatRequest, turn_index: int, stop_token: int) -> list[int]:
    """Tokenise what a request adds after a turn whose tokens are known: the message at `turn_index`."""
    messages = _with_tool_names(request.messages)
    earlier = messages[:turn_index]
    later = messages[turn_index + 1 :]
    with _as_api_error():
        tokens = dialogue.observation(earlier, offered_tools(request), messages[turn_index], stop_token, later)
        return tokens + _given_tokens(dialogue, request)


def given_text(dialogue: Dialogue, request: ChatRequest) -> str:
    """Return the start of the turn that the request dictates: its prefill, or the opening of a required call."""
    if not request.prefill and request.tool_choice != "required":
        return ""

    turn = _next_turn(dialogue, request)
    if request.prefill:
        content = dialogue.renderer.encoder.escape(request.prefill) + TURN_MARKER
        return turn.text_of({**PROBE_ANSWER, "content": content}).rpartition(TURN_MARKER)[0]

    probe_call = tool_call(0, PROBE_TOOL, {PROBE_KEY: PROBE_VALUE})
    text = turn.text_of({**PROBE_ANSWER, "content": "", "tool_calls": [probe_call]})
    before_name, _, after_name = text.partition(PROBE_TOOL)
    if not request.required_tool:
        return before_name
    end_of_name = _END_OF_NAME.match(after_name)
    assert end_of_name
    return before_name + dialogue.renderer.encoder.escape(request.required_tool) + end_of_name[0]


def _next_turn(dialogue: Dialogue, request: ChatRequest) -> NextTurn:
    return dialogue.chat.opening(_with_tool_names(request.messages), offered_tools(request), set())


def _given_tokens(dialogue: Dialogue, request: ChatRequest) -> list[int]:
    text = given_text(dialogue, request)
    if not text:
        return []
    prompt = _next_turn(dialogue, request).prompt
    return dialogue.renderer.encoder.continuations([(prompt, text)])[0]


def _with_tool_names(messages: list[Message]) -> list[Message]:
    """Give each tool's result the name of its tool. Some templates write it, and clients send only the call's id."""
    names = {}
    named = []
    for message in messages:
        for call in message.get("tool_calls", ()):
            names[call["id"]] = call["function"]["name"]
        if message.get("tool_call_id") in names:
            message = {**message, "name": names[message["tool_call_id"]]}
        named.append(message)
    return named


@contextmanager
def _as_api_error() -> Iterator[None]:
    try:
        yield
    except Unrenderable as error:
        raise ApiError("invalid_request", f"The model cannot read this request: {error}.") from None
