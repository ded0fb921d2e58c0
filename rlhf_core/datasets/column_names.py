"""The names that other tools give to columns.

`io` uses them to find a table's header, and `parse` to give each column its role.
"""

import re
from collections.abc import Iterable

from ..config.data import Columns

#: The names of reasoning: as a column, as a key of a message, and as the type of a part of a message.
REASONING_NAMES = (
    "reasoning_content",
    "reasoning",
    "thinking",
    "think",
    "thought",
    "thoughts",
    "thinking_content",
    "reasoning_text",
    "reasoning_trace",
    "reasoning_details",
    "thinking_blocks",
    "chain_of_thought",
    "cot",
    "complex_cot",
)
#: For each role, the column names that are recognised, the most specific first.
NAMES_BY_ROLE = {
    "prompt": ("prompt", "prompts", "instruction", "question", "query", "problem", "user", "human", "input", "inputs"),
    "context": ("input", "context"),
    "system": ("system", "system_prompt", "system_message"),
    "history": ("history",),
    "answer": ("completion", "response", "output", "solution", "answer", "assistant", "target", "targets"),
    "messages": ("messages", "conversations", "conversation", "context_messages", "chat"),
    "instances": ("instances",),
    "tools": ("tools", "functions"),
    "chosen": ("chosen", "preferred_output", "chosen_response", "response_chosen", "chosen_answer", "accepted"),
    "rejected": (
        "rejected",
        "non_preferred_output",
        "rejected_response",
        "response_rejected",
        "rejected_answer",
        "rejected_messages",
    ),
    "label": ("label", "winner", "preference", "preferred", "better_response_id", "choice", "kto_tag"),
    "text": ("text", "content", "document"),
    "responses": ("responses", "completions", "answers", "outputs", "generations", "candidates"),
    "scores": ("scores", "rewards", "ratings", "score", "reward", "rating", "overall_score", "pm_score"),
    "ranks": ("ranks", "rank"),
    "reasoning": REASONING_NAMES,
    "chosen_reasoning": tuple(f"chosen_{name}" for name in REASONING_NAMES),
    "rejected_reasoning": tuple(f"rejected_{name}" for name in REASONING_NAMES),
}
#: One of two answers that a label compares, such as `response_a` or `output_1`. The groups are its stem and suffix.
CANDIDATE_COLUMN = re.compile(r"(output|response|answer|completion|conversation)_?([012abjk])")

#: Any table may have columns such as `score`, so these roles do not show that it holds data.
_INCIDENTAL_ROLES = ("scores", "ranks", "reasoning")
_KNOWN_NAMES = {name for role, names in NAMES_BY_ROLE.items() if role not in _INCIDENTAL_ROLES for name in names}
#: A cell of this many characters is text, and not a column's name.
_NAME_LENGTH_LIMIT = 200


def normalise_name(name: str) -> str:
    """Return a column's name in the form in which names are compared: `System Prompt` becomes `system_prompt`."""
    folded = name.replace("\ufeff", "").strip().casefold()
    return re.sub(r"[\s_-]+", "_", folded)


def mapped_names(mapping: Columns) -> set[str]:
    """Return the normalised names of the columns that the user's mapping mentions. `a.b` mentions `a` too."""
    names = list(mapping.prompt)
    names += [value for value in dict(mapping).values() if isinstance(value, str)]
    outer_names = [name.partition(".")[0] for name in names]
    return {normalise_name(name) for name in names + outer_names}


def count_known_names(cells: Iterable[str], mapped: set[str]) -> int:
    """Count the cells that are known or mapped column names, which tells a header from a data row."""
    names = {normalise_name(cell) for cell in cells if len(cell) < _NAME_LENGTH_LIMIT}
    known = [name for name in names if name in _KNOWN_NAMES or name in mapped or CANDIDATE_COLUMN.fullmatch(name)]
    return len(known)
