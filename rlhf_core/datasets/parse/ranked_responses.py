"""Picks the best and the worst from a list of responses that have scores or ranks."""

import math
from collections import Counter
from typing import Any, NamedTuple

from ..column_names import NAMES_BY_ROLE, normalise_name
from ..rows import BadRow, LeftOut, WrongColumns, excerpt
from .column_roles import HOW_TO_MAP
from .raw_values import is_blank, parse_structure, to_text
from .row_values import RowValues, WrittenAnswer

#: What a score or a rank is multiplied by, so that more is better.
_SIGNS = {"scores": 1, "ranks": -1}
#: The keys under which a response that is an object holds its answer.
_ANSWER_KEYS = (*NAMES_BY_ROLE["answer"], *NAMES_BY_ROLE["text"], "generation", "messages", "message")


class _ResponseGrades(NamedTuple):
    """The scores or the ranks of a row's responses, as they are written."""

    role: str  # "scores" or "ranks"
    values: Any
    field: str


def best_and_worst(row: RowValues, remarks: Counter[str]) -> list[WrittenAnswer]:
    """Return the best response and the worst, each the first of its equals. Raises `LeftOut` if all are equal."""
    responses = _read_responses(row)
    grades = _find_grades(row, responses)
    if not isinstance(grades.values, list) or len(grades.values) != len(responses):
        problem = f"must be a list of {len(responses)} numbers, one for each response, not {excerpt(grades.values)}"
        raise BadRow(problem, grades.field)

    merits = {}
    for index, grade in enumerate(grades.values):
        if not is_blank(grade):
            merits[index] = _SIGNS[grades.role] * _to_number(grade, grades.field)
    if len(merits) < 2:
        raise BadRow(f"has {grades.role} for fewer than two responses", grades.field)
    if len(merits) < len(responses):
        remarks[f"lack {grades.role} for some of their responses, which were passed over"] += 1

    best = max(merits, key=lambda index: merits[index])
    worst = min(merits, key=lambda index: merits[index])
    if merits[best] == merits[worst]:
        raise LeftOut("tie")
    return [_answer_at(row, responses, best), _answer_at(row, responses, worst)]


def has_only_one(row: RowValues) -> bool:
    """Return whether the list has a single response, so that there is nothing to rank."""
    responses = parse_structure(row.raw("responses"), row.field("responses"))
    return isinstance(responses, list) and len(responses) == 1


def first_responses(row: RowValues, count: int) -> list[WrittenAnswer]:
    """Return the first response or the first two, whatever their scores are."""
    responses = _read_responses(row, count)
    return [_answer_at(row, responses, index) for index in range(count)]


def _read_responses(row: RowValues, least: int = 2) -> list[Any]:
    field = row.field("responses")
    responses = parse_structure(row.raw("responses"), field)
    if not isinstance(responses, list) or len(responses) < least:
        raise BadRow(f"must be a list of two or more responses, not {excerpt(responses)}", field)
    return responses


def _answer_at(row: RowValues, responses: list[Any], index: int) -> WrittenAnswer:
    """Parse one of the responses, which is text, messages, or an object that holds either."""
    response = responses[index]
    field = f"{row.field('responses')}[{index}]"
    if not isinstance(response, dict) or "role" in response:
        return row.as_answer(response, field)

    key = _first_key([response], _ANSWER_KEYS)
    if key is None:
        raise BadRow(f"has no `response` or `text`: {excerpt(response)}", field)
    content = response[key]
    if isinstance(content, list | dict):
        return row.as_answer(content, field)
    # The object's other keys stay, as they may hold the answer's reasoning.
    return row.as_answer(response | {"role": "assistant", "content": content}, field)


def _find_grades(row: RowValues, responses: list[Any]) -> _ResponseGrades:
    """Find the scores or ranks, in a column of their own or else inside the responses."""
    filled_roles = [role for role in _SIGNS if not is_blank(row.raw(role))]
    if filled_roles:
        role = filled_roles[0]
        return _ResponseGrades(role, parse_structure(row.raw(role), row.field(role)), row.field(role))

    objects = [response if isinstance(response, dict) else {} for response in responses]
    for role in _SIGNS:
        key = _first_key(objects, NAMES_BY_ROLE[role])
        if key:
            return _ResponseGrades(role, [item.get(key) for item in objects], f"{row.field('responses')}.{key}")

    problem = f"nothing says which response is best. Name the scores or ranks {HOW_TO_MAP} scores=NAME or ranks=NAME"
    raise WrongColumns(problem, row.field("responses"))


def _first_key(objects: list[dict[str, Any]], names: tuple[str, ...]) -> str | None:
    """Return the first of these names that has a value in any of the objects, spelled as it is there."""
    keys_by_name = {}
    for item in objects:
        for key, value in item.items():
            if value is not None:
                keys_by_name[normalise_name(key)] = key
    for name in names:
        if name in keys_by_name:
            return keys_by_name[name]
    return None


def _to_number(grade: Any, field: str) -> float:
    if isinstance(grade, bool):
        return float(grade)
    try:
        number = float(to_text(grade, field))
    except ValueError:
        number = math.nan
    if math.isnan(number):
        raise BadRow(f"must hold numbers, not {excerpt(grade)}", field)
    return number
