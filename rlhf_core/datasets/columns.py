"""Assigns roles (prompt, answer, ...) to columns, by the user's mapping and the names that other tools use."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..config.data import Columns
from .rows import BadRow, Unreadable, WrongColumns, excerpt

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
    "rejected": ("rejected", "non_preferred_output", "rejected_response", "response_rejected", "rejected_answer"),
    "label": ("label", "winner", "preference", "preferred", "better_response_id", "choice", "kto_tag"),
    "text": ("text", "content", "document"),
}
MEDIA = ("image", "images", "video", "videos", "audio", "audios")
_KNOWN = {name for names in NAMES.values() for name in names}
_CANDIDATE = re.compile(r"(output|response|answer|completion|conversation)_?([012abjk])")
HOW_TO_MAP = "under `columns` in data.sources, or with --column"


def normalised(name: str) -> str:
    return re.sub(r"[\s_-]+", "_", name.replace("\ufeff", "").strip().casefold())


def mapped_names(mapping: Columns) -> set[str]:
    names = [*mapping.prompt, *(value for value in dict(mapping).values() if isinstance(value, str))]
    return {normalised(part) for name in names for part in (name, name.partition(".")[0])}


def count_known(names: Iterable[str], mapped: set[str]) -> int:
    """Count the cells that are known or mapped column names, which tells a header from a data row."""
    keys = {normalised(name) for name in names if len(name) < 200}
    return sum(key in _KNOWN or key in mapped or bool(_CANDIDATE.fullmatch(key)) for key in keys)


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
                value = value[int(step) if isinstance(value, list) else step]
            except (LookupError, TypeError, ValueError):
                raise BadRow(f"is missing: {excerpt(value)} has no `{step}`", str(self)) from None
        return value


@dataclass
class Plan:
    """Which column plays which role, for one kind of data and one set of row keys."""

    prompt: list[Column] = field(default_factory=list)
    roles: Roles = field(default_factory=dict)
    #: Columns that go to reward functions.
    others: list[str] = field(default_factory=list)
    #: (taken, passed over), where two columns could have had one role.
    rivals: list[tuple[str, str]] = field(default_factory=list)
    media: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        parts = [f"prompt = {' + '.join(map(str, self.prompt))}"] if self.prompt else []
        parts += [f"{role} = {column}" for role, column in self.roles.items()]
        return ", ".join(parts) + (f"; other fields: {', '.join(self.others)}" if self.others else "")


def found(keys: Sequence[str]) -> str:
    names = ", ".join(excerpt(key, 40) for key in keys[:20]) + (", ..." if len(keys) > 20 else "")
    return f"The columns found are: {names or 'none'}"


def candidate_suffix(column: Column) -> str | None:
    match = _CANDIDATE.fullmatch(normalised(column.key))
    return match[2] if match and not column.inner else None


def plan_columns(keys: Sequence[str], kind: str, mapping: Columns) -> Plan:
    """Assign roles to the columns `keys`: by `mapping` first, then by known names. Raises `WrongColumns`."""
    by_name: dict[str, list[str]] = {}
    for key in keys:
        by_name.setdefault(normalised(key), []).append(key)

    def lookup(name: str) -> Column:
        for key, *inner in ([name], name.split(".")):
            matches = [key] if key in keys else by_name.get(normalised(key), [])
            if len(matches) == 1:
                return Column(matches[0], tuple(inner))
        raise WrongColumns(f"there is no column `{name}`. {found(keys)}")

    plan = Plan([lookup(name) for name in mapping.prompt])
    roles = {role: lookup(name) for role, name in dict(mapping).items() if isinstance(name, str)}
    for column in (*plan.prompt, *roles.values()):
        by_name.pop(normalised(column.key), None)
    rivals = _detect(by_name, roles, bool(plan.prompt))
    if "prompt" in roles:
        plan.prompt = [roles.pop("prompt")]
    plan.roles = _needed(kind, plan, roles, mapping, keys)
    # A reward function may want a label, and the answers that came with a prompt.
    passed_on = {"prompts": ("label", "chosen", "rejected", "first", "second"), "sft": ("label",)}.get(kind, ())
    columns = [*plan.prompt, *(column for role, column in plan.roles.items() if role not in passed_on)]
    used = {column.key for column in columns if not column.inner}
    plan.others = [key for key in keys if key not in used]
    plan.rivals = [(taken, other) for taken, other in rivals if taken in used and other not in used]
    plan.media = [key for key in plan.others if normalised(key) in MEDIA]
    for taken, other in plan.rivals:
        if normalised(taken) == normalised(other):
            raise WrongColumns(f"the columns {taken!r} and {other!r} have one name. Rename one, or map it")
    return plan


def _detect(by_name: dict[str, list[str]], roles: Roles, has_prompt: bool) -> list[tuple[str, str]]:
    """Fill the unmapped `roles` from unused columns with known names. Returns (taken, passed over) rival columns."""
    rivals = []
    for role, names in NAMES.items():
        keys = [key for name in names for key in by_name.get(name, ())]
        if keys and role not in roles and not (has_prompt and role in ("prompt", "context")):
            if role == "context" and "prompt" not in roles:
                continue
            roles[role] = Column(keys[0])
            del by_name[normalised(keys[0])]
            rivals += [(keys[0], other) for other in keys[1:]]
    candidates = sorted((match[1], match[2], name) for name in by_name if (match := _CANDIDATE.fullmatch(name)))
    if "first" not in roles and len(candidates) == 2 and candidates[0][0] == candidates[1][0]:
        roles["first"], roles["second"] = (Column(by_name[name][0]) for *_, name in candidates)
    return rivals


def _needed(kind: str, plan: Plan, roles: Roles, mapping: Columns, keys: Sequence[str]) -> Roles:
    """Pick the roles that `kind` uses from those found. Clears `plan.prompt` if the prompt columns are not used."""

    def only(*wanted: str) -> Roles:
        return {role: roles[role] for role in wanted if role in roles}

    if kind == "pretrain":
        plan.prompt = []
        if "text" not in roles:
            raise WrongColumns(
                f"pretrain data needs a `text` column. {found(keys)}. Name another {HOW_TO_MAP} text=NAME"
            )
        return only("text")
    if mapping.messages and not mapping.prompt:
        plan.prompt = []
    one_answer = kind == "sft" and (mapping.answer or mapping.messages) and not (mapping.chosen or mapping.first)
    pair = ("first", "second", "label") if mapping.first or "chosen" not in roles else ("chosen", "rejected")
    has_pair = not one_answer and (all(role in roles for role in pair) or (kind != "preference" and "chosen" in pair))
    whole = "messages" in roles and bool(mapping.messages or not mapping.prompt)
    # Beside a pair or as a prompt, `messages` often repeats the chosen conversation; `prompt` then says less.
    if whole and not mapping.prompt and not (has_pair and plan.prompt and not mapping.messages):
        plan.prompt = []
    opening = only("system", "history", "tools", *(("context",) if plan.prompt else ("messages",)))
    asks = bool(plan.prompt) or "messages" in opening
    if has_pair and (kind != "prompts" or not asks):
        return opening | only(*pair)
    if kind == "preference":
        raise WrongColumns(_why_no_pair(roles, keys))
    if plan.prompt and "instances" in roles:
        return opening | only("instances")
    if kind == "prompts" and asks:
        return opening
    if kind == "sft" and asks and ("answer" in roles or "messages" in opening):
        return opening | only("answer", *(() if one_answer and not mapping.label else ("label",)))
    if "text" in roles and not asks and "answer" not in roles:
        return only("system", "text")
    needs = "a prompt" if kind == "prompts" else "`messages`, or a prompt and an answer"
    role = "answer" if asks else "prompt"
    raise WrongColumns(f"{kind} data needs {needs}. {found(keys)}. Name the {role}'s {HOW_TO_MAP} {role}=NAME")


def _why_no_pair(roles: Roles, keys: Sequence[str]) -> str:
    if "first" in roles and "chosen" not in roles:
        return (
            f"nothing says which of `{roles['first']}` and `{roles['second']}` is better. {found(keys)}. Name "
            f"`label`, or `chosen` and `rejected`, {HOW_TO_MAP}"
        )
    if "label" in roles and "chosen" not in roles and ("answer" in roles or "messages" in roles):
        return (
            f"one answer with a `{roles['label']}` is thumbs-up or thumbs-down data, not pairs. Preference data needs "
            f"a chosen and a rejected answer to one prompt. {found(keys)}. As sft data, its good answers can be used"
        )
    missing = " and ".join(f"`{role}`" for role in ("chosen", "rejected") if role not in roles)
    return f"preference data needs {missing}. {found(keys)}. Name others {HOW_TO_MAP} chosen=NAME"
