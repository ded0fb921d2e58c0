"""Decides which column of a row plays which role, by the user's mapping and then by the names that other tools use.

The roles are the keys of `column_names.NAMES_BY_ROLE`, and `first` and `second` for two answers that a label compares.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from ...config.data import Columns
from ..column_names import CANDIDATE_COLUMN, NAMES_BY_ROLE, normalise_name
from ..rows import BadRow, UnreadableCell, WrongColumns, excerpt
from .raw_values import parse_structure

HOW_TO_MAP = "under `columns` in data.sources, or with --column"

#: By kind, the roles whose columns reward functions get too: they may want a label, or the answers to a prompt.
_ROLES_FOR_REWARDS = {
    "prompts": ("label", "chosen", "rejected", "first", "second", "responses"),
    "sft": ("label", "reasoning"),
}
#: A column that may hold reasoning, though its name does not say whose.
_MAY_BE_REASONING = re.compile(r"(?:^|_)(?:reasoning|thinking|thoughts?|cot|rationale)(?:_|$)")


@dataclass(frozen=True)
class Column:
    """A column, or a value inside one: `a.b.0` has the key `a` and the inner steps `b` and `0`."""

    key: str
    inner: tuple[str, ...] = ()

    def __str__(self) -> str:
        return ".".join((self.key, *self.inner))

    def read(self, values: dict[str, Any]) -> Any:
        """Return this column's value in a row. Raises `BadRow`."""
        value = values[self.key]
        if isinstance(value, UnreadableCell):
            raise BadRow(value, self.key)
        for step in self.inner:
            try:
                value = _step_into(parse_structure(value, self.key), step)
            except (LookupError, TypeError, BadRow):
                raise BadRow(f"is missing: {excerpt(value)} has no `{step}`", str(self)) from None
        return value


def _step_into(value: Any, step: str) -> Any:
    """Return an object's value by key, a list's item by number, or that key's value in each object of a list."""
    if not isinstance(value, list):
        return value[step]
    if re.fullmatch(r"-?\d+", step):
        return value[int(step)]
    objects = [item if isinstance(item, dict) else {} for item in value]
    if not any(step in item for item in objects):
        raise KeyError(step)
    return [item.get(step) for item in objects]


#: The column of each role.
Roles = dict[str, Column]


@dataclass
class ColumnRoles:
    """The plan for reading rows that have one set of columns, as one kind of data."""

    #: The columns that are joined into the prompt.
    prompt: list[Column] = field(default_factory=list)
    #: Every other role that is used.
    roles: Roles = field(default_factory=dict)
    #: The columns that go to reward functions.
    others: list[str] = field(default_factory=list)
    #: Mapped columns that reward functions also get under the name of their role.
    renamed: Roles = field(default_factory=dict)
    #: (taken, passed over), where two columns could have had one role.
    rivals: list[tuple[str, str]] = field(default_factory=list)
    #: The columns among `others` that might hold an image, a video or a sound.
    media: list[str] = field(default_factory=list)
    #: The columns among `others` that might hold reasoning.
    unused_reasoning: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        parts = []
        if self.prompt:
            parts.append("prompt = " + " + ".join(map(str, self.prompt)))
        parts += [f"{role} = {column}" for role, column in (self.roles | self.renamed).items()]
        text = ", ".join(parts)
        if self.others:
            text += f"; other fields: {', '.join(self.others)}"
        return text


def describe_columns(keys: Sequence[str]) -> str:
    """List a row's columns for an error message."""
    names = ", ".join(excerpt(key, 40) for key in keys[:20])
    if len(keys) > 20:
        names += ", ..."
    return f"The columns found are: {names or 'none'}"


def assign_roles(keys: Sequence[str], kind: str, mapping: Columns) -> ColumnRoles:
    """Assign roles to the columns `keys`: by `mapping` first, then by known names. Raises `WrongColumns`."""
    free_keys: dict[str, list[str]] = {}  # the columns that have no role yet, by normalised name
    for key in keys:
        free_keys.setdefault(normalise_name(key), []).append(key)

    prompt = [_find_mapped(name, keys, free_keys) for name in mapping.prompt]
    available: Roles = {}
    for role, name in dict(mapping).items():
        if isinstance(name, str):
            available[role] = _find_mapped(name, keys, free_keys)
    for column in (*prompt, *available.values()):
        free_keys.pop(normalise_name(column.key), None)

    rivals = _assign_known_names(free_keys, available, is_prompt_mapped=bool(prompt))
    _assign_candidates(free_keys, available)
    if "prompt" in available:
        prompt = [available.pop("prompt")]

    chooser = _ShapeChooser(kind, mapping, keys, available, has_prompt=bool(prompt))
    plan = ColumnRoles(roles=chooser.choose_roles())
    if chooser.uses_prompt_columns:
        plan.prompt = prompt
    if kind == "prompts" and mapping.answer:
        plan.renamed["answer"] = available["answer"]
    if kind == "prompts" and mapping.label and not mapping.first:
        plan.renamed["label"] = available["label"]

    _note_unused_columns(plan, kind, keys, available, rivals)
    return plan


def _find_mapped(name: str, keys: Sequence[str], keys_by_name: dict[str, list[str]]) -> Column:
    """Find the column that the user named. `a.b` is the column of that name if there is one, or else `b` inside `a`."""
    for key, *inner in ([name], name.split(".")):
        if key in keys:
            return Column(key, tuple(inner))
        similar_keys = keys_by_name.get(normalise_name(key), [])
        if len(similar_keys) == 1:
            return Column(similar_keys[0], tuple(inner))
    raise WrongColumns(f"there is no column `{name}`. {describe_columns(keys)}")


def _assign_known_names(free_keys: dict[str, list[str]], roles: Roles, is_prompt_mapped: bool) -> list[tuple[str, str]]:
    """Fill the unmapped `roles` from free columns with known names. Returns the (taken, passed over) rival columns."""
    rivals = []
    for role, names in NAMES_BY_ROLE.items():
        if role in roles or (role == "prompt" and is_prompt_mapped):
            continue
        if role == "context" and "prompt" not in roles:  # a context adds only to a prompt that was found by its name
            continue
        matching_keys = [key for name in names for key in free_keys.get(name, ())]
        if matching_keys:
            taken, *passed_over = matching_keys
            roles[role] = Column(taken)
            del free_keys[normalise_name(taken)]
            rivals += [(taken, key) for key in passed_over]
    return rivals


def _assign_candidates(free_keys: dict[str, list[str]], roles: Roles) -> None:
    """Give the roles `first` and `second` to a pair of free columns such as `response_a` and `response_b`."""
    candidates = []
    for name in free_keys:
        match = CANDIDATE_COLUMN.fullmatch(name)
        if match:
            stem, suffix = match.groups()
            candidates.append((stem, suffix, name))
    if "first" in roles or len(candidates) != 2:
        return

    (first_stem, _, first_name), (second_stem, _, second_name) = sorted(candidates)
    if first_stem == second_stem:
        roles["first"] = Column(free_keys[first_name][0])
        roles["second"] = Column(free_keys[second_name][0])


def _note_unused_columns(
    plan: ColumnRoles, kind: str, keys: Sequence[str], available: Roles, rivals: list[tuple[str, str]]
) -> None:
    """Fill in what a plan says of the columns that it does not train on."""
    roles_for_rewards = _ROLES_FOR_REWARDS.get(kind, ())
    columns = plan.prompt + [column for role, column in plan.roles.items() if role not in roles_for_rewards]
    used = {column.key for column in columns if not column.inner}
    plan.others = [key for key in keys if key not in used]

    plan.rivals = [(taken, other) for taken, other in rivals if taken in used and other not in used]
    for taken, other in plan.rivals:
        if normalise_name(taken) == normalise_name(other):
            raise WrongColumns(f"the columns {taken!r} and {other!r} have one name. Rename one, or map it")

    if kind in ("sft", "preference"):
        keys_in_plan = {column.key for column in plan.roles.values()}
        unread = [key for key in plan.others if key not in keys_in_plan]
        plan.unused_reasoning = [key for key in unread if _MAY_BE_REASONING.search(normalise_name(key))]

    keys_with_a_role = {column.key for column in available.values() if not column.inner}
    plan.media = [key for key in plan.others if key not in keys_with_a_role]


class _ShapeChooser:
    """Chooses the shape in which a row is read as one kind of data, and so which of its available roles are used."""

    def __init__(self, kind: str, mapping: Columns, keys: Sequence[str], available: Roles, has_prompt: bool) -> None:
        self.kind = kind
        self.mapping = mapping
        self.keys = keys
        self.available = available

        self.pair_roles: tuple[str, ...] = ("chosen", "rejected")
        if mapping.first or "chosen" not in available:
            self.pair_roles = ("first", "second", "label")
        #: Whether the user has mapped the one answer of SFT data, so that no pair is looked for.
        self.is_one_answer_mapped = (
            kind == "sft" and bool(mapping.answer or mapping.messages) and not (mapping.chosen or mapping.first)
        )
        self.has_pair = self._has_pair()

        self.uses_prompt_columns = has_prompt and kind != "pretrain" and not self._prefers_messages()
        self.uses_messages = "messages" in available and not self.uses_prompt_columns
        self.has_question = self.uses_prompt_columns or self.uses_messages
        self.has_answer = "answer" in available or self.uses_messages

    def choose_roles(self) -> Roles:
        """Return the roles of the first shape that fits. Raises `WrongColumns` if none does."""
        if self.kind == "pretrain":
            return self._pretrain_roles()
        if self.kind == "preference":
            return self._preference_roles()
        if self.kind == "sft":
            return self._sft_roles()
        return self._prompts_roles()

    def _has_pair(self) -> bool:
        if self.is_one_answer_mapped or self.mapping.responses:
            return False
        if self.kind != "preference" and "chosen" in self.pair_roles:  # the other kinds can do without `rejected`
            return True
        return all(role in self.available for role in self.pair_roles)

    def _prefers_messages(self) -> bool:
        """Whether a row with both `messages` and a prompt column is read from its messages."""
        if "messages" not in self.available or self.mapping.prompt:
            return False
        # `messages` usually says more than `prompt`. But beside a pair, it often repeats the chosen conversation.
        return bool(self.mapping.messages) or not self.has_pair

    def _pretrain_roles(self) -> Roles:
        if "text" not in self.available:
            columns = describe_columns(self.keys)
            raise WrongColumns(f"pretrain data needs a `text` column. {columns}. Name another {HOW_TO_MAP} text=NAME")
        return self._pick("text")

    def _preference_roles(self) -> Roles:
        if self.has_pair:
            return self._pair_with_reasoning()
        if "rejected" in self.available and self.has_question and self.has_answer and not self.mapping.responses:
            return self._pick_with_opening("answer", "rejected", "chosen_reasoning", "rejected_reasoning")
        if self._has_responses():
            return self._ranked_responses()
        raise WrongColumns(self._why_no_pair())

    def _sft_roles(self) -> Roles:
        if self.has_pair:
            return self._pair_with_reasoning()

        # A conversation that stands before scored responses is their prompt, and is not itself trained on.
        is_scored = "answer" not in self.available and ("scores" in self.available or "ranks" in self.available)
        if self._has_responses() and (self.mapping.responses or is_scored or not self.has_answer):
            return self._ranked_responses()

        if self.uses_prompt_columns and "instances" in self.available:
            return self._pick_with_opening("instances")
        if self.has_question and self.has_answer:
            if self.is_one_answer_mapped and not self.mapping.label:
                return self._pick_with_opening("answer", "reasoning")
            return self._pick_with_opening("answer", "reasoning", "label")
        if "text" in self.available and not self.has_question and "answer" not in self.available:
            return self._pick("system", "text")
        raise self._missing_column("`messages`, or a prompt and an answer")

    def _prompts_roles(self) -> Roles:
        if self.uses_prompt_columns and "instances" in self.available:
            return self._pick_with_opening("instances")
        if self.has_question:
            return self._pick_with_opening()

        # Without a column of its own, the prompt is what two answers start with.
        if self.has_pair:
            return self._pick_with_opening(*self.pair_roles)
        if self._has_responses():
            return self._pick_with_opening("responses")

        text_is_prompt = "answer" not in self.available or self.mapping.text or self.mapping.answer
        if "text" in self.available and text_is_prompt:
            return self._pick("system", "text")
        raise self._missing_column("a prompt")

    def _pick(self, *roles: str) -> Roles:
        return {role: self.available[role] for role in roles if role in self.available}

    def _pick_with_opening(self, *roles: str) -> Roles:
        """Pick the roles of all that comes before an answer, and then `roles`."""
        question_role = "context" if self.uses_prompt_columns else "messages"
        return self._pick("system", "history", "tools", question_role, *roles)

    def _pair_with_reasoning(self) -> Roles:
        reasoning_roles = [f"{role}_reasoning" for role in self.pair_roles]
        return self._pick_with_opening(*self.pair_roles, *reasoning_roles)

    def _has_responses(self) -> bool:
        return "responses" in self.available and "instances" not in self.available

    def _ranked_responses(self) -> Roles:
        if self.mapping.ranks:
            return self._pick_with_opening("responses", "ranks")
        return self._pick_with_opening("responses", "scores", "ranks")

    def _missing_column(self, needs: str) -> WrongColumns:
        role = "answer" if self.has_question else "prompt"
        return WrongColumns(
            f"{self.kind} data needs {needs}. {describe_columns(self.keys)}. Name the {role}'s {HOW_TO_MAP} {role}=NAME"
        )

    def _why_no_pair(self) -> str:
        roles = self.available
        columns = describe_columns(self.keys)
        if "first" in roles and "chosen" not in roles:
            return (
                f"nothing says which of `{roles['first']}` and `{roles['second']}` is better. {columns}. Name "
                f"`label`, or `chosen` and `rejected`, {HOW_TO_MAP}"
            )
        if "label" in roles and "chosen" not in roles and ("answer" in roles or "messages" in roles):
            return (
                f"one answer with a `{roles['label']}` is thumbs-up or thumbs-down data, not pairs. Preference data "
                f"needs a chosen and a rejected answer to one prompt. {columns}. As sft data, its good answers can be "
                "used"
            )
        missing = " and ".join(f"`{role}`" for role in ("chosen", "rejected") if role not in roles)
        return f"preference data needs {missing}. {columns}. Name others {HOW_TO_MAP} chosen=NAME"
