"""Turns messages and tools into the parts that the labelling page draws.

A part has a `label`, and its content in two forms: styled as `html`, and unstyled as `plain`.
"""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from . import markup

Part = dict[str, str]
#: The keys of a message that are shown in another way, or that only link it to a call or mark it for training.
_HANDLED_KEYS = ("role", "name", "content", "tool_calls", "tool_call_id", "weight")


def _markdown_part(label: str, text: str) -> Part:
    return {"label": label, "html": markup.styled(text), "plain": markup.plain(text)}


def _output_part(text: str) -> Part:
    """Return the part for a program's output, which is not read as Markdown."""
    html = markup.plain(text)
    return {"label": "", "html": f'<div class="output">{html}</div>', "plain": html}


def _json_part(label: str, value: Any, indent: int | None) -> Part:
    text = json.dumps(value, indent=indent, ensure_ascii=False)
    return {"label": label, "html": markup.code(text, "json"), "plain": markup.plain(text)}


def render_message(message: Mapping[str, Any]) -> dict[str, Any]:
    """Return a message's `title` and `parts`: its reasoning or other fields, its text, and its tool calls."""
    title = message["role"]
    if message.get("name"):
        title += f": {message['name']}"

    parts = []
    for key, value in message.items():
        if value and key not in _HANDLED_KEYS:
            parts.append(_markdown_part(key, str(value)))

    content = message["content"]
    if content and message["role"] == "tool":
        parts.append(_output_part(content))
    elif content:
        parts.append(_markdown_part("", content))

    for call in message.get("tool_calls") or ():
        function = call["function"]
        parts.append(_json_part(f"Calls {function['name']}", function["arguments"], indent=2))
    return {"title": title, "parts": parts}


def render_tools(tools: Sequence[Mapping[str, Any]]) -> list[Part]:
    """Return the parts for the tools that the model was offered: each one's description, and the rest of its schema."""
    parts = []
    for tool in tools:
        schema = dict(tool.get("function", tool))
        name = schema.pop("name", "")
        description = schema.pop("description", "")
        parts.append(_markdown_part(name, str(description)))
        if schema:
            parts.append(_json_part("", schema, indent=None))
    return parts
