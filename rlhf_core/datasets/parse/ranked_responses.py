"""Picks the best and the worst from a list of responses that have scores or ranks."""

import math
from collections import Counter
from typing import Any

from ..rows import BadRow, LeftOut, WrongColumns, excerpt
from .columns import HOW_TO_MAP, NAMES, normalised
from .messages import is_blank, structure_of, text_of
from .row_values import Answer, RowValues

#: What a mark is multiplied by, so that more is better.
_SIGNS = {"scores": 1, "ranks": -1}
_ANSWER_KEYS = (*NAMES["answer"], *NAMES["text"], "generation", "messages", "message")


def responses_of(row: RowValues) -> list[Any]:
    field = str(row.plan.roles["responses"])
    responses = structure_of(row.raw("responses"), field)
    if not isinstance(responses, list) or len(responses) < 2:
        raise BadRow(f"must be a list of two or more responses, not {excerpt(responses)}", field)
    return responses


def answer_at(row: RowValues, responses: list[Any], index: int) -> Answer:
    """One of the responses, which is text, messages, or an object that holds either."""
    response, field = responses[index], f"{row.plan.roles['responses']}[{index}]"
    if isinstance(response, dict) and "role" not in response:
        key = _first_key([response], _ANSWER_KEYS)
        if key is None:
            raise BadRow(f"has no `response` or `text`: {excerpt(response)}", field)
        held = response[key]
        response = held if isinstance(held, list | dict) else response | {"role": "assistant", "content": held}
    return row.as_answer(response, field)


def best_and_worst(row: RowValues, remarks: Counter[str]) -> list[Answer]:
    """The best response and the worst, each the first of its equals. Raises `LeftOut` if all are equal."""
    responses = responses_of(row)
    role, marks, field = _marks(row, responses)
    if not isinstance(marks, list) or len(marks) != len(responses):
        raise BadRow(f"must be a list of {len(responses)} numbers, one for each response, not {excerpt(marks)}", field)
    merits = {index: _SIGNS[role] * _number(mark, field) for index, mark in enumerate(marks) if not is_blank(mark)}
    if len(merits) < 2:
        raise BadRow(f"has {role} for fewer than two responses", field)
    if len(merits) < len(responses):
        remarks[f"lack {role} for some of their responses, which were passed over"] += 1
    best, worst = max(merits, key=merits.__getitem__), min(merits, key=merits.__getitem__)
    if merits[best] == merits[worst]:
        raise LeftOut("tie")
    return [answer_at(row, responses, best), answer_at(row, responses, worst)]


def _marks(row: RowValues, responses: list[Any]) -> tuple[str, Any, str]:
    """Find the scores or ranks, in a column or in the responses. Returns their role, their values and their field."""
    roles = row.plan.roles
    filled = [role for role in _SIGNS if not is_blank(row.raw(role))]
    if filled:
        field = str(roles[filled[0]])
        return filled[0], structure_of(row.raw(filled[0]), field), field
    objects = [response if isinstance(response, dict) else {} for response in responses]
    for role in _SIGNS:
        if key := _first_key(objects, NAMES[role]):
            return role, [item.get(key) for item in objects], f"{roles['responses']}.{key}"
    problem = f"nothing says which response is best. Name the scores or ranks {HOW_TO_MAP} scores=NAME or ranks=NAME"
    raise WrongColumns(problem, str(roles["responses"]))


def _first_key(objects: list[dict[str, Any]], names: tuple[str, ...]) -> str | None:
    keys = {normalised(key): key for item in objects for key, value in item.items() if value is not None}
    return next((keys[name] for name in names if name in keys), None)


def _number(mark: Any, field: str) -> float:
    try:
        number = float(mark if isinstance(mark, bool) else text_of(mark, field))
    except ValueError:
        number = math.nan
    if math.isnan(number):
        raise BadRow(f"must hold numbers, not {excerpt(mark)}", field)
    return number
