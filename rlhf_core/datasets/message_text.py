"""Writes messages as plain text, for people and for models that know no tools."""

import json
from collections.abc import Iterable

from .rows import Message


def text_with_tool_calls(message: Message) -> str:
    """Return a message's text, followed by a line for each of its tool calls."""
    lines = []
    if message["content"]:
        lines.append(message["content"])
    for call in message.get("tool_calls", ()):
        function = call["function"]
        arguments = json.dumps(function["arguments"], ensure_ascii=False)
        lines.append(f"{function['name']}({arguments})")
    return "\n".join(lines)


def conversation_text(messages: Iterable[Message]) -> str:
    """Return a conversation with a paragraph for each message, such as `user: Hello`."""
    return "\n\n".join(f"{message['role']}: {text_with_tool_calls(message)}" for message in messages)
