"""Converts the common conversation formats to OpenAI-style messages whose content is text."""

import ast
import datetime
import json
import re
import warnings
from decimal import Decimal
from typing import Any

from .chat import Message, Tools
from .json_rows import check_nesting, parse_json
from .limits import MAX_ROW_CHARACTERS, ROW_TOO_LONG
from .rows import BadRow, Number, as_list, excerpt

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
_SPEAKER = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_SPEAKER_ON_A_LINE = re.compile(r"(?:\A\s*|\n)(Human|Assistant): ?")
_STRUCTURE = re.compile(r"""\s*(\[\s*)?\{\s*["']""")


def text_of(value: Any, field: str) -> str:
    """Convert a scalar to text. A JSON number keeps its spelling."""
    if isinstance(value, str):
        if len(value) > MAX_ROW_CHARACTERS:
            raise BadRow(ROW_TOO_LONG, field)
        return value
    if isinstance(value, Number):
        return value.spelling
    if value is None or value != value:
        raise BadRow("has no value", field)
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, int | float | Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, bytes):
        try:
            return text_of(value.decode(), field)
        except UnicodeDecodeError:
            raise BadRow("holds bytes that are not UTF-8 text", field) from None
    raise BadRow(f"must be text, not {excerpt(value)}", field)


def is_blank(value: Any) -> bool:
    return value is None or value != value or value == [] or (isinstance(value, str) and not value.strip())


def structure_of(value: Any, field: str) -> Any:
    """Parse a list or object that is stored as text: as JSON, or as pandas writes it into a CSV file."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value)
    except BadRow as problem:
        try:
            with warnings.catch_warnings(action="ignore"):
                parsed = ast.literal_eval(value.strip() if len(value) < 2**20 else "")
            check_nesting(parsed)
            return parse_json(json.dumps(parsed))
        except (BadRow, SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            raise BadRow(problem.problem, field) from None


def conversation_in_cell(text: str, field: str) -> Any:
    """Parse a table cell that holds a conversation as JSON or a Python literal. Other text is returned as it is."""
    if not _STRUCTURE.match(text):
        return text
    try:
        value = structure_of(text, field)
    except BadRow:
        if re.match(r"""\s*\[\s*\{\s*["'](role|from|content)["']""", text):
            raise
        return text
    first = value[0] if isinstance(value, list) and value else value
    keys = set(first) if isinstance(first, dict) else set()
    return value if {"role", "content"} <= keys or {"from", "value"} <= keys or keys == {"messages"} else text


def transcript(text: str) -> list[Message] | None:
    """The turns of a `Human:` and `Assistant:` transcript, or None if `text` is not one."""
    if not text.lstrip().startswith("Human:") or "\nAssistant:" not in text:
        return None
    parts = (_SPEAKER if "\n\nAssistant:" in text else _SPEAKER_ON_A_LINE).split(text)[1:]
    return [{"role": ROLES[who.lower()], "content": said} for who, said in zip(parts[::2], parts[1::2], strict=True)]


def messages_of(value: Any, field: str, role: str) -> list[Message]:
    """Convert one column's value to messages. Text that is not a transcript becomes one message of `role`."""
    if isinstance(value, dict):
        value = value.get("messages", [value])
    if not isinstance(value, list):
        text = text_of(value, field)
        return transcript(text) or [{"role": role, "content": text}]
    return [_message(item, f"{field}[{index}]") for index, item in enumerate(value)]


def turns_of(value: Any, field: str) -> list[Message]:
    """Parse a whole conversation, given as messages, a transcript, [question, answer] pairs or alternating texts."""
    if isinstance(value, str) and (turns := transcript(value)):
        return turns
    value = structure_of(value, field)
    if isinstance(value, list) and all(isinstance(pair, list) for pair in value):
        if any(len(pair) != 2 for pair in value):
            raise BadRow("must hold [question, answer] pairs", field)
        value = [text_of(text, field) for pair in value for text in pair]
    if isinstance(value, list) and all(isinstance(text, str) for text in value):
        return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(value)]
    if not isinstance(value, list | dict):
        raise BadRow("has no value" if value is None else f"must be a list of messages, not {excerpt(value)}", field)
    return messages_of(value, field, "user")


def _message(item: Any, field: str) -> Message:
    if not isinstance(item, dict):
        raise BadRow(f"must be a message with `role` and `content`, not {excerpt(item)}", field)
    # Parquet gives each message the keys of all of them, with nulls.
    item = {key.strip().lower(): value for key, value in item.items() if value is not None}
    speaker = item.get("role", item.get("from", item.get("speaker")))
    role = ROLES.get(str(speaker).strip().lower())
    if role is None:
        problem = "has no `role`" if speaker is None else f"has the role {excerpt(speaker)}"
        raise BadRow(f"{problem}; the roles are system, user, assistant and tool", field)
    content = item.get("content", item.get("value", item.get("text")))
    calls = item.get("tool_calls") or item.get("function_call")
    if role == "call":
        role, calls, content = "assistant", content, ""
    if role == "tool" and not isinstance(content, str | None) and not _has_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)
    text = "" if content is None and calls else _content(content, f"{field}.content")
    message: Message = {"role": role, "content": text}
    if calls:
        message["tool_calls"] = [_call(call, field) for call in as_list(structure_of(calls, field))]
    for key in ("name", "tool_call_id", "reasoning_content", "thinking"):
        if item.get(key):
            message[key] = text_of(item[key], f"{field}.{key}")
    if role == "assistant" and item.get("weight", 1) != 1:
        if item["weight"] != 0:
            raise BadRow(f"must be 0 or 1, not {excerpt(item['weight'])}", f"{field}.weight")
        message["weight"] = 0
    return message


def _has_parts(content: Any) -> bool:
    return isinstance(content, list) and any(isinstance(part, dict) and "text" in part for part in content)


def _content(content: Any, field: str) -> str:
    if not isinstance(content, list):
        return text_of(content, field)
    texts = []
    for part in content:
        if isinstance(part, dict) and part.get("type", "text") not in ("text", "input_text", "output_text"):
            raise BadRow(f"has a part of type {excerpt(part['type'])}, and only text is supported", field)
        texts.append(text_of(part.get("text") if isinstance(part, dict) else part, field))
    return "".join(texts)


def _call(call: Any, field: str) -> dict[str, Any]:
    """Normalise a tool call. Its arguments become an object, as chat templates expect; OpenAI's files have a string."""
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"a tool call needs a `name`: {excerpt(call)}", field)
    arguments = structure_of(function.get("arguments") or function.get("parameters") or {}, f"{field}.arguments")
    identity = {"id": call["id"]} if call.get("id") else {}
    return {**identity, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def tools_of(value: Any, field: str) -> Tools:
    if is_blank(value):
        return None
    tools = []
    for tool in as_list(structure_of(value, field) or []):
        function = (tool.get("function") or tool) if isinstance(tool, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRow(f"a tool needs a `name`: {excerpt(tool)}", field)
        tools.append({"type": "function", "function": {k: v for k, v in function.items() if k != "type"}})
    return tools or None
