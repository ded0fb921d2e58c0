"""Reads what the protocols' requests have in common: content, tools and their calls, and the sampling settings."""

from itertools import groupby
from operator import itemgetter
from typing import Any

from ...datasets.rows import Message, excerpt
from ..chat import assistant_message
from .fields import Fields, invalid, parse_json

#: The role that each of OpenAI's stands for.
ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant"}
#: The field that holds the text, for each type of content part that is text.
TEXT_PARTS = {
    **dict.fromkeys(("text", "input_text", "output_text", "reasoning_text", "summary_text"), "text"),
    "refusal": "refusal",
}
#: The settings of sampling that no sampler honours, each with the value at which it does nothing.
UNSUPPORTED_SAMPLING: dict[str, tuple[Any, ...]] = {
    "top_logprobs": (0,),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "min_p": (0,),
    "logit_bias": ({},),
}
MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 1000


def require_content(message: Fields) -> None:
    """Refuse a message of the user or the system that has no `content`. Its text may be under a misspelt name."""
    if message.get("content") is None and message.text("role") not in ("assistant", "tool"):
        raise message.error("content", "is required")


def content_parts(owner: Fields, name: str) -> list[Fields]:
    """Return the parts of a field that is either a string or a list of parts."""
    content = owner.get(name)
    if isinstance(content, str):
        return [Fields({"type": "text", "text": content}, owner.path_of(name))]
    if not isinstance(content, list | None):
        raise owner.error(name, f"must be a string or a list of parts, not {excerpt(content)}")
    return owner.children(name)


def part_text(part: Fields) -> str:
    """Return the text of a content part. This is the one place that refuses images, audio and files."""
    kind = part.required_text("type")
    if kind not in TEXT_PARTS:
        raise invalid(
            part.path, f"has the type {excerpt(kind)}. This endpoint takes text, and no images, audio or files"
        )
    if part.get(TEXT_PARTS[kind]) is None:
        raise part.error(TEXT_PARTS[kind], "is required")
    return part.text(TEXT_PARTS[kind])


def join_texts(texts: list[str]) -> str:
    """Join the texts of one message, each on a line of its own."""
    return "\n".join(text for text in texts if text)


def content_text(owner: Fields, name: str = "content") -> str:
    """Return a field that is a string or a list of parts as one string."""
    return join_texts([part_text(part) for part in content_parts(owner, name)])


def merge_turns(pieces: list[Message], role: str, separator: str) -> list[Message]:
    """Make one message of each run of messages that have this role. `separator` goes between their contents."""
    messages: list[Message] = []
    for run_role, run in groupby(pieces, key=itemgetter("role")):
        if run_role == role:
            messages.append(_merge_run(list(run), separator) | {"role": role})
        else:
            messages += run
    return messages


def _merge_run(run: list[Message], separator: str) -> Message:
    content = separator.join(piece["content"] for piece in run if piece["content"])
    reasoning = "".join(piece.get("reasoning", "") for piece in run)
    tool_calls = [call for piece in run for call in piece.get("tool_calls", [])]
    return assistant_message(content, reasoning, tool_calls)


def tool_message(call_id: str, content: str) -> Message:
    """Return the result of a tool call as a message."""
    return {"role": "tool", "content": content, "tool_call_id": call_id}


def tool_call(call_id: str, function: Fields, arguments_field: str = "arguments") -> dict[str, Any]:
    """Return a call of a tool. Its arguments may be an object, or an object's JSON."""
    arguments = function.get(arguments_field)
    path = function.path_of(arguments_field)
    if arguments is None or arguments == "":
        arguments = {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, path)
    called = {"name": function.required_text("name"), "arguments": Fields(arguments, path).values}
    return {"id": call_id, "type": "function", "function": called}


def tool_schema(function: Fields, parameters_field: str = "parameters") -> dict[str, Any]:
    """Return a tool's description. Many chat templates need all three fields, so missing ones are filled in."""
    parameters = function.child(parameters_field)
    parameters.child("properties")  # refuses any but an object, since calls are read by it
    described = {
        "name": function.required_text("name"),
        "description": function.text("description"),
        "parameters": parameters.values or {"type": "object", "properties": {}},
    }
    return {"type": "function", "function": described}


def tool_settings(tools: list[dict[str, Any]], choice: str, required_tool: str | None) -> dict[str, Any]:
    """Return the fields of `ChatRequest` that say which tools there are, and which must be called."""
    names = [tool["function"]["name"] for tool in tools]
    if required_tool is not None and required_tool not in names:
        raise invalid("tool_choice", f"names {excerpt(required_tool)}, which is not among `tools`")
    if choice == "required" and not tools:
        raise invalid("tool_choice", "requires a call, and `tools` is empty")
    return {"tools": tools or None, "tool_choice": choice, "required_tool": required_tool}


def sampling_settings(body: Fields) -> dict[str, Any]:
    """Return the fields of `ChatRequest` that say how tokens are drawn. `top_p` and `top_k` are positive, or None."""
    top_p = body.number("top_p", 0, 1)
    top_k = body.integer("top_k", -1)
    if top_k in (-1, 0):
        top_k = None
    if top_p == 0:
        # Only the likeliest token is left.
        top_p = None
        top_k = 1

    seed = body.integer("seed", -(2**63), 2**64 - 1)
    if seed is not None:
        seed %= 2**63
    return {"temperature": body.number("temperature", 0, 2), "top_p": top_p, "top_k": top_k, "seed": seed}


def stop_strings(body: Fields, name: str) -> tuple[str, ...]:
    """Return the stop strings, which may be given as one string or as a list. Empty ones are left out."""
    if isinstance(body.get(name), str):
        strings = [body.text(name)]
    else:
        strings = body.array(name)

    if len(strings) > MAX_STOP_STRINGS:
        raise body.error(name, f"may hold at most {MAX_STOP_STRINGS} strings")
    for string in strings:
        if not isinstance(string, str) or len(string) > MAX_STOP_CHARACTERS:
            raise body.error(name, f"must hold strings of at most {MAX_STOP_CHARACTERS:,} characters")
    return tuple(string for string in strings if string)


def openai_user(body: Fields) -> str | None:
    """Return the name that a request to one of OpenAI's APIs gives to the person who is asking."""
    return body.text("safety_identifier") or body.text("user") or None


def require_messages(messages: list[Message], name: str) -> list[Message]:
    """Return the conversation, unless it is empty."""
    if not messages:
        raise invalid(name, "must hold at least one message for the model to answer")
    return messages
