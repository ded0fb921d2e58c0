"""Chatbot Arena's table of battles, which has a column for each outcome and a list of turns in each cell."""

from typing import Any

from ...config.data import Columns
from ..rows import BadRow, LeftOut
from .columns import mapped_names, normalised
from .labels import label_text
from .messages import is_blank, structure_of, text_of

_OUTCOMES = {"winner_model_a": "model_a", "winner_model_b": "model_b", "winner_tie": "tie"}
_ANSWERS = ("response_a", "response_b")
_REQUIRED = {"prompt", *_ANSWERS, "winner_model_a", "winner_model_b"}


def _turns(value: Any, column: str) -> list[Any]:
    """Read a cell as a list with a text for each turn. Any other text is one turn."""
    if isinstance(value, str) and value.lstrip().startswith(('["', "['", "[null", "[None")):
        value = structure_of(value, column)
    return value if isinstance(value, list) else [value]


def _winner(marks: dict[str, Any]) -> str | None:
    """Name the outcome that is marked, or return None if none is."""
    marked = []
    for column, value in marks.items():
        mark = "0" if is_blank(value) else label_text(text_of(value, column))
        if mark not in ("0", "1", "false", "true"):
            raise BadRow(f"must be 0 or 1, not {mark}", column)
        if mark in ("1", "true"):
            marked.append(column)
    if len(marked) > 1:
        raise BadRow(f"{' and '.join(marked)} are marked, and a battle has one outcome")
    return _OUTCOMES[marked[0]] if marked else None


def _conversation(questions: list[Any], answers: list[Any], column: str) -> list[dict[str, Any]]:
    if len(answers) != len(questions):
        raise BadRow(f"has {len(answers)} turns, and `prompt` has {len(questions)}", column)
    if None in answers:
        raise LeftOut("without_an_answer")
    messages = []
    for question, answer in zip(questions, answers, strict=True):
        messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    return messages


def plain_battle(values: dict[str, Any], mapping: Columns) -> dict[str, Any]:
    """Rewrite a battle as a prompt, two answers and a `winner`. Any other row is returned as it is."""
    if not any(key.lstrip()[:6].casefold() == "winner" for key in values):
        return values
    keys = {normalised(key): key for key in values}
    if not keys.keys() >= _REQUIRED or mapped_names(mapping) & {*_OUTCOMES, *_ANSWERS}:
        return values
    row = dict(values)
    winner = _winner({name: row.pop(keys[name]) for name in _OUTCOMES if name in keys})
    if winner is None:
        raise LeftOut("not_judged")
    row[keys.get("winner", "winner")] = winner
    questions = _turns(row[keys["prompt"]], "prompt")
    for name in _ANSWERS:
        messages = _conversation(questions, _turns(row[keys[name]], name), name)
        row[keys["prompt"]] = messages[:1]
        row[keys[name]] = messages[1:]
    return row
