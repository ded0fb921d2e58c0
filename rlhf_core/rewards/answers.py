"""A reward for questions with one right answer."""

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from .announcements import LONGEST_ANSWER
from .equivalence import same_value
from .final_answer import Kind, final_answer, reference_answer
from .notation import (
    SCALES,
    Quantity,
    bare,
    choice_of,
    exact_value,
    in_digits,
    plain,
    quantity_of,
    unwrapped,
    with_plain_signs,
)
from .thoughts import opens_thought, without_thoughts

#: The base of a numeral, or a time of day. math-verify would drop the one, and divide the other.
_NOTATION = re.compile(r"\d_\{?(\d+)|(\d+:\d\d)\b")
_WORDS = re.compile(r"(?!pi$|inf(?:inity)?$)[^\W\d_]+(?:[ ',.-]+[^\W\d_]{2,}|[ ,.]+[^\W\d_]\b)*")
#: Words that make a bound, a denial or a guess of a value.
_HEDGE = re.compile(
    r"\b(?:or (?:more|less|fewer)|at (?:least|most)|(?:more|less|fewer|greater) than(?= \d)"
    r"|not|maybe|perhaps|probably)\b"
)
#: Text that has digits and is no formula: a name such as "Apollo 11" or "H2O", or a date.
_NAME_OR_DATE = re.compile(r"[A-Z][a-z]{2,}(?:,? \w+)+|(?:[A-Z][a-z]?\d*){2,}|\d{1,4}([-/])\d\d?\1\d{2,4}")
#: Units that may also be read as a factor: 10% stands for 10 as often as for 0.1.
_COUNTS = {"percent": Fraction(1, 100), "dozen": Fraction(12)}


def _kind_of(wanted: str) -> Kind:
    if choice_of(wanted) and not re.fullmatch(r"[a-z]", wanted):
        return "choice"
    is_spelt_number = all(word.isdigit() or word in SCALES for word in in_digits(plain(wanted)).split())
    if (_WORDS.fullmatch(plain(wanted)) or _NAME_OR_DATE.fullmatch(wanted)) and not is_spelt_number:
        return "words"
    quantity = quantity_of(wanted)
    return "number" if quantity and exact_value(unwrapped(quantity.value)) is not None else "formula"


def _same_amount(wanted: Quantity, given: Quantity, factor: Fraction) -> bool:
    """Whether the wanted value is `factor` times the given one."""
    one = exact_value(unwrapped(wanted.value))
    other = exact_value(unwrapped(given.value))
    if one is not None and other is not None:
        return one == other * factor
    if factor == 1:
        return same_value(wanted.value, given.value)
    return same_value(wanted.value, f"\\frac{{{factor.numerator}}}{{{factor.denominator}}} \\cdot ({given.value})")


def _same_quantity(wanted: Quantity, given: Quantity) -> bool:
    if any(one and other and one != other for one, other in zip(wanted.units, given.units, strict=False)):
        return False
    notations = [_NOTATION.findall(each.value) for each in (wanted, given)]
    if all(notations) and notations[0] != notations[1]:
        return False
    factors = [Fraction(given.scale, wanted.scale)]
    if given.units[0] != wanted.units[0]:
        factors.append(factors[0] * _COUNTS.get(given.units[0], 1) / _COUNTS.get(wanted.units[0], 1))
    return any(_same_amount(wanted, given, factor) for factor in dict.fromkeys(factors))


def _matches(wanted: str, given: str) -> bool:
    """Whether two bare answers say the same."""
    if not wanted or not given:
        return False
    if plain(wanted) == plain(given):
        return True
    wanted_letter, wanted_value = choice_of(wanted) or ("", wanted)
    given_letter, given_value = choice_of(given) or ("", given)
    if wanted_letter and given_letter:
        both_have_values = wanted_value and given_value
        return wanted_letter == given_letter and (not both_have_values or _matches(wanted_value, given_value))
    if wanted_letter or given_letter:
        return _matches(wanted_value, given_value)
    # As formulas, words are products of their letters, and "listen" would equal "silent".
    if _kind_of(wanted) == "words" or _HEDGE.findall(plain(wanted)) != _HEDGE.findall(plain(given)):
        return False
    one = quantity_of(wanted)
    other = quantity_of(given)
    return one is not None and other is not None and _same_quantity(one, other)


def _is_right(said: str, answer: str) -> bool:
    said = with_plain_signs(said)
    answer = with_plain_signs(answer)
    wanted = bare(reference_answer(without_thoughts(answer)[0]))
    if wanted and plain(bare(said)) == plain(wanted):
        return True
    if len(wanted) > LONGEST_ANSWER:
        return False

    def is_wanted(value: str) -> bool:
        return len(value) <= LONGEST_ANSWER and _matches(wanted, bare(value))

    final = final_answer(said, _kind_of(wanted), wanted)
    return bool(final.values) and all(map(is_wanted, final.values)) and not any(map(is_wanted, final.denied))


def exact_answer(
    completions: Sequence[str],
    answer: Sequence[Any],
    rendered_prompts: Sequence[str] | None = None,
    endings: Sequence[str] | None = None,
) -> list[float | None]:
    """Give 1 where a completion's final answer has the value of the row's `answer` field, and otherwise 0.

    The final answer is the last one that is announced outside any thought, or else the last formula or number.
    A row with no answer gets None. The last two lists show where the template opened a thought that was cut off.
    """
    blanks = [""] * len(completions)
    rows = zip(completions, answer, rendered_prompts or blanks, endings or blanks, strict=True)
    rewards: list[float | None] = []
    for completion, wanted, prompt, ending in rows:
        if wanted is None or not str(wanted).strip():
            rewards.append(None)
            continue
        said, _ = without_thoughts(completion, starts_inside=opens_thought(prompt) and not ending)
        rewards.append(float(_is_right(said, str(wanted))))
    return rewards


exact_answer.independent = True  # type: ignore[attr-defined]
exact_answer.takes_messages = False  # type: ignore[attr-defined]
