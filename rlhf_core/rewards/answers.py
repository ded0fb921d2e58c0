"""A reward for questions with one right answer."""

import re
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

from .equivalence import same_value
from .final_answer import EXPRESSION, NUMBER, marked, unmarked

#: What changes no value: dollar signs, bold, thin spaces, LaTeX's delimiters, and separators of thousands.
_DECORATION = re.compile(r"\\?\$|\*\*(?![\d(])|^\*\*|(?<!\\)\\[!,()\[\]]|(?<=\d)(?:\{,\}|\\? )(?=\d{3}\b)")
#: A unit after a value, such as `\text{ square feet}`, ` cm^2` or `kg`.
_UNIT = re.compile(
    r"(?<=[\w})])[\\ ~]{0,4}\\(?:text|textrm|mathrm|mbox)\{(?![eij]\})[^{}\d]+\}(?:\^\{?[23]\}?)?$"
    r"|(?<=\d)(?: ?\\?%| m| ?(?:[cmk]m|[km]g|ml|mph|ft|in|oz|lbs?|[ap]m|st|nd|rd|th))(?:\^?[23²³])?$"
)
#: Units that are never two spellings of one. Any others may be, as "feet" and "ft" are.
_DISTINCT_UNITS = {"mm", "cm", "m", "km", "in", "ft", "mg", "g", "kg", "oz", "lb", "ml", "am", "pm"}
_MIXED_NUMBER = re.compile(r"(?<=\d) (\d+)/(\d+)\b")
_PERCENT = re.compile(r"(?<=\d) ?\\?%$")
#: The letter of a choice before its value, as in "(C) 12".
_CHOICE = re.compile(r"^(?:\\\w+\{)?\([A-E]\) ?\}?\\? *(?=[-\d\\])")
#: The base of a numeral, or a time of day. math-verify would drop the one, and divide the other.
_NOTATION = re.compile(r"\d_\{?(\d+)|(\d+:\d\d)\b")
_TEXT = re.compile(r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_WORDS = re.compile(r"[^\W\d_]+(?:[ ',.-]+[^\W\d_]{2,})*")
#: A number among words, perhaps with a remark in brackets: "The answer is 18 dollars (9 * 2)".
_AMONG_WORDS = re.compile(rf"(?:[^\W\d]|[ :=€£¥'])*?({NUMBER.pattern})(?![a-z])(?:[^\W\d]|[ %.,'/°])*(?: \([^()]*\))?")
#: Words that make a bound or a denial of a value.
_HEDGE = re.compile(r"\b(?:or (?:more|less|fewer)|at (?:least|most)|(?:more|less|fewer|greater) than|not)\b")
#: An answer that is announced, and then fills the rest of its line: "Answer: 42", "The answer is B."
_ANNOUNCED = re.compile(r"(?im)\banswer(?:\*\*)?(?::| is:?)(?:\*\*)? *(\S+) *$")
_TAGGED = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)
#: No answer is longer, and the patterns would be slow on one that is.
LONGEST_ANSWER = 1000


def _bare(text: str) -> str:
    text = _MIXED_NUMBER.sub(r"\\frac{\1}{\2}", text.strip())
    return _DECORATION.sub("", text).strip().rstrip(".")


def _plain(text: str) -> str:
    """Normalise an answer as text: without case, LaTeX's text commands, or the brackets of a choice such as (C)."""
    words = " ".join(_TEXT.sub(r"\1", text).replace("\\%", "%").casefold().split()).rstrip(".")
    return re.sub(r"^\((\w)\)$", r"\1", words)


def _value(number: str) -> Fraction:
    top, _, bottom = number.replace(",", "").partition("/")
    return Fraction(top) / int(bottom or 1)


def _unit(text: str) -> str:
    found = _UNIT.search(text)
    return "".join(filter(str.isalpha, _plain(found[0]))) if found else ""


def _has_the_value(wanted: str, given: str) -> bool:
    if _HEDGE.findall(_plain(wanted)) != _HEDGE.findall(_plain(given)):
        return False
    if len({_unit(wanted), _unit(given)} & _DISTINCT_UNITS) > 1:
        return False
    wanted, given = _UNIT.sub("", wanted), _UNIT.sub("", _CHOICE.sub("", given))
    notations = [_NOTATION.findall(text) for text in (wanted, given)]
    if all(notations) and notations[0] != notations[1]:
        return False
    number = None if EXPRESSION.search(_plain(given)) else _AMONG_WORDS.fullmatch(_plain(given))
    if number and NUMBER.fullmatch(wanted):
        return _value(number[1]) == _value(wanted)
    return same_value(wanted, given)


def _is_right(completion: str, answer: str) -> bool:
    completion, answer = (text.replace("\N{MINUS SIGN}", "-") for text in (completion, answer))
    wanted = _bare(marked(answer, skip_headings=False) or answer)
    is_number, is_words = bool(NUMBER.fullmatch(wanted)), bool(_WORDS.fullmatch(_plain(wanted)))
    text = completion.rpartition("</think>")[2].partition("<think>")[0].strip()
    text = (_TAGGED.findall(text) or [text])[-1]
    if _plain(_bare(text)) == _plain(wanted):
        return True
    given = marked(text, skip_headings=not is_words)
    if given is None:
        text = (_ANNOUNCED.findall(text) or [text])[-1]
        given = text if is_words else unmarked(text, is_number)
    given = _bare(given)
    if len(given) > LONGEST_ANSWER:
        return False
    if _plain(given) == _plain(wanted):
        return True
    # As formulas, words are products of their letters, and "listen" would equal "silent".
    if is_words:
        return False
    # 10% stands for 10 as often as for 0.1.
    readings = dict.fromkeys([(wanted, given), (_PERCENT.sub("/100", wanted), _PERCENT.sub("/100", given))])
    return any(_has_the_value(*reading) for reading in readings)


def exact_answer(completions: Sequence[str], answer: Sequence[Any]) -> list[float]:
    """1 where a completion's final answer has the value of the row's `answer` field, else 0.

    A final answer follows `####`, as in GSM8K, or stands in `\\boxed{}`; or it is the last formula or number.
    """
    if any(wanted is None for wanted in answer):
        raise ValueError("a prompt has no `answer` field")
    return [float(_is_right(text, str(wanted))) for text, wanted in zip(completions, answer, strict=True)]


exact_answer.independent = True  # type: ignore[attr-defined]
exact_answer.takes_messages = False  # type: ignore[attr-defined]
