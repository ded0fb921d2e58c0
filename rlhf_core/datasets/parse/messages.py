"""Converts the common conversation formats to OpenAI-style messages whose content is text."""

import ast
import datetime
import json
import re
import warnings
from decimal import Decimal
from typing import Any

from ..io.json_files import check_nesting, parse_json
from ..io.limits import MAX_ROW_CHARACTERS, ROW_TOO_LONG
from ..render.renderer import Message, Tools
from ..rows import BadRow, Number, as_list, excerpt
from . import reasoning
from .media import refuse_media

ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
#: The keys that say whether a turn is trained, each with the value that says no.
_MARKS = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), 0),
    **dict.fromkeys(("train", "training", "trainable", "train_on_turn"), 0),
    "masked": 1,
}
_FLAGS = {"0": 0, "0.0": 0, "-0.0": 0, "false": 0, "no": 0, "1": 1, "1.0": 1, "true": 1, "yes": 1}
_PARTLY_MARKED = "marks only a part of the turn for training, and a turn is trained whole or not at all"
#: The keys of a message, or of a part of one, that hold what is said.
_SAID = ("content", "value", "text", "tool_calls", "function_call")
_TEXT_PARTS = ("text", "input_text", "output_text")
_CALL_PARTS = ("tool_call", "function_call", "tool_use")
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
    messages: list[Message] = []
    for index, item in enumerate(value):
        place = f"{field}[{index}]"
        message = _message(item, place)
        if messages and _goes_on_with_calls(messages[-1], message):
            messages[-1] = _one_turn(messages[-1], message, place)
        else:
            messages.append(message)
    return messages


def _goes_on_with_calls(before: Message, message: Message) -> bool:
    """Whether `message` is more of the assistant's turn `before`. Several tools write each call as its own message."""
    if not (before["role"] == message["role"] == "assistant" and "tool_calls" in message):
        return False
    called = {call["function"]["name"] for each in (before, message) for call in each.get("tool_calls", ())}
    speakers = {each["name"] for each in (before, message) if "name" in each} - called
    return len(speakers) < 2


def _one_turn(before: Message, message: Message, field: str) -> Message:
    """Join two messages of the assistant: their reasoning, their text and their calls."""
    if before.get("weight") != message.get("weight"):
        raise BadRow(_PARTLY_MARKED, field)
    turn = before | message
    for key in ("content", "reasoning_content", "thinking"):
        if key in turn:
            turn[key] = "\n\n".join(filter(None, [before.get(key), message.get(key)]))
    turn["tool_calls"] = before.get("tool_calls", []) + message["tool_calls"]
    return turn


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
    item = _from_responses_item(item)
    refuse_media(item, [key for key in item if key not in _SAID and key != "role"], field)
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
    calls = as_list(structure_of(calls, field)) if calls else []
    parts = content if isinstance(content, list) else []
    calls = calls + [call for part in parts if _is_call(part) for call in _calls_in(part, field)]
    thought = reasoning.of_message(item, list(filter(reasoning.is_reasoning, parts)))
    text = "" if content is None and (calls or thought) else _content(content, f"{field}.content")
    message: Message = {"role": role, "content": text}
    if calls:
        message["tool_calls"] = [_call(call, field) for call in calls]
    for key in ("name", "tool_call_id"):
        if item.get(key):
            message[key] = text_of(item[key], f"{field}.{key}")
    message |= thought
    if role == "assistant" and not _is_trained(item, parts, field):
        message["weight"] = 0
    return message


def _from_responses_item(item: dict[str, Any]) -> dict[str, Any]:
    """Give a role to the items of OpenAI's Responses API that have none: a call and its result."""
    if "role" in item:
        return item
    if item.get("type") == "function_call" and "name" in item:
        call = {"id": item.get("call_id"), "name": item["name"], "arguments": item.get("arguments")}
        marks = {key: value for key, value in item.items() if key in _MARKS}
        return {"role": "assistant", "tool_calls": [call], **marks}
    if item.get("type") == "function_call_output":
        return {"role": "tool", "content": item.get("output", ""), "tool_call_id": item.get("call_id")}
    return item


def _is_marked_off(item: dict[str, Any], field: str) -> bool:
    """Whether a message, or a part of one, has a mark that keeps it from being trained."""
    if _FLAGS.get(str(item.get("mask")).lower()) is not None:
        raise BadRow(
            "may mean that the turn is trained or that it is not. Name it `train` or `masked`", f"{field}.mask"
        )
    marked_off = False
    for key in (key for key in item if key in _MARKS and not is_blank(item[key])):
        flag = _FLAGS.get(str(item[key]).strip().lower())
        if flag is None:
            raise BadRow(f"must be 0 or 1, not {excerpt(item[key])}", f"{field}.{key}")
        marked_off |= flag == _MARKS[key]
    return marked_off


def _is_trained(item: dict[str, Any], parts: list[Any], field: str) -> bool:
    if _is_marked_off(item, field):
        return False
    marks = {isinstance(part, dict) and _is_marked_off(part, f"{field}.content") for part in parts}
    if len(marks) > 1 or item.get("train_detail") or item.get("training_detail"):
        raise BadRow(_PARTLY_MARKED, field)
    return marks != {True}


def _has_parts(content: Any) -> bool:
    """Whether a tool's result is a list of text parts, and not data of the tool's own."""
    parts = [part for part in content if isinstance(part, dict)] if isinstance(content, list) else []
    return any("text" in part or (part.get("type") in _TEXT_PARTS and _payload(part) is not None) for part in parts)


def _payload(part: dict[str, Any]) -> Any:
    return next((part[key] for key in ("text", "value", "content") if part.get(key) is not None), None)


def _is_call(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _CALL_PARTS


def _calls_in(part: dict[str, Any], field: str) -> list[Any]:
    return as_list(structure_of(_payload(part) or part.get(part["type"]) or part, field))


def _content(content: Any, field: str) -> str:
    """A message's text, without the parts that are reasoning or tool calls."""
    if not isinstance(content, list):
        return text_of(content, field)
    texts = []
    for part in (part for part in content if not (reasoning.is_reasoning(part) or _is_call(part))):
        if isinstance(part, dict) and part.get("type", "text") not in _TEXT_PARTS:
            raise BadRow(f"has a part of type {excerpt(part['type'])}, and only text is supported", field)
        if isinstance(part, dict):
            refuse_media(part, [key for key in part if key not in _SAID], field)
        texts.append(text_of(_payload(part) if isinstance(part, dict) else part, field))
    return "".join(texts)


def _call(call: Any, field: str) -> dict[str, Any]:
    """Normalise a tool call. Its arguments become an object, as chat templates expect; OpenAI's files have a string."""
    function = (call.get("function") or call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"a tool call needs a `name`: {excerpt(call)}", field)
    written: Any = next(filter(None, map(function.get, ("arguments", "parameters", "input", "args"))), {})
    arguments = structure_of(written, f"{field}.arguments")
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
