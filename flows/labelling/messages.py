"""Messages and tools as the page shows them: each is a title and a list of parts."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from .markup import code, plain, styled

Part = dict[str, str]
#: Keys of a message that its title shows, or that only link it to a call or mark it for training.
_NOT_PARTS = ("role", "name", "content", "tool_calls", "tool_call_id", "weight")


def _text(label: str, text: str, is_output: bool = False) -> Part:
    """Make a part of a text. A program's output is not read as Markdown."""
    html = f'<div class="output">{plain(text)}</div>' if is_output else styled(text)
    return {"label": label, "html": html, "plain": plain(text)}


def _json(label: str, value: Any, indent: int | None) -> Part:
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    return {"label": label, "html": code(text, "json"), "plain": plain(text)}


def shown(message: Mapping[str, Any]) -> dict[str, Any]:
    """Return a message's `title` and `parts`: its reasoning or other fields, its text, and its tool calls."""
    parts = [_text(key, str(value)) for key, value in message.items() if value and key not in _NOT_PARTS]
    if message["content"]:
        parts.append(_text("", message["content"], is_output=message["role"] == "tool"))
    for call in message.get("tool_calls") or ():
        function = call["function"]
        parts.append(_json(f"Calls {function['name']}", function["arguments"], indent=2))
    return {"title": ": ".join(filter(None, [message["role"], message.get("name")])), "parts": parts}


def shown_tools(tools: Sequence[Mapping[str, Any]]) -> list[Part]:
    """Return the parts of the tools that the model was offered: each one's description, and the rest of its schema."""
    parts = []
    for tool in tools:
        schema = dict(tool.get("function", tool))
        parts.append(_text(schema.pop("name", ""), str(schema.pop("description", ""))))
        if schema:
            parts.append(_json("", schema, indent=None))
    return parts
