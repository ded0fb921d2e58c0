"""Reads Chatbot Arena's table of battles, which has a column for each outcome and a list of turns in each cell."""

from typing import Any

from ...config.data import Columns
from ..column_names import mapped_names, normalise_name
from ..rows import BadRow, LeftOut, Message, as_list
from .labels import normalise_label
from .raw_values import is_blank, parse_structure, to_text

#: The column of each outcome, with the label that it stands for.
_OUTCOMES = {"winner_model_a": "model_a", "winner_model_b": "model_b", "winner_tie": "tie"}
_ANSWER_COLUMNS = ("response_a", "response_b")
_REQUIRED_COLUMNS = {"prompt", *_ANSWER_COLUMNS, "winner_model_a", "winner_model_b"}


def rewrite_battle(values: dict[str, Any], mapping: Columns) -> dict[str, Any]:
    """Rewrite a battle as a prompt, two answers and a `winner`. Any other row is returned as it is."""
    # Every row passes through here, so most are ruled out before their names are normalised.
    if not any(key.lstrip()[:6].casefold() == "winner" for key in values):
        return values
    keys = {normalise_name(key): key for key in values}
    is_mapped_by_user = mapped_names(mapping) & {*_OUTCOMES, *_ANSWER_COLUMNS}
    if is_mapped_by_user or not _REQUIRED_COLUMNS.issubset(keys):
        return values

    row = dict(values)
    outcome_flags = {}
    for name in _OUTCOMES:
        if name in keys:
            outcome_flags[name] = row.pop(keys[name])
    row[keys.get("winner", "winner")] = _winner(outcome_flags)

    questions = _texts_by_turn(row[keys["prompt"]], "prompt")
    for name in _ANSWER_COLUMNS:
        answers = _texts_by_turn(row[keys[name]], name)
        messages = _interleave(questions, answers, name)
        row[keys["prompt"]] = messages[:1]
        row[keys[name]] = messages[1:]
    return row


def _winner(outcome_flags: dict[str, Any]) -> str:
    """Return the label of the outcome that is marked. Raises `LeftOut` if none is."""
    marked = []
    for column, value in outcome_flags.items():
        if is_blank(value):
            continue
        flag = normalise_label(to_text(value, column))
        if flag not in ("0", "1", "false", "true"):
            raise BadRow(f"must be 0 or 1, not {flag}", column)
        if flag in ("1", "true"):
            marked.append(column)

    if len(marked) > 1:
        raise BadRow(f"{' and '.join(marked)} are marked, and a battle has one outcome")
    if not marked:
        raise LeftOut("not_judged")
    return _OUTCOMES[marked[0]]


def _texts_by_turn(value: Any, column: str) -> list[Any]:
    """Read a cell as a list with a text for each turn. Any other text is one turn."""
    if isinstance(value, str) and value.lstrip().startswith(('["', "['", "[null", "[None")):
        value = parse_structure(value, column)
    return as_list(value)


def _interleave(questions: list[Any], answers: list[Any], column: str) -> list[Message]:
    """Make one conversation of the questions and of one model's answers."""
    if len(answers) != len(questions):
        raise BadRow(f"has {len(answers)} turns, and `prompt` has {len(questions)}", column)
    if None in answers:
        raise LeftOut("without_an_answer")
    messages = []
    for question, answer in zip(questions, answers, strict=True):
        messages.append({"role": "user", "content": question})
        messages.append({"role": "assistant", "content": answer})
    return messages
