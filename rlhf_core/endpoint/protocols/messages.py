"""Anthropic's messages, and its count of a request's tokens."""

from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from ...datasets.rows import Message
from ..chat import ApiError, ChatRequest, Delta, Event, Finish, Reply, Started, assistant_message
from . import request_parts
from .errors import anthropic_error
from .exchange import Exchange, arguments_json, named_event
from .fields import Fields, invalid

ID_PREFIX = "msg_"
#: The fields that would change the answer and that no sampler honours, each with the values at which it does nothing.
UNSUPPORTED: dict[str, tuple[Any, ...]] = {"output_format": (), "container": (), "mcp_servers": ([],)}
TOOL_CHOICES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}
STOP_REASONS: dict[Finish, str] = {
    "stop": "end_turn",
    "stop_string": "stop_sequence",
    "tool_calls": "tool_use",
    "length": "max_tokens",
}
#: Claude Code begins its system prompt with such a block. It differs between requests, so they would share no prefix.
BILLING_BLOCK = "x-anthropic-billing-header"
#: Some clients drop a thinking block that has no signature. It is never checked.
SIGNATURE = "unsigned"


def _read_system(body: Fields) -> list[Message]:
    texts = [request_parts.part_text(block) for block in request_parts.content_parts(body, "system")]
    content = request_parts.join_texts([text for text in texts if not text.startswith(BILLING_BLOCK)])
    if not content:
        return []
    return [{"role": "system", "content": content}]


def _read_assistant_block(block: Fields) -> Message:
    kind = block.text("type")
    if kind in ("thinking", "redacted_thinking"):
        return assistant_message(reasoning=block.text("thinking"))
    if kind == "tool_use":
        call = request_parts.tool_call(block.required_text("id"), block, "input")
        return assistant_message(tool_calls=[call])
    return assistant_message(request_parts.part_text(block))


def _read_user_block(block: Fields) -> Message:
    if block.text("type") == "tool_result":
        return request_parts.tool_message(block.required_text("tool_use_id"), request_parts.content_text(block))
    return {"role": "user", "content": request_parts.part_text(block)}


def _read_blocks(message: Fields) -> list[Message]:
    """Return a message of its own for each block of a message."""
    role = message.one_of("role", ["user", "assistant", "system"])
    request_parts.require_content(message)
    blocks = request_parts.content_parts(message, "content")
    if role == "system" or not blocks:
        return [{"role": role, "content": request_parts.content_text(message)}]
    if role == "assistant":
        return [_read_assistant_block(block) for block in blocks]
    return [_read_user_block(block) for block in blocks]


def _read_turns(body: Fields) -> list[Message]:
    """Return the conversation. In this API, messages of one role that follow each other are one turn."""
    pieces = [piece for message in body.children("messages") for piece in _read_blocks(message)]
    turns = request_parts.merge_turns(pieces, "assistant", separator="")
    return request_parts.merge_turns(turns, "user", separator="\n")


def _take_prefill(turns: list[Message]) -> str:
    """Remove a last turn that is the assistant's, and return its text, which the model is to continue."""
    if not turns or turns[-1]["role"] != "assistant":
        return ""
    begun = turns.pop()
    if "tool_calls" in begun:
        raise invalid("messages", "ends with a `tool_use` block, which needs a `tool_result` after it")
    return begun["content"]


def _read_tools(body: Fields) -> dict[str, Any]:
    tools = []
    for tool in body.children("tools"):
        tool.one_of("type", ["custom"], default="custom")
        tools.append(request_parts.tool_schema(tool, "input_schema"))

    choice = body.child("tool_choice")
    kind = choice.one_of("type", TOOL_CHOICES, default="auto")
    required_tool = None
    if kind == "tool":
        required_tool = choice.required_text("name")
    return request_parts.tool_settings(tools, TOOL_CHOICES[kind], required_tool)


def _text_block(kind: str, text: str) -> dict[str, Any]:
    """Return the block that holds a reply's reasoning or its content."""
    if kind == "reasoning":
        return {"type": "thinking", "thinking": text, "signature": SIGNATURE}
    return {"type": "text", "text": text}


def _tool_block(call: dict[str, Any]) -> dict[str, Any]:
    function = call["function"]
    return {"type": "tool_use", "id": call["id"], "name": function["name"], "input": function["arguments"]}


def _empty_message(started: Started) -> dict[str, Any]:
    usage = {
        "input_tokens": started.prompt_tokens,
        "output_tokens": 0,
        "cache_creation_input_tokens": 0,
        "cache_read_input_tokens": 0,
    }
    return {
        "id": ID_PREFIX + started.id,
        "type": "message",
        "role": "assistant",
        "model": started.model,
        "content": [],
        "stop_reason": None,
        "stop_sequence": None,
        "usage": usage,
    }


def _stop_fields(reply: Reply) -> dict[str, Any]:
    return {"stop_reason": STOP_REASONS[reply.finish], "stop_sequence": reply.stop_string}


class AnthropicMessage(Exchange):
    """A request to `/v1/messages`, and its reply."""

    def read(self, body: Fields) -> ChatRequest:
        body.refuse_unsupported(UNSUPPORTED)
        body.child("output_config").refuse_unsupported({"format": ()})
        # A program that does not ask for thinking takes the first block to be the text.
        self._shows_thinking = body.child("thinking").text("type", default="disabled") != "disabled"

        turns = _read_turns(body)
        prefill = _take_prefill(turns)
        return ChatRequest(
            messages=_read_system(body) + request_parts.require_messages(turns, "messages"),
            parallel_tool_calls=not body.child("tool_choice").flag("disable_parallel_tool_use"),
            prefill=prefill,
            max_tokens=body.integer("max_tokens", 1),
            stop=request_parts.stop_strings(body, "stop_sequences"),
            user=body.child("metadata").text("user_id") or None,
            stream=body.flag("stream"),
            **_read_tools(body),
            **request_parts.sampling_settings(body),
        )

    def whole(self, started: Started, replies: list[Reply]) -> dict[str, Any]:
        [reply] = replies
        message = _empty_message(started) | _stop_fields(reply)
        message["usage"]["output_tokens"] = reply.completion_tokens
        if reply.reasoning and self._shows_thinking:
            message["content"].append(_text_block("reasoning", reply.reasoning))
        if reply.content or not reply.tool_calls:
            message["content"].append(_text_block("content", reply.content))
        message["content"] += [_tool_block(call) for call in reply.tool_calls]
        return message

    def open_stream(self, started: Started) -> Iterator[str]:
        self._block_index = -1
        self._open_kind: str | None = None
        yield named_event({"type": "message_start", "message": _empty_message(started)})

    def stream_delta(self, choice: int, delta: Delta) -> Iterator[str]:
        if delta.kind == "reasoning" and not self._shows_thinking:
            return
        if delta.kind != self._open_kind:
            yield from self._start_block(delta.kind, _text_block(delta.kind, ""))
        if delta.kind == "reasoning":
            yield self._block_delta({"type": "thinking_delta", "thinking": delta.text})
        else:
            yield self._block_delta({"type": "text_delta", "text": delta.text})

    def finish_choice(self, choice: int, reply: Reply) -> Iterator[str]:
        if not reply.content and not reply.tool_calls:
            yield from self._start_block("content", _text_block("content", ""))
        for call in reply.tool_calls:
            yield from self._start_block("call", _tool_block(call) | {"input": {}})
            yield self._block_delta({"type": "input_json_delta", "partial_json": arguments_json(call)})
        yield from self._stop_block()

    def close_stream(self, replies: list[Reply]) -> Iterator[str]:
        [reply] = replies
        usage = {"output_tokens": reply.completion_tokens}
        yield named_event({"type": "message_delta", "delta": _stop_fields(reply), "usage": usage})
        yield named_event({"type": "message_stop"})

    def fail_stream(self, error: ApiError) -> Iterator[str]:
        _, body = anthropic_error(error)
        yield named_event(body)

    def ping(self) -> str:
        return named_event({"type": "ping"})

    def _start_block(self, kind: str, block: dict[str, Any]) -> Iterator[str]:
        yield from self._stop_block()
        self._block_index += 1
        self._open_kind = kind
        if kind == "reasoning":
            block = block | {"signature": ""}
        yield named_event({"type": "content_block_start", "index": self._block_index, "content_block": block})

    def _block_delta(self, delta: dict[str, str]) -> str:
        return named_event({"type": "content_block_delta", "index": self._block_index, "delta": delta})

    def _stop_block(self) -> Iterator[str]:
        if self._open_kind == "reasoning":
            yield self._block_delta({"type": "signature_delta", "signature": SIGNATURE})
        if self._open_kind is not None:
            yield named_event({"type": "content_block_stop", "index": self._block_index})
        self._open_kind = None


class TokenCount(AnthropicMessage):
    """A request to `/v1/messages/count_tokens`. The backend is asked for an answer, and left once it has accepted."""

    def read(self, body: Fields) -> ChatRequest:
        return replace(super().read(body), max_tokens=1, stream=False, only_counts=True)

    def answers(self) -> list[AsyncGenerator[Event, None]]:
        return [self._only_start()]

    def whole(self, started: Started, replies: list[Reply]) -> dict[str, Any]:
        return {"input_tokens": started.prompt_tokens}

    async def _only_start(self) -> AsyncGenerator[Event, None]:
        async with aclosing(self.caller.backend.answer(self.caller.key, self.request)) as events:
            started = await anext(events)
        yield started
        yield Reply(content="", finish="length", completion_tokens=0)
