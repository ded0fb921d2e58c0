"""The reward `exact_answer`, for questions with one right answer.

`final_answer.py` finds the answer in a completion. This module compares that candidate with the row's reference.
"""

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from .announcements import LONGEST_ANSWER
from .clauses import AnswerKind
from .equivalence import same_value
from .final_answer import final_answer, reference_answer
from .notation import (
    SCALES,
    LetteredChoice,
    Quantity,
    leading_number_as_digits,
    normalise_minus_signs,
    normalise_words,
    parse_choice,
    parse_number,
    parse_quantity,
    strip_decoration,
    unwrap_text_commands,
)
from .thoughts import opens_thought, without_thoughts

#: The base of a numeral, as in "52_8", or a time, as in "3:45". math-verify would drop the base, and divide the time.
_BASE_OR_TIME = re.compile(r"\d_\{?(\d+)|(\d+:\d\d)\b")
#: A text that has only words, such as "washington, d.c".
_ONLY_WORDS = re.compile(
    r"(?!pi$|inf(?:inity)?$)[^\W\d_]+"  # a first word that is not a constant
    r"(?:[ ',.-]+[^\W\d_]{2,}|[ ,.]+[^\W\d_]\b)*"  # more words or initials, but not the "-b" of "a-b"
)
#: A text that has digits, but is not a formula.
_NAME_OR_DATE = re.compile(
    r"[A-Z][a-z]{2,}(?:,? \w+)+"  # "Apollo 11"
    r"|(?:[A-Z][a-z]?\d*){2,}"  # "H2O"
    r"|\d{1,4}([-/])\d\d?\1\d{2,4}"  # "2024-03-05"
)
#: Words that turn a value into a bound, a denial or a guess.
_QUALIFIER = re.compile(
    r"\b(?:or (?:more|less|fewer)|at (?:least|most)"  # "5 or more"
    r"|(?:more|less|fewer|greater) than(?= \d)"  # "more than 5", but not "5 more than Tom"
    r"|not|maybe|perhaps|probably)\b"
)
#: A power of ten in scientific notation, as in "3 \\times 10^{-5}" or "3e-5".
_POWER_OF_TEN = re.compile(
    r"(?:(?:\\times|\\cdot|[*x\u00d7\u00b7])\s*|^\s*)10\s*\^\s*[{(]?[-+]?\d+[})]?|(?<=\d)[eE][-+]?\d+"
)
#: An operation that is still to be carried out.
_OPERATION = re.compile(
    r"[\d})]\s*[-+*\u00d7\u00b7\u00f7!]"  # "17 + 12" or "5!", but not "-3"
    r"|\^(?!\{?\\circ)"  # "2^5", but not degrees
    r"|[\d)]\s*\("  # "3(4)"
    r"|\\(?:times|cdot|div|sqrt|[dt]?binom|int|sum|prod|lim|log|ln|sin|cos|tan|gcd|lfloor|lceil)"
)
_DIVISION = re.compile(r"/|\\[dt]?frac")
#: Units that may also be read as a factor: 10% stands for 0.1 as often as for 10.
_UNIT_FACTORS = {"percent": Fraction(1, 100), "dozen": Fraction(12)}


def exact_answer(
    completions: Sequence[str],
    answer: Sequence[Any],
    rendered_prompts: Sequence[str] | None = None,
    endings: Sequence[str] | None = None,
) -> list[float | None]:
    """Give 1 if a completion's final answer has the value of the row's `answer` field, and otherwise 0.

    The final answer is the last one that is announced outside any thought, or else the last formula or number. A row
    with no answer gets None. `rendered_prompts` and `endings` show whether a completion was cut off inside a thought
    that the template opened.

        exact_answer(["So she pays $18.", "Maybe 18."], answer=["#### 18", "#### 18"])  # [1.0, 0.0]
    """
    blanks = [""] * len(completions)
    rows = zip(completions, answer, rendered_prompts or blanks, endings or blanks, strict=True)
    rewards: list[float | None] = []
    for completion, answer_field, prompt, ending in rows:
        if answer_field is None or not str(answer_field).strip():
            rewards.append(None)
            continue

        # A model that finished without closing the template's thought has simply answered without thinking.
        was_cut_off = not ending
        solution = without_thoughts(completion, starts_inside=was_cut_off and opens_thought(prompt)).text
        rewards.append(float(_is_right(solution, str(answer_field))))
    return rewards


exact_answer.independent = True  # type: ignore[attr-defined]
exact_answer.takes_messages = False  # type: ignore[attr-defined]


def _is_right(solution: str, answer_field: str) -> bool:
    """Return whether a solution commits to the answer in a row's `answer` field, and to no other."""
    solution = normalise_minus_signs(solution)
    reference_solution = without_thoughts(normalise_minus_signs(answer_field)).text
    reference = strip_decoration(reference_answer(reference_solution))
    if reference and normalise_words(strip_decoration(solution)) == normalise_words(reference):
        return True
    if len(reference) > LONGEST_ANSWER:
        return False

    def is_reference(value: str) -> bool:
        return len(value) <= LONGEST_ANSWER and _same_answer(reference, strip_decoration(value))

    final = final_answer(solution, _answer_kind(reference), reference)
    if not final.values:
        return False
    if not all(is_reference(value) for value in final.values):
        return False
    return not any(is_reference(value) for value in final.denied)


def _answer_kind(reference: str) -> AnswerKind:
    """Tell from the reference what kind of answer the question has."""
    is_variable = re.fullmatch(r"[a-z]", reference)
    if parse_choice(reference) and not is_variable:
        return "choice"

    words = normalise_words(reference)
    looks_like_words = _ONLY_WORDS.fullmatch(words) or _NAME_OR_DATE.fullmatch(reference)
    is_number_in_words = all(word.isdigit() or word in SCALES for word in leading_number_as_digits(words).split())
    if looks_like_words and not is_number_in_words:
        return "words"

    quantity = parse_quantity(reference)
    if quantity and _exact_number(quantity) is not None:
        return "number"
    return "formula"


def _exact_number(quantity: Quantity) -> Fraction | None:
    return parse_number(unwrap_text_commands(quantity.value))


def _same_answer(reference: str, candidate: str) -> bool:
    """Return whether two answers without decoration mean the same."""
    if not reference or not candidate:
        return False
    reference_words = normalise_words(reference)
    candidate_words = normalise_words(candidate)
    if reference_words == candidate_words:
        return True

    reference_choice = parse_choice(reference)
    candidate_choice = parse_choice(candidate)
    if reference_choice and candidate_choice:
        return _same_choice(reference_choice, candidate_choice)
    if reference_choice:
        return _same_answer(reference_choice.value, candidate)
    if candidate_choice:
        return _same_answer(reference, candidate_choice.value)

    # Words are not compared as formulas, which would be products of letters: "listen" would equal "silent".
    if _answer_kind(reference) == "words":
        return False
    if _QUALIFIER.findall(reference_words) != _QUALIFIER.findall(candidate_words):
        return False

    reference_quantity = parse_quantity(reference)
    candidate_quantity = parse_quantity(candidate)
    if reference_quantity is None or candidate_quantity is None:
        return False
    return _same_quantity(reference_quantity, candidate_quantity)


def _same_choice(reference: LetteredChoice, candidate: LetteredChoice) -> bool:
    """Return whether the letters are the same, and the values too if both choices have one."""
    if reference.letter != candidate.letter:
        return False
    if reference.value and candidate.value:
        return _same_answer(reference.value, candidate.value)
    return True


def _same_quantity(reference: Quantity, candidate: Quantity) -> bool:
    """Return whether two quantities have the same amount, and no units that conflict."""
    for reference_unit, candidate_unit in zip(reference.units, candidate.units, strict=False):
        if reference_unit and candidate_unit and reference_unit != candidate_unit:
            return False

    reference_notation = _BASE_OR_TIME.findall(reference.value)
    candidate_notation = _BASE_OR_TIME.findall(candidate.value)
    if reference_notation and candidate_notation and reference_notation != candidate_notation:
        return False

    scale_factor = Fraction(candidate.scale, reference.scale)
    if _same_amount(reference, candidate, scale_factor):
        return True

    # If only one of them is in percent or in dozens, that unit may be meant as a factor.
    unit_factor = Fraction(_UNIT_FACTORS.get(candidate.units[0], 1), _UNIT_FACTORS.get(reference.units[0], 1))
    return unit_factor != 1 and _same_amount(reference, candidate, scale_factor * unit_factor)


def _is_left_to_work_out(candidate: str, number: Fraction) -> bool:
    """Return whether a candidate is a calculation, where a number is wanted. Repeating the question earns nothing."""
    result = _POWER_OF_TEN.sub("", candidate.rpartition("=")[2])
    if number.denominator == 1 and _DIVISION.search(result):
        return True
    return bool(_OPERATION.search(result))


def _same_amount(reference: Quantity, candidate: Quantity, factor: Fraction) -> bool:
    """Return whether the reference's value is `factor` times the candidate's."""
    reference_number = _exact_number(reference)
    candidate_number = _exact_number(candidate)
    if reference_number is not None and _is_left_to_work_out(candidate.value, reference_number / factor):
        return False
    if reference_number is not None and candidate_number is not None:
        return reference_number == candidate_number * factor

    if factor == 1:
        return same_value(reference.value, candidate.value)
    scaled_candidate = f"\\frac{{{factor.numerator}}}{{{factor.denominator}}} \\cdot ({candidate.value})"
    return same_value(reference.value, scaled_candidate)
