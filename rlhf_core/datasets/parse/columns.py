"""The names that other tools give to columns, and which role each column of a file plays."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...config.data import Columns
from ..rows import BadRow, Unreadable, excerpt
from . import reasoning
from .messages import structure_of

Roles = dict[str, "Column"]
#: For each role, the names that are recognised, the most specific first.
NAMES = {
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
    "reasoning": reasoning.NAMES,
    "chosen_reasoning": tuple(f"chosen_{name}" for name in reasoning.NAMES),
    "rejected_reasoning": tuple(f"rejected_{name}" for name in reasoning.NAMES),
}
#: A table may have any number of columns such as `score`, and they do not show that it holds data.
_KNOWN = {name for role, names in NAMES.items() if role not in ("scores", "ranks", "reasoning") for name in names}
CANDIDATE = re.compile(r"(output|response|answer|completion|conversation)_?([012abjk])")
HOW_TO_MAP = "under `columns` in data.sources, or with --column"


def normalised(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().casefold())


def mapped_names(mapping: Columns) -> set[str]:
    names = [*mapping.prompt, *(value for value in dict(mapping).values() if isinstance(value, str))]
    return {normalised(part) for name in names for part in (name, name.partition(".")[0])}


def count_known(names: Iterable[str], mapped: set[str]) -> int:
    """Count the cells that are known or mapped column names, which tells a header from a data row."""
    keys = {normalised(name) for name in names if len(name) < 200}
    return sum(key in _KNOWN or key in mapped or bool(CANDIDATE.fullmatch(key)) for key in keys)


def _inside(value: Any, step: str) -> Any:
    """An object's value by key, a list's item by number, or that key's value in each object of a list."""
    if not isinstance(value, list):
        return value[step]
    if re.fullmatch(r"-?\d+", step):
        return value[int(step)]
    if not any(isinstance(item, dict) and step in item for item in value):
        raise KeyError(step)
    return [item.get(step) if isinstance(item, dict) else None for item in value]


@dataclass(frozen=True)
class Column:
    key: str
    inner: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ".".join((self.key, *self.inner))

    def of(self, values: dict[str, Any]) -> Any:
        value = values[self.key]
        if isinstance(value, Unreadable):
            raise BadRow(value, self.key)
        for step in self.inner:
            try:
                value = _inside(structure_of(value, self.key), step)
            except (LookupError, TypeError, BadRow):
                raise BadRow(f"is missing: {excerpt(value)} has no `{step}`", str(self)) from None
        return value


@dataclass
class ColumnRoles:
    """Which column plays which role, for one kind of data and one set of row keys."""

    prompt: list[Column] = field(default_factory=list)
    roles: Roles = field(default_factory=dict)
    #: Columns that go to reward functions.
    others: list[str] = field(default_factory=list)
    #: Mapped columns that reward functions also get under the name of their role.
    renamed: Roles = field(default_factory=dict)
    #: (taken, passed over), where two columns could have had one role.
    rivals: list[tuple[str, str]] = field(default_factory=list)
    #: Those of `others` that might hold an image, a video or a sound.
    media: list[str] = field(default_factory=list)
    unused_reasoning: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        parts = [f"prompt = {' + '.join(map(str, self.prompt))}"] if self.prompt else []
        parts += [f"{role} = {column}" for role, column in (self.roles | self.renamed).items()]
        return ", ".join(parts) + (f"; other fields: {', '.join(self.others)}" if self.others else "")


def found(keys: Sequence[str]) -> str:
    names = ", ".join(excerpt(key, 40) for key in keys[:20]) + (", ..." if len(keys) > 20 else "")
    return f"The columns found are: {names or 'none'}"


def candidate_suffix(column: Column) -> str | None:
    match = CANDIDATE.fullmatch(normalised(column.key))
    return match[2] if match and not column.inner else None
