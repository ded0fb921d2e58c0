"""Assigns roles (prompt, answer, ...) to columns, by the user's mapping and the names that other tools use."""

from collections.abc import Sequence

from ...config.data import Columns
from ..rows import WrongColumns
from . import reasoning
from .columns import CANDIDATE, HOW_TO_MAP, NAMES, Column, ColumnRoles, Roles, found, normalised

#: The roles whose columns reward functions get too: they may want a label, and the answers that came with a prompt.
_PASSED_ON = {"prompts": ("label", "chosen", "rejected", "first", "second", "responses"), "sft": ("label", "reasoning")}


def plan_columns(keys: Sequence[str], kind: str, mapping: Columns) -> ColumnRoles:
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

    plan = ColumnRoles([lookup(name) for name in mapping.prompt])
    roles = {role: lookup(name) for role, name in dict(mapping).items() if isinstance(name, str)}
    for column in (*plan.prompt, *roles.values()):
        by_name.pop(normalised(column.key), None)
    rivals = _detect(by_name, roles, bool(plan.prompt))
    if "prompt" in roles:
        plan.prompt = [roles.pop("prompt")]
    plan.roles = _needed(kind, plan, roles, mapping, keys)
    if kind == "prompts":
        mapped = {"answer": mapping.answer, "label": mapping.label and not mapping.first}
        plan.renamed = {role: roles[role] for role, is_mapped in mapped.items() if is_mapped}
    columns = [*plan.prompt, *(column for role, column in plan.roles.items() if role not in _PASSED_ON.get(kind, ()))]
    used = {column.key for column in columns if not column.inner}
    plan.others = [key for key in keys if key not in used]
    plan.rivals = [(taken, other) for taken, other in rivals if taken in used and other not in used]
    if kind in ("sft", "preference"):
        unused = [key for key in plan.others if all(key != column.key for column in plan.roles.values())]
        plan.unused_reasoning = [key for key in unused if reasoning.LIKELY_NAME.search(normalised(key))]
    with_a_role = {column.key for column in roles.values() if not column.inner}
    plan.media = [key for key in plan.others if key not in with_a_role]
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
    candidates = sorted((match[1], match[2], name) for name in by_name if (match := CANDIDATE.fullmatch(name)))
    if "first" not in roles and len(candidates) == 2 and candidates[0][0] == candidates[1][0]:
        roles["first"], roles["second"] = (Column(by_name[name][0]) for *_, name in candidates)
    return rivals


def _needed(kind: str, plan: ColumnRoles, roles: Roles, mapping: Columns, keys: Sequence[str]) -> Roles:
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
    has_pair = has_pair and not mapping.responses
    whole = "messages" in roles and bool(mapping.messages or not mapping.prompt)
    # Beside a pair or as a prompt, `messages` often repeats the chosen conversation; `prompt` then says less.
    if whole and not mapping.prompt and not (has_pair and plan.prompt and not mapping.messages):
        plan.prompt = []
    opening = only("system", "history", "tools", *(("context",) if plan.prompt else ("messages",)))
    asks = bool(plan.prompt) or "messages" in opening
    if has_pair and (kind != "prompts" or not asks):
        return opening | only(*pair, *(f"{role}_reasoning" for role in pair if kind != "prompts"))
    has_answer = "answer" in roles or "messages" in opening
    if kind == "preference" and "rejected" in roles and asks and has_answer and not mapping.responses:
        return opening | only("answer", "rejected", "chosen_reasoning", "rejected_reasoning")
    # For sft, a conversation that stands before scored responses is their prompt.
    is_marked = "answer" not in roles and bool(roles.keys() & {"scores", "ranks"})
    needs_list = {"preference": True, "sft": mapping.responses or is_marked or not has_answer, "prompts": not asks}[
        kind
    ]
    if needs_list and "responses" in roles and "instances" not in roles:
        marks = ("ranks",) if mapping.ranks else ("scores", "ranks")
        return opening | only("responses", *(marks if kind != "prompts" else ()))
    if kind == "preference":
        raise WrongColumns(_why_no_pair(roles, keys))
    if plan.prompt and "instances" in roles:
        return opening | only("instances")
    if kind == "prompts" and asks:
        return opening
    if kind == "sft" and asks and has_answer:
        return opening | only("answer", "reasoning", *(() if one_answer and not mapping.label else ("label",)))
    is_whole_text = "answer" not in roles or (kind == "prompts" and (mapping.text or mapping.answer))
    if "text" in roles and not asks and is_whole_text:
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
