"""The items of OpenAI's responses: reads those of a request as messages, and writes those of a reply."""

from collections.abc import Callable
from typing import Any

from ...datasets.rows import Message
from ..chat import assistant_message
from . import request_parts
from .exchange import arguments_json
from .fields import Fields

Item = dict[str, Any]


def _read_message(item: Fields) -> Message:
    role = request_parts.ROLES[item.one_of("role", request_parts.ROLES)]
    request_parts.require_content(item)
    return {"role": role, "content": request_parts.content_text(item)}


def _read_reasoning(item: Fields) -> Message:
    reasoning = request_parts.content_text(item) or request_parts.content_text(item, "summary")
    return assistant_message(reasoning=reasoning)


def _read_call(item: Fields) -> Message:
    call = request_parts.tool_call(item.required_text("call_id"), item)
    return assistant_message(tool_calls=[call])


def _read_call_output(item: Fields) -> Message:
    return request_parts.tool_message(item.required_text("call_id"), request_parts.content_text(item, "output"))


_READERS: dict[str, Callable[[Fields], Message]] = {
    "message": _read_message,
    "reasoning": _read_reasoning,
    "function_call": _read_call,
    "function_call_output": _read_call_output,
}


def read_items(items: list[Fields]) -> list[Message]:
    """Return the conversation. Reasoning, text and calls that follow each other are one turn of the assistant."""
    pieces = []
    for item in items:
        kind = item.one_of("type", _READERS, default="message")
        pieces.append(_READERS[kind](item))
    return request_parts.merge_turns(pieces, "assistant", separator="\n")


def item_id(prefix: str, reply_id: str, index: int) -> str:
    """Return the id of an output item. It holds the reply's id, so that a reference to the item finds the reply."""
    return f"{prefix}_{reply_id}_{index}"


def reply_of_item(public_id: str) -> str:
    """Return the id of the reply that an output item belongs to."""
    _, _, rest = public_id.partition("_")
    return rest.rpartition("_")[0]


def text_part(kind: str, text: str) -> dict[str, Any]:
    """Return the content part that holds a reply's reasoning or its content."""
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}


def text_item(kind: str, text: str, reply_id: str, index: int) -> Item:
    """Return the output item that holds a reply's reasoning or its content."""
    shared = {"status": "completed", "content": [text_part(kind, text)]}
    if kind == "reasoning":
        return {"id": item_id("rs", reply_id, index), "type": "reasoning", "summary": [], **shared}
    return {"id": item_id("msg", reply_id, index), "type": "message", "role": "assistant", **shared}


def call_item(call: dict[str, Any], reply_id: str, index: int) -> Item:
    """Return the output item of a tool call."""
    return {
        "id": item_id("fc", reply_id, index),
        "type": "function_call",
        "status": "completed",
        "call_id": call["id"],
        "name": call["function"]["name"],
        "arguments": arguments_json(call),
    }
