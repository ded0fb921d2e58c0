"""OpenAI's chat completions."""

import secrets
import time
from collections.abc import AsyncGenerator, Iterator
from dataclasses import replace
from typing import Any

from ...datasets.rows import Message
from ..chat import ApiError, ChatRequest, Delta, Event, Finish, Reply, Started, assistant_message
from . import request_parts
from .errors import openai_error
from .exchange import Exchange, arguments_json, to_json
from .fields import Fields

ID_PREFIX = "chatcmpl-"
MAX_CHOICES = 128
#: The fields that would change the answer and that no sampler honours, each with the values at which it does nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {
    **request_parts.UNSUPPORTED_SAMPLING,
    "response_format": ({}, {"type": "text"}),
    "logprobs": (False,),
    "modalities": ([], ["text"]),
    "audio": (),
    "web_search_options": (),
    "moderation": (),
    "functions": ([],),
    "function_call": ("none", "auto"),
}
FINISH_REASONS: dict[Finish, str] = {
    "stop": "stop",
    "stop_string": "stop",
    "tool_calls": "tool_calls",
    "length": "length",
}


def _read_message(message: Fields) -> Message:
    role = message.one_of("role", [*request_parts.ROLES, "tool"])
    request_parts.require_content(message)
    content = request_parts.content_text(message)
    if role == "tool":
        return request_parts.tool_message(message.required_text("tool_call_id"), content)
    if role != "assistant":
        return {"role": request_parts.ROLES[role], "content": content}

    message.refuse_unsupported({"audio": (), "function_call": ()})
    reasoning = message.text("reasoning_content") or message.text("reasoning")
    calls = [_read_call(call) for call in message.children("tool_calls")]
    return assistant_message(content or message.text("refusal"), reasoning, calls)


def _read_call(call: Fields) -> dict[str, Any]:
    call.one_of("type", ["function"], default="function")
    return request_parts.tool_call(call.required_text("id"), call.child("function"))


def _read_tools(body: Fields) -> dict[str, Any]:
    tools = []
    for tool in body.children("tools"):
        tool.one_of("type", ["function"], default="function")
        tools.append(request_parts.tool_schema(tool.child("function")))

    if not isinstance(body.get("tool_choice"), dict):
        choice = body.one_of("tool_choice", ["auto", "none", "required"], default="auto")
        return request_parts.tool_settings(tools, choice, None)
    named = body.child("tool_choice")
    named.one_of("type", ["function"], default="function")
    return request_parts.tool_settings(tools, "required", named.child("function").required_text("name"))


def _reasoning_fields(text: str) -> dict[str, str]:
    """Return reasoning under both of the names that clients look for."""
    return {"reasoning_content": text, "reasoning": text}


def _written_call(call: dict[str, Any]) -> dict[str, Any]:
    function = {"name": call["function"]["name"], "arguments": arguments_json(call)}
    return {"id": call["id"], "type": "function", "function": function}


def _written_message(reply: Reply) -> dict[str, Any]:
    message: dict[str, Any] = {"role": "assistant", "content": reply.content, "refusal": None}
    if reply.reasoning:
        message |= _reasoning_fields(reply.reasoning)
    if reply.tool_calls:
        message["content"] = reply.content or None
        message["tool_calls"] = [_written_call(call) for call in reply.tool_calls]
    return message


def _heading(started: Started, kind: str) -> dict[str, Any]:
    return {"id": ID_PREFIX + started.id, "object": kind, "created": int(time.time()), "model": started.model}


def _usage(started: Started, replies: list[Reply]) -> dict[str, int]:
    completion_tokens = sum(reply.completion_tokens for reply in replies)
    return {
        "prompt_tokens": started.prompt_tokens,
        "completion_tokens": completion_tokens,
        "total_tokens": started.prompt_tokens + completion_tokens,
    }


def _event(payload: dict[str, Any]) -> str:
    return f"data: {to_json(payload)}\n\n"


class ChatCompletion(Exchange):
    """A request to `/v1/chat/completions`, and its reply."""

    def read(self, body: Fields) -> ChatRequest:
        body.refuse_unsupported(UNSUPPORTED)
        self._choices = body.integer("n", 1, MAX_CHOICES) or 1
        self._streams_usage = body.child("stream_options").flag("include_usage")
        messages = [_read_message(message) for message in body.children("messages")]
        return ChatRequest(
            messages=request_parts.require_messages(messages, "messages"),
            parallel_tool_calls=body.flag("parallel_tool_calls", default=True),
            max_tokens=body.integer("max_completion_tokens", 1) or body.integer("max_tokens", 1),
            stop=request_parts.stop_strings(body, "stop"),
            user=request_parts.openai_user(body),
            stream=body.flag("stream"),
            **_read_tools(body),
            **request_parts.sampling_settings(body),
        )

    def answers(self) -> list[AsyncGenerator[Event, None]]:
        if self._choices == 1:
            return super().answers()
        first_seed = self.request.seed
        if first_seed is None:
            first_seed = secrets.randbits(63)
        requests = [replace(self.request, seed=(first_seed + choice) % 2**63) for choice in range(self._choices)]
        return [self.caller.backend.answer(self.caller.key, request) for request in requests]

    def whole(self, started: Started, replies: list[Reply]) -> dict[str, Any]:
        choices = []
        for index, reply in enumerate(replies):
            message = _written_message(reply)
            finish_reason = FINISH_REASONS[reply.finish]
            choices.append({"index": index, "message": message, "logprobs": None, "finish_reason": finish_reason})
        return _heading(started, "chat.completion") | {"choices": choices, "usage": _usage(started, replies)}

    def open_stream(self, started: Started) -> Iterator[str]:
        self._started = started
        self._heading = _heading(started, "chat.completion.chunk")
        for choice in range(self._choices):
            yield self._chunk(choice, {"role": "assistant", "content": ""})

    def stream_delta(self, choice: int, delta: Delta) -> Iterator[str]:
        if delta.kind == "reasoning":
            yield self._chunk(choice, _reasoning_fields(delta.text))
        else:
            yield self._chunk(choice, {"content": delta.text})

    def finish_choice(self, choice: int, reply: Reply) -> Iterator[str]:
        for index, call in enumerate(reply.tool_calls):
            yield self._chunk(choice, {"tool_calls": [{"index": index, **_written_call(call)}]})
        yield self._chunk(choice, {}, FINISH_REASONS[reply.finish])

    def close_stream(self, replies: list[Reply]) -> Iterator[str]:
        if self._streams_usage:
            yield _event(self._heading | {"choices": [], "usage": _usage(self._started, replies)})
        yield "data: [DONE]\n\n"

    def fail_stream(self, error: ApiError) -> Iterator[str]:
        _, body = openai_error(error)
        yield _event(body)

    def _chunk(self, choice: int, delta: dict[str, Any], finish_reason: str | None = None) -> str:
        written = {"index": choice, "delta": delta, "logprobs": None, "finish_reason": finish_reason}
        return _event(self._heading | {"choices": [written]})
