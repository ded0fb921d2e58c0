"""Converts the common conversation formats to OpenAI-style messages whose content is text.

A "raw message" is a message as a file has it, and a "part" is an item of a message's list of content. Each `field`
names a value's place in its row, for error messages.
"""

import json
import re
from typing import Any

from ..rows import BadRow, Message, Tools, as_list, excerpt
from . import reasoning
from .media import refuse_media
from .raw_values import is_blank, parse_structure, to_text

#: The role that each name of a speaker stands for. A "call" becomes a turn of the assistant that calls a tool.
ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "function_response", "tool_response", "ipython"), "tool"),
    **dict.fromkeys(("function_call", "tool_call"), "call"),
}
#: The keys that say whether a turn is trained, each with the value that says no.
_LOSS_FLAGS = {
    **dict.fromkeys(("weight", "loss", "loss_weight", "loss_scale", "loss_mask", "step_loss_mask"), 0),
    **dict.fromkeys(("train", "training", "trainable", "train_on_turn"), 0),
    "masked": 1,
}
_FLAG_VALUES = {"0": 0, "0.0": 0, "-0.0": 0, "false": 0, "no": 0, "1": 1, "1.0": 1, "true": 1, "yes": 1}
_PARTLY_TRAINED = "marks only a part of the turn for training, and a turn is trained whole or not at all"

#: The keys of a message, or of a part of one, that hold what is said.
_CONTENT_KEYS = ("content", "value", "text", "tool_calls", "function_call")
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_CALL_PART_TYPES = ("tool_call", "function_call", "tool_use")
_ARGUMENT_KEYS = ("arguments", "parameters", "input", "args")

_SPEAKER_AFTER_EMPTY_LINE = re.compile(r"(?:\A\s*|\n\n)(Human|Assistant): ?")
_SPEAKER_ON_NEW_LINE = re.compile(r"(?:\A\s*|\n)(Human|Assistant): ?")
_STARTS_LIKE_OBJECT = re.compile(r"""\s*(\[\s*)?\{\s*["']""")
_STARTS_LIKE_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|from|content)["']""")


def parse_conversation(value: Any, field: str) -> list[Message]:
    """Parse a whole conversation, given as messages, a transcript, [question, answer] pairs or alternating texts."""
    if isinstance(value, str):
        turns = parse_transcript(value)
        if turns:
            return turns

    value = parse_structure(value, field)
    if isinstance(value, list) and all(isinstance(pair, list) for pair in value):
        if any(len(pair) != 2 for pair in value):
            raise BadRow("must hold [question, answer] pairs", field)
        value = [to_text(text, field) for pair in value for text in pair]
    if isinstance(value, list) and all(isinstance(text, str) for text in value):
        roles = ("user", "assistant")
        return [{"role": roles[index % 2], "content": text} for index, text in enumerate(value)]

    if value is None:
        raise BadRow("has no value", field)
    if not isinstance(value, list | dict):
        raise BadRow(f"must be a list of messages, not {excerpt(value)}", field)
    return parse_messages(value, field, "user")


def parse_messages(value: Any, field: str, role: str) -> list[Message]:
    """Convert one column's value to messages. Text that is not a transcript becomes one message of `role`."""
    if isinstance(value, dict):
        value = value.get("messages", [value])
    if not isinstance(value, list):
        text = to_text(value, field)
        return parse_transcript(text) or [{"role": role, "content": text}]

    messages: list[Message] = []
    for index, raw_message in enumerate(value):
        message_field = f"{field}[{index}]"
        message = _parse_message(raw_message, message_field)
        if messages and _adds_calls_to(messages[-1], message):
            messages[-1] = _join_turns(messages[-1], message, message_field)
        else:
            messages.append(message)
    return messages


def parse_transcript(text: str) -> list[Message] | None:
    """Return the turns of a `Human:` and `Assistant:` transcript, or None if `text` is not one."""
    if not text.lstrip().startswith("Human:") or "\nAssistant:" not in text:
        return None
    separator = _SPEAKER_AFTER_EMPTY_LINE if "\n\nAssistant:" in text else _SPEAKER_ON_NEW_LINE
    pieces = separator.split(text)  # ["", speaker, content, speaker, content, ...]
    turns = zip(pieces[1::2], pieces[2::2], strict=True)
    return [{"role": ROLES[speaker.lower()], "content": content} for speaker, content in turns]


def parse_cell(text: str, field: str) -> Any:
    """Parse a table cell that holds a conversation as JSON or a Python literal. Other text is returned as it is."""
    if not _STARTS_LIKE_OBJECT.match(text):
        return text
    try:
        value = parse_structure(text, field)
    except BadRow:
        if _STARTS_LIKE_MESSAGES.match(text):
            raise
        return text

    first = value[0] if isinstance(value, list) and value else value
    if not isinstance(first, dict):
        return text
    keys = set(first)
    is_conversation = {"role", "content"} <= keys or {"from", "value"} <= keys or keys == {"messages"}
    return value if is_conversation else text


def parse_tools(value: Any, field: str) -> Tools:
    """Convert the descriptions of tools to OpenAI's format. Returns None if there are none."""
    if is_blank(value):
        return None
    tools = []
    for tool in as_list(parse_structure(value, field) or []):
        function = _named_function(tool)
        if function is None:
            raise BadRow(f"a tool needs a `name`: {excerpt(tool)}", field)
        schema = {key: item for key, item in function.items() if key != "type"}
        tools.append({"type": "function", "function": schema})
    return tools or None


def _adds_calls_to(previous: Message, message: Message) -> bool:
    """Whether `message` is more of the assistant's `previous` turn. Some formats give each call its own message."""
    if previous["role"] != "assistant" or message["role"] != "assistant" or "tool_calls" not in message:
        return False

    # Two speakers make two turns. But `name` may also be that of a tool which is called.
    calls = previous.get("tool_calls", []) + message["tool_calls"]
    tool_names = {call["function"]["name"] for call in calls}
    names = {turn["name"] for turn in (previous, message) if "name" in turn}
    return len(names - tool_names) < 2


def _join_turns(previous: Message, message: Message, field: str) -> Message:
    """Join two messages of the assistant: their reasoning, their text and their calls."""
    if previous.get("weight") != message.get("weight"):
        raise BadRow(_PARTLY_TRAINED, field)
    turn = previous | message
    for key in ("content", "reasoning_content", "thinking"):
        if key in turn:
            texts = [previous.get(key), message.get(key)]
            turn[key] = "\n\n".join(text for text in texts if text)
    turn["tool_calls"] = previous.get("tool_calls", []) + message["tool_calls"]
    return turn


def _parse_message(raw: Any, field: str) -> Message:
    if not isinstance(raw, dict):
        raise BadRow(f"must be a message with `role` and `content`, not {excerpt(raw)}", field)
    # Parquet gives each message the keys of all of them, with nulls.
    raw = {key.strip().lower(): value for key, value in raw.items() if value is not None}
    raw = _from_responses_api(raw)
    refuse_media(raw, [key for key in raw if key not in _CONTENT_KEYS and key != "role"], field)

    role = _parse_role(raw, field)
    content = _first_present(raw, ("content", "value", "text"))
    raw_calls = raw.get("tool_calls") or raw.get("function_call")
    if role == "call":
        role = "assistant"
        raw_calls = content
        content = ""
    if role == "tool" and not isinstance(content, str | None) and not _has_text_parts(content):
        content = json.dumps(content, ensure_ascii=False, default=str)

    parts = content if isinstance(content, list) else []
    calls = _collect_calls(raw_calls, parts, field)
    reasoning_fields = reasoning.reasoning_fields(raw, parts)
    if content is None and (calls or reasoning_fields):
        content = ""

    message: Message = {"role": role, "content": _content_text(content, f"{field}.content")}
    if calls:
        message["tool_calls"] = [_parse_call(call, field) for call in calls]
    for key in ("name", "tool_call_id"):
        if raw.get(key):
            message[key] = to_text(raw[key], f"{field}.{key}")
    message |= reasoning_fields
    if role == "assistant" and not _is_trained(raw, parts, field):
        message["weight"] = 0
    return message


def _first_present(values: dict[str, Any], keys: tuple[str, ...]) -> Any:
    """Return the value of the first of these keys that has one, or None."""
    for key in keys:
        if values.get(key) is not None:
            return values[key]
    return None


def _from_responses_api(raw: dict[str, Any]) -> dict[str, Any]:
    """Give a role to the items of OpenAI's Responses API that have none: a call and its result."""
    if "role" in raw:
        return raw
    if raw.get("type") == "function_call" and "name" in raw:
        call = {"id": raw.get("call_id"), "name": raw["name"], "arguments": raw.get("arguments")}
        loss_flags = {key: value for key, value in raw.items() if key in _LOSS_FLAGS}
        return {"role": "assistant", "tool_calls": [call], **loss_flags}
    if raw.get("type") == "function_call_output":
        return {"role": "tool", "content": raw.get("output", ""), "tool_call_id": raw.get("call_id")}
    return raw


def _parse_role(raw: dict[str, Any], field: str) -> str:
    speaker = _first_present(raw, ("role", "from", "speaker"))
    role = ROLES.get(str(speaker).strip().lower())
    if role is None:
        problem = "has no `role`" if speaker is None else f"has the role {excerpt(speaker)}"
        raise BadRow(f"{problem}; the roles are system, user, assistant and tool", field)
    return role


def _is_trained(raw: dict[str, Any], parts: list[Any], field: str) -> bool:
    """Whether a turn of the assistant is trained. Raises `BadRow` if only some of its parts are."""
    if _is_flagged_off(raw, field):
        return False
    parts_off = [isinstance(part, dict) and _is_flagged_off(part, f"{field}.content") for part in parts]
    is_partly_off = any(parts_off) and not all(parts_off)
    if is_partly_off or raw.get("train_detail") or raw.get("training_detail"):
        raise BadRow(_PARTLY_TRAINED, field)
    return not any(parts_off)


def _is_flagged_off(raw: dict[str, Any], field: str) -> bool:
    """Whether a message, or a part of one, has a flag that keeps it from being trained."""
    if str(raw.get("mask")).lower() in _FLAG_VALUES:
        raise BadRow(
            "may mean that the turn is trained or that it is not. Name it `train` or `masked`", f"{field}.mask"
        )

    is_off = False
    for key, value in raw.items():
        if key not in _LOSS_FLAGS or is_blank(value):
            continue
        flag = _FLAG_VALUES.get(str(value).strip().lower())
        if flag is None:
            raise BadRow(f"must be 0 or 1, not {excerpt(value)}", f"{field}.{key}")
        if flag == _LOSS_FLAGS[key]:
            is_off = True
    return is_off


def _has_text_parts(content: Any) -> bool:
    """Whether a tool's result is a list of text parts, and not data of the tool's own."""
    if not isinstance(content, list):
        return False
    for part in content:
        if not isinstance(part, dict):
            continue
        if "text" in part or (part.get("type") in _TEXT_PART_TYPES and _payload(part) is not None):
            return True
    return False


def _payload(part: dict[str, Any]) -> Any:
    return _first_present(part, ("text", "value", "content"))


def _content_text(content: Any, field: str) -> str:
    """Return a message's text, without the parts that are reasoning or tool calls."""
    if not isinstance(content, list):
        return to_text(content, field)

    texts = []
    for part in content:
        if not isinstance(part, dict):
            texts.append(to_text(part, field))
            continue
        if reasoning.is_reasoning_part(part) or _is_call_part(part):
            continue
        if part.get("type", "text") not in _TEXT_PART_TYPES:
            raise BadRow(f"has a part of type {excerpt(part['type'])}, and only text is supported", field)
        refuse_media(part, [key for key in part if key not in _CONTENT_KEYS], field)
        texts.append(to_text(_payload(part), field))
    return "".join(texts)


def _is_call_part(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in _CALL_PART_TYPES


def _collect_calls(raw_calls: Any, parts: list[Any], field: str) -> list[Any]:
    """Return a raw message's tool calls: those under its key for them, and then those among its parts."""
    calls = []
    if raw_calls:
        calls += as_list(parse_structure(raw_calls, field))
    for part in parts:
        if _is_call_part(part):
            # The call is the part's payload, or is under a key named as the part's type, or is the part itself.
            written = _payload(part) or part.get(part["type"]) or part
            calls += as_list(parse_structure(written, field))
    return calls


def _parse_call(raw_call: Any, field: str) -> dict[str, Any]:
    """Normalise a tool call. Its arguments become an object, as chat templates expect; OpenAI's files have a string."""
    function = _named_function(raw_call)
    if function is None:
        raise BadRow(f"a tool call needs a `name`: {excerpt(raw_call)}", field)

    arguments: Any = {}
    for key in _ARGUMENT_KEYS:
        if function.get(key):
            arguments = parse_structure(function[key], f"{field}.arguments")
            break

    call = {}
    if raw_call.get("id"):
        call["id"] = raw_call["id"]
    call["type"] = "function"
    call["function"] = {"name": function["name"], "arguments": arguments}
    return call


def _named_function(tool_or_call: Any) -> dict[str, Any] | None:
    """Return the object that has a tool's name, which may be wrapped under `function`. None if there is no name."""
    if not isinstance(tool_or_call, dict):
        return None
    function = tool_or_call.get("function") or tool_or_call
    if isinstance(function, dict) and isinstance(function.get("name"), str):
        return function
    return None
