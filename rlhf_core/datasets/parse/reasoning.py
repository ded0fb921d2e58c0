"""Finds an answer's reasoning, under any of the names that data sets and APIs give it."""

import re
from typing import Any

from ..column_names import REASONING_NAMES
from ..rows import Message
from .raw_values import is_missing

#: Some data sets use the names of reasoning to say only whether, or how hard, the model was to reason.
_SWITCH = re.compile(r"on|off|true|false|yes|no|none|minimal|low|medium|high|auto|enabled|disabled|[01]", re.IGNORECASE)
#: The keys under which a block of reasoning holds its text.
_TEXT_KEYS = (*REASONING_NAMES, "text", "value", "content", "summary")
#: The keys that chat templates read reasoning from.
_TEMPLATE_KEYS = ("reasoning_content", "thinking")


def is_reasoning_part(part: Any) -> bool:
    """Check whether a part of a message's content is reasoning."""
    return isinstance(part, dict) and (part.get("type") in REASONING_NAMES or part.get("thought") is True)


def reasoning_fields(raw_message: dict[str, Any], parts: list[Any]) -> dict[str, str]:
    """Return a message's reasoning as `{"reasoning_content": text}`, or `{}` if it has none.

    Reasoning that is only under `thinking` stays there, as templates read that key too.
    """
    text_by_key = {}
    for key in REASONING_NAMES:
        if key in raw_message:
            text = _reasoning_text(raw_message[key])
            if text:
                text_by_key[key] = text
    text_in_parts = _reasoning_text([part for part in parts if is_reasoning_part(part)])
    if not text_by_key and not text_in_parts:
        return {}

    texts = [text for text in (*text_by_key.values(), text_in_parts) if text]
    distinct_texts = list(dict.fromkeys(texts))
    under_template_keys: dict[str, str] = {key: text_by_key[key] for key in _TEMPLATE_KEYS if key in text_by_key}
    if under_template_keys and len(distinct_texts) == 1:
        return under_template_keys
    return {"reasoning_content": "\n\n".join(distinct_texts)}


def with_reasoning(turns: list[Message], value: Any) -> list[Message]:
    """Add the reasoning in a column's `value` to the assistant's last turn, unless that turn has it already."""
    text = _reasoning_text(value)
    if not text.strip() or _SWITCH.fullmatch(text.strip()):
        return turns
    assistant_indices = [index for index, turn in enumerate(turns) if turn["role"] == "assistant"]
    if not assistant_indices:
        return turns

    last = assistant_indices[-1]
    earlier_reasoning = list(dict.fromkeys(reasoning_fields(turns[last], []).values()))
    if any(text.strip() in existing for existing in (turns[last]["content"], *earlier_reasoning)):
        return turns

    turn = {key: item for key, item in turns[last].items() if key != "thinking"}
    turn["reasoning_content"] = "\n\n".join([*earlier_reasoning, text])
    return [*turns[:last], turn, *turns[last + 1 :]]


def _reasoning_text(value: Any) -> str:
    """Return the text of reasoning that is given as text, as a block, or as a list of either."""
    if isinstance(value, dict):
        for key in _TEXT_KEYS:
            text = _reasoning_text(value.get(key))
            if text:
                return text
        return ""
    if isinstance(value, list):
        texts = [_reasoning_text(item) for item in value]
        return "\n\n".join(text for text in texts if text)
    if isinstance(value, bool) or not isinstance(value, str | int | float) or is_missing(value):
        return ""
    return str(value)
