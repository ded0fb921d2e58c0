"""Finds the final answer in a solution: the last one that it announces, or else its last formula or number."""

import re
from dataclasses import dataclass, field

from .announcements import ANSWER_LABEL, LONGEST_ANSWER, Announcement, find_announcements
from .clauses import (
    CONTEXT_CHARACTERS,
    PICKED_CHOICE,
    PROSE_WORD,
    SENTENCE_END,
    AnswerKind,
    first_clause,
    is_circumstance,
    is_circumstance_after_bold,
    offered_values,
    quantities_in,
    unit_after,
)
from .hedges import DENIAL, NO_COMMITMENT, OTHER_WORDS_AFTER, values_in_context
from .notation import (
    NUMBER,
    leading_number_as_digits,
    normalise_words,
    parse_choice,
    strip_decoration,
    unwrap_text_commands,
)

#: In a solution that announces no answer, only this many characters at the end are searched.
_SEARCHED_ENDING = 5000

# Patterns for the text around an announcement

#: Words before an answer that add nothing: "therefore, exactly 24".
_FILLER = re.compile(
    r"(?i)(?:(?:therefore|thus|then|just|simply|indeed|still|clearly|actually|exactly|about|approximately|equal to)"
    r"\b[,:]? ?|[-•] |[,≈] ?|\\approx ?)*"
)
#: Words that appraise an answer instead of giving one: "The answer is confirmed".
_APPRAISAL = re.compile(r"(?i)(?:correct|right|verified|confirmed|consistent|reasonable|as follows|the same)\b")
#: A capital letter, a small letter that stands alone, or a digit.
_POSSIBLE_CHOICE = re.compile(r"\b[A-J]\b|^\W*[a-j]\W*$|\d")
#: "Marie Curie".
_PROPER_NAME = re.compile(r"[A-Z][a-z]+(?: [A-Z][a-z]+)+")
#: "1. Add them" or "Step 1: Add them", and a later line that starts the second step.
_FIRST_STEP = re.compile(r"\**(?:1[.)]|Step 1)\W+\w")
_SECOND_STEP = re.compile(r"\n\W*(?:Step )?2")
#: "16 - 7 =".
_CALCULATION = re.compile(r"\d[^=]*=")
#: The start of a text that comments on the answer before it, and does not work on from it.
_COMMENT = re.compile(
    r"(?i)[\s.*#_>-]*(?:\("  # a parenthesis
    r"|(?:explanation|reason|solution|step.by.step|steps|note|here|why|because)"  # "Explanation:"
    r"|(?:I |to |let me |let's )?(?:check|double.check|verif|confirm|pro(?:of|ve)|hope|know|explain)"  # "Let me check"
    r"|(?:that|this|it) (?:took(?![^=]*=)|is because|follows|assumes|uses)\b)"  # "That took 3 steps"
)
#: Text before a box in which "or" offers a real alternative.
_ALTERNATIVE_BEFORE_BOX = re.compile(
    r"(?i)\b(?:answer\W*(?:is|:)|either)\W*\S+ or\W*\Z"  # "Answer: 20 or "
    r"|boxed\S+ \w+,? or\W*\Z"  # "\boxed{20} eggs or "
)

# Patterns for a solution with no announcement

_BOLD = re.compile(r"(?<![\w)])\*\*(?=\S)(?P<content>[^*\n]{1,200})\*\*(?![\d(])")
#: "Step 2" or "2. ".
_NUMBERED_TITLE = re.compile(r"(?:Step|Part|Case|Method|Day) \d|\d+\. ")
#: The rest of a formula on either side of a value: "3 + **4**" and "**2**\pi".
_FORMULA_BEFORE = re.compile(r"\S ?[-+/^<>\u00d7] ?\Z")
_FORMULA_AFTER = re.compile(r"[\w^]|\\[a-z]| ?[+/\u00d7]")
#: An answer that is named in passing: "42 is the answer".
_NAMED_AS_ANSWER = re.compile(
    r"(?<!\S)(?P<value>\S{1,40}) is (?:the|my) (?:(?:correct|right|final) )?(?:answer|option|choice)\b"
)
#: Anything that makes a number part of a larger expression.
_EXPRESSION = re.compile(
    r"[\\^{√π²³≤≥≠¼-¾]| [<>] "  # LaTeX or a mathematical sign
    r"|\b(?:pi|sin|cos|tan|log|ln)\b|sqrt"
    r"|\d[a-fh-ln-z]\b|\d [a-fh-ln-z]$"  # a variable, as in "2x", but not the units g and m
    r"|\d \d+/\d"  # "3 1/2"
    r"|[(\[] ?-?[\d.]+, ?-?[\d.]+ ?[)\]]"  # "(4, 6)"
    r"|\d ?[-+*\u00d7] ?(?:\*\*)?\d"  # "20 + 24"
    r"|\d:\d\d"  # "3:45"
    r"|\d, -?\d"  # "1, 2"
)
_DELIMITED_MATH = re.compile(
    r"\$\$([^$]+)\$\$"  # $$x$$
    r"|(?<!\\)\$((?:\\.|[^$\n\\])+)\$(?!\d)"  # $x$, but not "$5 and $6"
    r"|\\\((.{1,500}?)\\\)"  # \(x\)
    r"|\\\[([\s\S]{1,500}?)\\\]"  # \[x\]
)


@dataclass
class FinalAnswer:
    """What a solution commits to. It is right if all of its values are right, and none of the denied values is."""

    #: There are several if it offers a choice, as in "20 or 24" or "1/2 or 0.5". There are none if it gives no answer.
    values: list[str] = field(default_factory=list)
    #: The values of which it says that they are not the answer.
    denied: list[str] = field(default_factory=list)


def final_answer(text: str, kind: AnswerKind, reference: str = "") -> FinalAnswer:
    """Find the answer that a solution commits to. `text` must hold no thoughts.

    An announcement that spells out the `reference` answer is taken whole, even if it reads like a hedge, as "not enough
    information" does.
    """
    all_announcements = find_announcements(text)
    announcements = [announcement for announcement in all_announcements if announcement.form != "heading"]
    if kind in ("choice", "words"):
        # A line such as "#### Paris" is taken for a Markdown heading, unless nothing else gives an answer.
        headings = [announcement for announcement in all_announcements if announcement.form == "heading"]
        announcements += headings[-1:]

    denied: list[str] = []
    for announcement in announcements:
        if _spells_out(announcement, reference):
            before = _text_before(text, announcement.start)
            return FinalAnswer(values_in_context([reference], before, text[announcement.end :]), denied)

        answer = _read_announcement(announcement, text, kind)
        if answer is None:
            continue
        denied += answer.denied
        # After a mere denial, such as "The answer is not 20", an earlier announcement may still hold.
        is_only_a_denial = answer.denied and not answer.values
        if not is_only_a_denial:
            return FinalAnswer(answer.values, denied)

    return FinalAnswer(_unannounced_values(text, kind), denied)


def reference_answer(text: str) -> str:
    """Take the answer out of a row's `answer` field, which may be a whole solution."""
    announcements = find_announcements(text.strip())
    forms_by_priority = [("box", "hashes"), ("label", "sentence"), ("heading",)]
    for forms in forms_by_priority:
        for announcement in announcements:
            if announcement.form == "element":
                return reference_answer(announcement.content)
            if announcement.form not in forms:
                continue
            if announcement.form in ("label", "sentence"):
                return first_clause(announcement.content, "words")
            return announcement.content
    return text


def _text_before(text: str, position: int) -> str:
    return text[max(0, position - CONTEXT_CHARACTERS) : position]


def _line_before(text: str, position: int) -> str:
    return text[:position].rpartition("\n")[2][-CONTEXT_CHARACTERS:]


def _spells_out(announcement: Announcement, reference: str) -> bool:
    if not reference or announcement.form == "box":
        return False
    return normalise_words(strip_decoration(announcement.content)) == normalise_words(reference)


# Reading an announcement


def _read_announcement(announcement: Announcement, text: str, kind: AnswerKind) -> FinalAnswer | None:
    """Read an announcement of any form. Return None if it turns out to announce nothing."""
    if announcement.form == "box":
        return _read_box(announcement, text, kind)
    if announcement.form == "element":
        return _read_element(announcement.content, kind)
    return _read_line(announcement, text, kind)


def _read_box(box: Announcement, text: str, kind: AnswerKind) -> FinalAnswer:
    """Read a box, and the words around it."""
    content = box.content
    words = unwrap_text_commands(content)
    if ANSWER_LABEL.search(words[:40]):  # \boxed{\text{Answer: } 7}
        content = ANSWER_LABEL.split(words)[-1]
        words = unwrap_text_commands(content)
    if kind == "number" and re.match(r"[A-Za-z]{2,} ", words):  # \boxed{\text{up to } 100}
        return _read_short_answer(words, kind)

    before = _text_before(text, box.start)
    after = text[box.end : box.end + CONTEXT_CHARACTERS]
    or_restates = not _ALTERNATIVE_BEFORE_BOX.search(before)
    return FinalAnswer(values_in_context([content], before, after, or_restates))


def _read_element(content: str, kind: AnswerKind) -> FinalAnswer:
    """Read the content of an element such as `<answer>`. It is either a short answer or a whole solution."""
    is_one_sentence = len(content) < CONTEXT_CHARACTERS and not re.search(r"\n|\. [A-Z]", content)
    if is_one_sentence and not find_announcements(content):
        return _read_short_answer(content, kind)
    return final_answer(content, kind)


def _read_short_answer(line: str, kind: AnswerKind) -> FinalAnswer:
    """Read a line that is nothing but an answer, as if it came after "####"."""
    announcement = Announcement("hashes", start=0, content_start=0, content=line, end=len(line))
    return _read_line(announcement, line, kind) or FinalAnswer()


def _read_line(announcement: Announcement, text: str, kind: AnswerKind) -> FinalAnswer | None:
    """Read an announcement that runs to the end of its line. Return None if it turns out to announce nothing."""
    line = _FILLER.sub("", announcement.content, count=1)
    if line.count("}") > line.count("{"):  # the end of a JSON object
        line = line.rstrip(" }")
    clause = first_clause(line, kind)

    denial = DENIAL.match(clause)
    if denial:
        denied_clause = re.split(r"[,;] | but ", clause[denial.end() :])[0]
        return FinalAnswer(denied=offered_values(denied_clause, kind))

    before = _text_before(text, announcement.start)
    after = ""
    if clause:
        rest = text[announcement.content_start : announcement.content_start + 2 * LONGEST_ANSWER]
        after = rest.partition(clause)[2]
    if announcement.form in ("label", "sentence") and _announces_nothing(announcement, clause, before, after, kind):
        return None

    is_hedged = OTHER_WORDS_AFTER.match(after) if kind == "words" else NO_COMMITMENT.match(clause)
    if is_hedged:
        return FinalAnswer()
    return FinalAnswer(values_in_context(offered_values(clause, kind), before, after))


def _announces_nothing(announcement: Announcement, clause: str, before: str, after: str, kind: AnswerKind) -> bool:
    """Return whether the clause after "Answer:" or "the answer is" is only a remark, or the start of the working."""
    if kind == "words":
        return announcement.form == "sentence" and bool(_APPRAISAL.match(clause))
    if kind == "choice":
        return bool(_APPRAISAL.match(clause)) or not _POSSIBLE_CHOICE.search(clause)

    # A hedge or a name is an answer, though a wrong one.
    if NO_COMMITMENT.match(clause) or _PROPER_NAME.fullmatch(announcement.content):
        return False

    words = leading_number_as_digits(strip_decoration(clause))
    quantities = quantities_in(clause)
    if not quantities:
        return True
    if kind == "number" and not re.search(r"\d", words):
        return True

    begins_with_prose = bool(PROSE_WORD.match(words))
    if announcement.form == "sentence":
        return begins_with_prose
    if _FIRST_STEP.match(announcement.content) and _SECOND_STEP.search(after):
        return True

    # After "Answer:", a sentence or a calculation may be just the first step of the working.
    is_a_story = len(quantities) > 1 and len(PROSE_WORD.findall(words)) > 2
    may_be_a_step = begins_with_prose or is_a_story or bool(_CALCULATION.search(words))
    return may_be_a_step and _working_goes_on(before, after)


def _working_goes_on(before: str, after: str) -> bool:
    """Return whether the working comes after an announcement: none came before, and more numbers follow."""
    if "=" in before or before.lower().endswith("final "):
        return False
    if not NUMBER.search(after):
        return False

    sentence_end = re.search(rf"{SENTENCE_END}|\n", after)
    if sentence_end:
        later_sentences = after[sentence_end.end() :]
        if NUMBER.search(later_sentences):
            return not _COMMENT.match(later_sentences)
    return not _COMMENT.match(after)


# Reading a solution with no announcement


def _unannounced_values(text: str, kind: AnswerKind) -> list[str]:
    """Find the values that a solution ends with, if it announces no answer."""
    text = text[-_SEARCHED_ENDING:]
    if kind in ("number", "formula"):
        bold_values = _values_in_bold(text, kind)
        if bold_values is not None:
            return bold_values

    last_line = text.rpartition("\n")[2]
    named = _answer_named_in_passing(last_line, kind)
    if named:
        return values_in_context([named["value"]], last_line[: named.start()], last_line[named.end() :])

    if kind == "words":
        return [text]
    if kind == "choice":
        short_lines = [line for line in text.splitlines() if len(line) < LONGEST_ANSWER]
        return [line for line in short_lines if parse_choice(strip_decoration(line))]

    span = _last_quantity(text, kind)
    if span is None:
        return [text]
    start, end = span
    value = text[start:end] + unit_after(text, end)
    return values_in_context([value], _text_before(text, start), text[end:])


def _answer_named_in_passing(line: str, kind: AnswerKind) -> re.Match[str] | None:
    """Find the last phrase such as "42 is the answer" or "I choose (C)" in a line."""
    phrases = list(_NAMED_AS_ANSWER.finditer(line))
    if kind == "choice":
        phrases.extend(PICKED_CHOICE.finditer(line))
    if not phrases:
        return None

    phrase = phrases[-1]
    if kind != "choice" and not NUMBER.fullmatch(strip_decoration(phrase["value"])):
        return None
    if _EXPRESSION.search(line[: phrase.end()]):
        return None
    return phrase


def _values_in_bold(text: str, kind: AnswerKind) -> list[str] | None:
    """Read the last value in bold. Return None if there is none, or if it is not the answer."""
    bold = _last_bold_value(text)
    if bold is None:
        return None
    before = _line_before(text, bold.start())
    after = text[bold.end() :]
    if _FORMULA_BEFORE.search(before) or _FORMULA_AFTER.match(after):
        return None  # only a part of a formula is in bold

    # Any number in the rest of its sentence must be a circumstance, and any later number must be in a comment.
    rest_of_sentence = re.split(rf"{SENTENCE_END}|\n| (?=\()", after, maxsplit=1)[0]
    for number in NUMBER.finditer(rest_of_sentence):
        if not is_circumstance_after_bold(bold["content"] + rest_of_sentence[: number.start()]):
            return None
    sentence_end = len(rest_of_sentence)
    if NUMBER.search(after, sentence_end) and not _COMMENT.match(after, sentence_end):
        return None

    answer = _read_short_answer(bold["content"] + unit_after(text, bold.end()), kind)
    if not answer.values:
        return []
    return values_in_context(answer.values, before, after)


def _last_bold_value(text: str) -> re.Match[str] | None:
    """Find the last text in bold that has a number, and is neither a title nor a circumstance."""
    for bold in reversed(list(_BOLD.finditer(text))):
        content = bold["content"]
        is_title = content.endswith(":") or text.startswith(":", bold.end()) or _NUMBERED_TITLE.match(content)
        if is_title or not NUMBER.search(content):
            continue
        if not is_circumstance(_line_before(text, bold.start())):
            return bold
    return None


def _last_quantity(text: str, kind: AnswerKind) -> tuple[int, int] | None:
    """Return the start and end of a text's last formula or number. A number keeps the expression that it is in."""
    numbers = list(NUMBER.finditer(text))
    formulas = list(_DELIMITED_MATH.finditer(text))
    if kind == "number":
        # In "so 5 is the value of $x$", the formula is not the answer.
        formulas = [formula for formula in formulas if NUMBER.search(formula[0])]
    if formulas and (not numbers or numbers[-1].start() < formulas[-1].end()):
        return formulas[-1].span()
    if not numbers:
        return None

    # The expression reaches back to a word or an equals sign, and on to the next word.
    number = numbers[-1]
    since_last_word = PROSE_WORD.split(_line_before(text, number.start()))[-1]
    math_before = since_last_word.rpartition("=")[2]
    line_after = text[number.end() :].partition("\n")[0][:CONTEXT_CHARACTERS]
    math_after = PROSE_WORD.split(line_after)[0].rstrip()
    if kind == "number" and not _EXPRESSION.search(math_before + number[0] + math_after):
        return number.span()
    return number.start() - len(math_before.lstrip()), number.end() + len(math_after)
