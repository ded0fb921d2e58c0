"""Reads the values out of a sentence: "She earns $18 in 2 days, because ..." gives 18 and not 2.

A number that only says when, where or how, as the 2 does there, is called a circumstance.
"""

import re
from typing import Literal

from .hedges import DOUBT
from .notation import MATH_WORD, SCALE_WORDS, leading_number_as_digits, parse_choice, parse_quantity, strip_decoration

#: The kind of answer that a question has.
AnswerKind = Literal["number", "formula", "choice", "words"]

#: The patterns that look at the text beside a value read at most this many characters of it.
CONTEXT_CHARACTERS = 300

#: An ordinary word, and not a part of a formula.
PROSE_WORD = re.compile(
    rf"(?:^|(?<=\s))\**(?!{MATH_WORD})"
    r"(?:[^\W\d_]{2,}|[aAI](?= \w\w))"  # two letters or more, or "a" or "I" before a word
    r"(?:'\w+)?[.,:;!?*]*(?=\s|$)"  # "'s" and punctuation
)
#: What may follow a value and belong to it.
_UNIT_SUFFIX = re.compile(
    r"(?i)[$*]{0,2}"
    r"(?: ?\\?%"  # "%"
    rf"|(?: (?:{SCALE_WORDS}))*"  # " million"
    r"(?: ?(?!(?:or|in|not|plus|minus)\b)[a-z]{2,}\b)?)"  # " dollars"
)

SENTENCE_END = r"(?:[.!](?=[*\"]*(?:\s|$))|。)"
#: The place after an answer at which its reasons or remarks begin.
_START_OF_REASONS = (
    r",? (?:because|since|which)\b"  # "24 because ..."
    r"|[,;] (?:as|so|not|and not|but not|it|this|that|they|he|she|there)\b| not "  # "24, not 20"
    r"| \((?!or\b|maybe\b|[A-J]\))"  # "24 (4 * 6)" or "24 (two dozen)", but not "20 (or 24)"
    r"(?=[^()]*(?:[a-z]{3}|\d ?[-+*/x\u00d7] ?\d)[^()]*\)[.*]*(?:$| [A-Z]))"
    r"| [\u2013\u2014] (?=[a-zA-Z]{2})"  # a dash before a word
    r"|\"?, ?\"\w+\":|\" ?\}$"  # the next key of a JSON object, or its end
)
_CLAUSE_END = re.compile(f"{SENTENCE_END}|{_START_OF_REASONS}")
#: In an answer of words, the full stop of "St. Louis" or "D.C." ends nothing.
_CLAUSE_END_IN_WORDS = re.compile(rf"(?<!\b[A-Z])(?<!\b[A-Z][rst]){SENTENCE_END}|{_START_OF_REASONS}")
#: " or " and ", or maybe ".
_OR = re.compile(rf"(?i),? \(?or (?:{DOUBT} )?")
#: An equals sign that is not part of <=, >= or !=.
_EQUALS = re.compile(r"(?<![<>!])=")

#: After "to", these verbs lead to a result: "adds 2 to get 5".
_RESULT_VERBS = "get|make|give|reach|obtain"
#: After "to", all these words lead to a result, or to the other end of a range: "5 dollars to about 6 dollars".
_LEADS_TO_A_VALUE = (
    rf"(?:{_RESULT_VERBS}|have|be|become|yield|find|total|leave|end|arrive|equal|produce|form"
    rf"|about|around|over|under|just|\w+ly|almost|{DOUBT})\b"
)
#: The words before a circumstance. In each example, the last number is the circumstance.
_BEFORE_CIRCUMSTANCE = re.compile(
    r"(?i)\b(?:in|for|per|after|on|each|every|with|during|across|all)(?: the)? +\Z"  # "18 dollars in 2 days"
    r"|^\W*the +\Z"  # "The 2 brothers"
    rf"|\d\S*(?: [a-z]+){{1,4}} to (?!{_LEADS_TO_A_VALUE})[a-z]+ +\Z"  # "5 hours to paint 2 walls"
    # A clause that depends on the answer: "18 dollars after buying 3 books and 2 pens".
    r"|\d.* (?:after|before|when|while|once|(?:by|from|for) \w+ing|to \w+ (?:the|an?|his|her|their))"
    rf"(?: (?!and\b|but\b|{DOUBT})[a-z']+)*"  # " buying"
    r"(?: \S*\d\S*(?: [a-z]+){0,3} and)* +\Z"  # " 3 books and "
)
#: After a value in bold, these further words make a number a circumstance: "**12** ways to seat 4 people".
_BEFORE_CIRCUMSTANCE_AFTER_BOLD = re.compile(
    rf"\b(?:by|of|at|from|over|within|among|to (?!{_RESULT_VERBS})\w+)(?: the)? \$?\Z"
)

#: A choice that is picked in passing.
PICKED_CHOICE = re.compile(
    r"\b(?:"
    r"(?i:I(?:'d|'ll| would| will)? (?:choose|pick|select|go with)|it is|it's) \**(?i:option )?"  # "I'd go with C"
    r"|(?i:option|choice) (?=\S+ is (?:correct|right)\b)"  # "option C is correct"
    r")"
    r"(?P<value>\(?[A-J]\)?)(?=[.,*]|$| is (?:correct|right)\b)"
)


def first_clause(line: str, kind: AnswerKind) -> str:
    """Cut a line down to the answer that it begins with: "24, because 4 * 6 = 24." becomes "24"."""
    if kind == "words":
        clause_end = _CLAUSE_END_IN_WORDS
    else:
        clause_end = _CLAUSE_END
        line = line.replace("p.m.", "pm").replace("a.m.", "am")

    for end in clause_end.finditer(line):
        is_factorial = end[0] == "!" and kind == "formula"
        if end.start() > 0 and not is_factorial:
            return line[: end.start()].strip(' "')
    return line.strip(' "')


def is_circumstance(before: str) -> bool:
    """Return whether the number that follows this text is only a circumstance."""
    words = before[-CONTEXT_CHARACTERS:].replace("*", "").rstrip("\\$")
    return bool(_BEFORE_CIRCUMSTANCE.search(words + " "))


def is_circumstance_after_bold(before: str) -> bool:
    """Return whether the number that follows this text is only a circumstance of an earlier value in bold."""
    return is_circumstance(before) or bool(_BEFORE_CIRCUMSTANCE_AFTER_BOLD.search(before))


def unit_after(text: str, position: int) -> str:
    """Return the scale words and the unit of the value that ends at `position`, such as " million dollars"."""
    suffix = _UNIT_SUFFIX.match(text, position)
    if not suffix or suffix[0].strip() == "and":
        return ""

    # Try the words on the number 1. If they become part of its value, they are neither a unit nor a qualifier.
    probe = parse_quantity(strip_decoration(f"1{suffix[0]}"))
    if probe is None or probe.value == "1":
        return suffix[0]
    return ""


def _math_spans(clause: str) -> list[tuple[int, int]]:
    """Return the start and end of each stretch between a clause's ordinary words that holds a number or a formula."""
    # The words inside LaTeX's braces are not prose, so they are blanked out.
    masked = re.sub(r"\{[^{}]*\}", lambda group: "#" * len(group[0]), clause)
    gaps = []
    position = 0
    for word in PROSE_WORD.finditer(masked):
        gaps.append((position, word.start()))
        position = word.end()
    gaps.append((position, len(clause)))
    return [(start, end) for start, end in gaps if re.search(r"\w", clause[start:end])]


def quantities_in(clause: str) -> list[str]:
    """List a clause's numbers and formulas, each with its unit. Circumstances count only if there is nothing else."""
    clause = leading_number_as_digits(strip_decoration(clause))
    spans = _math_spans(clause)
    main_spans = [(start, end) for start, end in spans if not is_circumstance(clause[:start])]
    if not main_spans:
        main_spans = spans

    # If the only value is also the last, all words after it belong to it, as in "5 or more".
    if len(main_spans) == 1 and main_spans[0] == spans[-1]:
        start, _ = main_spans[0]
        return [clause[start:].strip()]

    quantities = []
    for start, end in main_spans:
        value = clause[start:end].rstrip()
        quantities.append(value.strip(" ,") + unit_after(clause, start + len(value)))
    return quantities


def offered_values(clause: str, kind: AnswerKind) -> list[str]:
    """List the values that a clause offers as the answer: "20 or 24" offers two, and "9 + 6 = 15" offers 15."""
    if kind == "words" or parse_choice(strip_decoration(clause)):
        return [clause]
    if kind == "choice":
        picked = PICKED_CHOICE.search(clause)
        if picked:
            return [clause[picked.start("value") :]]
        return [clause]
    if kind == "formula":
        return [", ".join(quantities_in(clause))]

    if PROSE_WORD.match(clause) and clause.count("=") == 1:
        # In "She has half of 10, or 10/2 = 5", only the result counts.
        clause = clause.partition("=")[2]
    values = []
    for alternative in _OR.split(clause):
        result = _EQUALS.split(alternative)[-1]
        values.append(", ".join(quantities_in(result)))
    return values
