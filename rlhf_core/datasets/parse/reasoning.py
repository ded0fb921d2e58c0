"""Finds an answer's reasoning, under any of the names that data sets and APIs give it."""

import re
from typing import Any

from ..render.renderer import Message

#: On a message, as the type of a part of its content, and as a column.
NAMES = (
    *("reasoning_content", "reasoning", "thinking", "think", "thought", "thoughts", "thinking_content"),
    *("reasoning_text", "reasoning_trace", "reasoning_details", "thinking_blocks"),
    *("chain_of_thought", "cot", "complex_cot"),
)
#: A column that may hold reasoning, though its name does not say whose.
LIKELY_NAME = re.compile(r"(?:^|_)(?:reasoning|thinking|thoughts?|cot|rationale)(?:_|$)")
#: Some data sets say under these names only whether, or how hard, the model was to reason.
_SWITCH = re.compile(r"on|off|true|false|yes|no|none|minimal|low|medium|high|auto|enabled|disabled|[01]", re.IGNORECASE)
_TEXT_KEYS = (*NAMES, "text", "value", "content", "summary")


def is_reasoning(part: Any) -> bool:
    """Whether a part of a message's content is reasoning."""
    return isinstance(part, dict) and (part.get("type") in NAMES or part.get("thought") is True)


def text_in(value: Any) -> str:
    """The text of reasoning that is given as text, as a block, or as a list of either."""
    if isinstance(value, dict):
        return next(filter(None, (text_in(value.get(key)) for key in _TEXT_KEYS)), "")
    if isinstance(value, list):
        return "\n\n".join(filter(None, map(text_in, value)))
    if isinstance(value, bool) or not isinstance(value, str | int | float) or value != value:
        return ""
    return str(value)


def of_message(item: dict[str, Any], parts: list[Any]) -> dict[str, str]:
    """A raw message's reasoning, under `reasoning_content`. Under `thinking`, which templates also read, it stays."""
    found = {name: text for name in NAMES if name in item and (text := text_in(item[name]))}
    texts = dict.fromkeys(filter(None, [*found.values(), text_in(parts)]))
    if not texts:
        return {}
    kept: dict[str, str] = {name: found[name] for name in ("reasoning_content", "thinking") if name in found}
    return kept if kept and len(texts) == 1 else {"reasoning_content": "\n\n".join(texts)}


def with_reasoning(turns: list[Message], value: Any) -> list[Message]:
    """Give a column's reasoning to the assistant's last turn, unless that turn has it already."""
    text = text_in(value)
    last = max((index for index, turn in enumerate(turns) if turn["role"] == "assistant"), default=None)
    if last is None or not text.strip() or _SWITCH.fullmatch(text.strip()):
        return turns
    own = list(dict.fromkeys(of_message(turns[last], []).values()))
    if any(text.strip() in said for said in (turns[last]["content"], *own)):
        return turns
    turn = {key: item for key, item in turns[last].items() if key != "thinking"}
    turn["reasoning_content"] = "\n\n".join([*own, text])
    return [*turns[:last], turn, *turns[last + 1 :]]
