"""Finding the final answer in a solution: the last one that it announces, or else its last formula or number."""

import re
from dataclasses import dataclass, field
from typing import Literal

from .announcements import LABEL, LONGEST_ANSWER, Announcement, announcements
from .notation import MATH_WORD, NUMBER, SCALES, bare, choice_of, in_digits, plain, quantity_of, unwrapped

#: The kind of answer that the question has.
Kind = Literal["number", "formula", "choice", "words"]

#: What makes a number a part of a larger expression.
_EXPRESSION = re.compile(
    r"[\\^{√π²³≤≥≠¼-¾]| [<>] |\b(?:pi|sin|cos|tan|log|ln)\b|sqrt|\d[a-fh-ln-z]\b|\d [a-fh-ln-z]$"
    r"|\d \d+/\d|[(\[] ?-?[\d.]+, ?-?[\d.]+ ?[)\]]|\d ?[-+*\u00d7] ?(?:\*\*)?\d|\d:\d\d|\d, -?\d"
)
_MATH_SPAN = re.compile(
    r"\$\$([^$]+)\$\$|(?<!\\)\$((?:\\.|[^$\n\\])+)\$(?!\d)|\\\((.{1,500}?)\\\)|\\\[([\s\S]{1,500}?)\\\]"
)
_PROSE_WORD = re.compile(
    rf"(?:^|(?<=\s))\**(?!{MATH_WORD})(?:[^\W\d_]{{2,}}|[aAI](?= \w\w))(?:'\w+)?[.,:;!?*]*(?=\s|$)"
)
#: A percent sign, scale words and one more word, which may be a unit.
_TAIL = re.compile(
    rf"(?i)[$*]{{0,2}}(?: ?\\?%|(?: (?:{'|'.join(SCALES)}))*(?: ?(?!(?:or|in|not|plus|minus)\b)[a-z]{{2,}}\b)?)"
)
#: How far from a number the expression that it belongs to can reach, and how much of a solution's end is searched.
_REACH = 300
_ENDING = 5000

_DOUBT = r"(?:maybe|perhaps|possibly|probably|either|(?:might|may|could)(?: also)? be)"
_FILLER = re.compile(
    r"(?i)(?:(?:therefore|thus|then|just|simply|indeed|still|clearly|actually|exactly|about|approximately|equal to)"
    r"\b[,:]? ?|[-•] |[,≈] ?|\\approx ?)*"
)
_DENIAL = re.compile(r"(?i)[* ]*(?:(?:definitely |certainly )?not|never|isn't|cannot be|can't be)\b[* ]*")
#: How a statement begins that commits to no value.
_NO_COMMITMENT = re.compile(
    rf"(?i)[<>≤≥] ?\d|\**(?:{_DOUBT}|between|neither|at (?:least|most)|up(?:wards of| to)"
    r"|(?:no )?(?:more|less|\w+er) than"
    r"|(?:over|under|above|below|almost|nearly)(?= \S+(?: \w+)?$)|unknown|unclear|none|impossible|undefined"
    r"|I (?:do not|don't|cannot|can't)|I(?: am|'m) not)\b"
)
_APPRAISAL = re.compile(r"(?i)(?:correct|right|verified|confirmed|consistent|reasonable|as follows|the same)\b")
_SENTENCE_END = r"(?:[.!](?=[*\"]*(?:\s|$))|。)"
#: Where the reasons for an answer begin.
_REASONS = (
    r"|,? (?:because|since|which)\b|[,;] (?:as|so|not|and not|but not|it|this|that|they|he|she|there)\b| not "
    r"| \((?!or\b|maybe\b|[A-J]\))(?=[^()]*(?:[a-z]{3}|\d ?[-+*/x\u00d7] ?\d)[^()]*\)[.*]*(?:$| [A-Z]))"
    r"| [\u2013\u2014] (?=[a-zA-Z]{2})|\"?, ?\"\w+\":|\" ?\}$"
)
_CLAUSE_END = re.compile(_SENTENCE_END + _REASONS)
#: Among words, the full stop of "St. Louis" ends nothing.
_CLAUSE_END_IN_WORDS = re.compile(rf"(?<!\b[A-Z])(?<!\b[A-Z][rst]){_SENTENCE_END}{_REASONS}")
_OR = re.compile(rf"(?i),? \(?or (?:{_DOUBT} )?")
#: After "to", these words lead to a result or to the other end of a range: "adds 2 to get 5".
_TOWARDS = (
    r"(?:get|make|give|reach|obtain|have|be|become|yield|find|total|leave|end|arrive|equal|produce|form"
    rf"|about|around|over|under|just|\w+ly|almost|{_DOUBT})\b"
)
#: A number after one of these words is a circumstance, as the 2 of "18 dollars in 2 days" is.
#: So are those of a clause that depends on the answer: "18 dollars after buying 3 books and 2 pens".
_CIRCUMSTANCE = re.compile(
    r"(?i)\b(?:in|for|per|after|on|each|every|with|during|across|all)(?: the)? +\Z|^\W*the +\Z"
    rf"|\d\S*(?: [a-z]+){{1,4}} to (?!{_TOWARDS})[a-z]+ +\Z"
    rf"|\d.* (?:after|before|when|while|once|(?:by|from|for) \w+ing|to \w+ (?:the|an?|his|her|their))"
    rf"(?: (?!and\b|but\b|{_DOUBT})[a-z']+)*"
    r"(?: \S*\d\S*(?: [a-z]+){0,3} and)* +\Z"
)
#: How the text after an answer begins if it comments on that answer, and does not work on from it.
_COMMENT = re.compile(
    r"(?i)[\s.*#_>-]*(?:\(|(?:explanation|reason|solution|step.by.step|steps|note|here|why|because)"
    r"|(?:I |to |let me |let's )?(?:check|double.check|verif|confirm|pro(?:of|ve)|hope|know|explain)"
    r"|(?:that|this|it) (?:took(?![^=]*=)|is because|follows|assumes|uses)\b)"
)
#: After a value in bold, more words make a number a circumstance: "**12** ways to seat 4 people".
_BESIDE_BOLD = re.compile(r"\b(?:by|of|at|from|over|within|among|to (?!get|make|give|reach|obtain)\w+)(?: the)? \$?\Z")
_NUMBERED = re.compile(r"(?:Step|Part|Case|Method|Day) \d|\d+\. ")
_BOLD = re.compile(r"(?<![\w)])\*\*(?=\S)([^*\n]{1,200})\*\*(?![\d(])")

#: Words just before a value that deny or doubt it.
_HEDGE_BEFORE = re.compile(
    r"(?i)(?:(?:(?<!\bor )\bnot|n't|\bcannot|\bnever)(?: be| equal(?: to)?)?|\\neq?|≠"
    r"|\b(?:maybe|perhaps|possibly|probably|either)(?: it is| it's)?|\b(?:it|answer) (?:might|may|could)(?: also)? be"
    r"|\bbetween \S+ and"
    r"|(?:not sure|unsure|I doubt|(?:n't|not) (?:think|believe|know|determine|tell|say))"
    r"(?: that| whether| if)?(?: it is| it's)?)"
    r"(?: the| my)?(?: final| correct)?[\s$*]*(?:\\[(\[]\s*)?\Z"
)
#: A value that is offered besides, just before or just after the answer.
_RIVAL_BEFORE = re.compile(
    r"(?<!\S)(?P<value>\S*\d[^\s,]*|\(?[A-J]\)?)(?P<unit> [a-z]+)?,? \(?or(?: the)?[\s$*]*(?:\\\()?\Z"
)
_RIVAL_AFTER = re.compile(
    rf"(?:[\s$*.,;(]|\\[)\]]){{0,8}}(?i:or|(?:but |and )?(?:it )?{_DOUBT}|alternatively,?)"
    rf"(?i: {_DOUBT}| it| is| it's| the answer)* (?P<value>\S*\d[^\s,]*|\(?[A-J]\b\)?(?=[.,]|$))"
)
_OTHER_WORDS = re.compile(rf"(?i)[\s*.,;]{{1,6}}(?:or|alternatively)\b,? (?:{_DOUBT} )?\w")
#: A further bare value on the next line, as in a list of guesses.
_NEXT_IN_LIST = re.compile(r" *\n(?:[-•*] )?(?P<value>-?[\d.,/]*\d|\(?[A-J]\)?) *(?:\n|\Z)")
#: An answer that is named in passing: "42 is the answer", "I choose (C)".
_NAMED_LAST = re.compile(
    r"(?<!\S)(?P<value>\S{1,40}) is (?:the|my) (?:(?:correct|right|final) )?(?:answer|option|choice)\b"
)
_PICKED = re.compile(
    r"\b(?:(?i:I(?:'d|'ll| would| will)? (?:choose|pick|select|go with)|it is|it's) \**(?i:option )?"
    r"|(?i:option|choice) (?=\S+ is (?:correct|right)\b))(?P<value>\(?[A-J]\)?)(?=[.,*]|$| is (?:correct|right)\b)"
)
_RETRACTION = re.compile(
    r"(?i)(?:[\s$*]|\\[)\]]){0,4}(?:\?|(?:is|[.\s]*(?:(?:but|wait|no|hmm|actually)\W+)*(?:that's|that is|this is))"
    r" (?:wrong|incorrect|not (?:the answer|right|correct))"
    r"|[.\s]*(?:(?:but|wait|no|hmm|actually|oops|sorry)\W+)+(?:I (?:made a mistake|was wrong|mis\w+ed)|it should be))"
)


@dataclass
class FinalAnswer:
    """What a solution commits to. It is right if all of its values are, and none of those that it denies."""

    #: Several where it offers a choice, as in "20 or 24" and "1/2 or 0.5". None at all if it gives no answer.
    values: list[str] = field(default_factory=list)
    denied: list[str] = field(default_factory=list)


def _clause(line: str, kind: Kind) -> str:
    """Cut a line down to the answer that it begins with."""
    pattern = _CLAUSE_END_IN_WORDS if kind == "words" else _CLAUSE_END
    line = line.replace("p.m.", "pm").replace("a.m.", "am") if kind != "words" else line
    for end in pattern.finditer(line):
        is_factorial = end[0] == "!" and kind == "formula"
        if end.start() and not is_factorial:
            return line[: end.start()].strip(' "')
    return line.strip(' "')


def _is_circumstance(before: str) -> bool:
    """Whether the number that follows these words only says when, where or how."""
    return bool(_CIRCUMSTANCE.search(before[-_REACH:].replace("*", "").rstrip("\\$") + " "))


def _quantities(clause: str) -> list[str]:
    """List the formulas and numbers among a clause's words, each with its unit, but without mere circumstances."""
    clause = in_digits(bare(clause))
    # Blank LaTeX's groups out, since the words in them are no prose.
    masked = re.sub(r"\{[^{}]*\}", lambda group: "#" * len(group[0]), clause)
    words = [word.span() for word in _PROSE_WORD.finditer(masked)]
    starts = [0, *(end for _, end in words)]
    ends = [*(start for start, _ in words), len(clause)]
    runs = [(start, end) for start, end in zip(starts, ends, strict=True) if re.search(r"\w", clause[start:end])]
    main = [(start, end) for start, end in runs if not _is_circumstance(clause[:start])] or runs
    if len(main) == 1 and main[0] == runs[-1]:
        return [clause[main[0][0] :].strip()]
    quantities = []
    for start, end in main:
        run = clause[start:end].rstrip()
        quantities.append(run.strip(" ,") + _tail(clause, start + len(run)))
    return quantities


def _tail(text: str, position: int) -> str:
    """Take the words that belong to the value that ends at `position`."""
    found = _TAIL.match(text, position)
    if not found or found[0].strip() == "and":
        return ""
    one = quantity_of(bare(f"1{found[0]}"))
    return found[0] if one is None or one.value == "1" else ""


def _values(clause: str, kind: Kind) -> list[str]:
    """Read the values that a clause offers."""
    if kind == "choice" and not choice_of(bare(clause)) and (picked := _PICKED.search(clause)):
        return [clause[picked.start("value") :]]
    if kind in ("choice", "words") or choice_of(bare(clause)):
        return [clause]
    if kind == "formula":
        return [", ".join(_quantities(clause))]
    alternatives = _OR.split(clause)
    if _PROSE_WORD.match(clause) and clause.count("=") == 1:  # "She has half of 10, or 10/2 = 5"
        alternatives = _OR.split(clause.partition("=")[2])
    # "9 + 6 = 15" offers 15.
    parts = [re.split(r"(?<![<>!])=", part)[-1] for part in alternatives]
    return [", ".join(_quantities(part)) for part in parts]


def _in_context(values: list[str], before: str, after: str, may_convert: bool = False) -> list[str]:
    """Add the rivals on either side of an answer. No value is left if the words around it deny or doubt it.

    With `may_convert`, an "or" before it restates a result, as in "3 \\cdot 4 or \\boxed{12}".
    """
    if _HEDGE_BEFORE.search(before) or _RETRACTION.match(after):
        return []
    rivals = [_RIVAL_AFTER.match(after), _NEXT_IN_LIST.match(after)]
    earlier = _RIVAL_BEFORE.search(before)
    # "120 minutes or 2 hours" is one answer, and "20 eggs or 24 eggs" are two.
    if earlier and not may_convert and (earlier["unit"] or "") in values[0] + after[:20]:
        rivals.append(earlier)
    return values + [re.sub(r"(?<=\d)\)?\.?$", "", rival["value"]) for rival in rivals if rival]


def _after_the_sentence(text: str) -> str:
    """Drop the rest of the sentence that a text begins in."""
    end = re.search(rf"{_SENTENCE_END}|\n", text)
    return text[end.end() :] if end else ""


def _is_no_answer(announced: Announcement, clause: str, before: str, after: str, kind: Kind) -> bool:
    """Whether the words after "Answer:" or "the answer is" are a remark, or the start of the working."""
    if kind == "words":
        return announced.form == "sentence" and bool(_APPRAISAL.match(clause))
    if kind == "choice":
        return bool(_APPRAISAL.match(clause)) or not re.search(r"\b[A-J]\b|^\W*[a-j]\W*$|\d", clause)
    if _NO_COMMITMENT.match(clause):
        return False
    if re.fullmatch(r"[A-Z][a-z]+(?: [A-Z][a-z]+)+", announced.content):  # a name, so a wrong answer
        return False
    words = in_digits(bare(clause))
    begins_with_prose = bool(_PROSE_WORD.match(words))
    count = len(_quantities(clause))
    if not count or (kind == "number" and not re.search(r"\d", words)):
        return True
    if announced.form == "sentence":
        return begins_with_prose
    if re.match(r"\**(?:1[.)]|Step 1)\W+\w", announced.content) and re.search(r"\n\W*(?:Step )?2", after):
        return True
    # A sentence or a calculation is the first step of the working if more numbers follow, and no working came before.
    is_a_story = count > 1 and len(_PROSE_WORD.findall(words)) > 2
    is_a_step = begins_with_prose or is_a_story or bool(re.search(r"\d[^=]*=", words))
    later = _after_the_sentence(after)
    is_explained = _COMMENT.match(later if NUMBER.search(later) else after)
    concludes = "=" in before or before.lower().endswith("final ") or is_explained
    return is_a_step and not concludes and bool(NUMBER.search(after))


def _stated(announced: Announcement, text: str, kind: Kind) -> FinalAnswer | None:
    """Read an announcement that has no end mark. None if it turns out to announce nothing."""
    line = _FILLER.sub("", announced.content, count=1)
    if line.count("}") > line.count("{"):  # the end of a JSON object
        line = line.rstrip(" }")
    clause = _clause(line, kind)
    after = text[announced.content_start :][: 2 * LONGEST_ANSWER].partition(clause)[2] if clause else ""
    if denial := _DENIAL.match(clause):
        denied = re.split(r"[,;] | but ", clause[denial.end() :])[0]
        return FinalAnswer(denied=_values(denied, kind))
    before = text[max(0, announced.start - _REACH) : announced.start]
    if announced.form in ("label", "sentence") and _is_no_answer(announced, clause, before, after, kind):
        return None
    is_hedged = _OTHER_WORDS.match(after) if kind == "words" else _NO_COMMITMENT.match(clause)
    if is_hedged:
        return FinalAnswer()
    return FinalAnswer(_in_context(_values(clause, kind), before, after))


def _boxed(box: Announcement, text: str, kind: Kind) -> FinalAnswer:
    """Read a box, and the words around it."""
    content = box.content
    if LABEL.search(unwrapped(content)[:40]):
        content = LABEL.split(unwrapped(content))[-1]
    if kind == "number" and re.match(r"[A-Za-z]{2,} ", unwrapped(content)):
        return _short_answer(unwrapped(content), kind)
    before = text[max(0, box.start - _REACH) : box.start]
    offers_a_choice = re.search(r"(?i)\b(?:answer\W*(?:is|:)|either)\W*\S+ or\W*\Z|boxed\S+ \w+,? or\W*\Z", before)
    return FinalAnswer(_in_context([content], before, text[box.end : box.end + _REACH], not offers_a_choice))


def _short_answer(line: str, kind: Kind) -> FinalAnswer:
    """Read a line that is nothing but an answer."""
    return _stated(Announcement("hashes", 0, 0, line, len(line)), line, kind) or FinalAnswer()


def _last_quantity(text: str, kind: Kind) -> tuple[int, int] | None:
    """Find a text's last formula or number. A number keeps the expression that it is in, and its unit."""
    numbers = list(NUMBER.finditer(text))
    spans = list(_MATH_SPAN.finditer(text))
    if kind == "number":  # in "so 5 is the value of $x$", the formula is not the answer
        spans = [span for span in spans if NUMBER.search(span[0])]
    if spans and (not numbers or numbers[-1].start() < spans[-1].end()):
        return spans[-1].span()
    if not numbers:
        return None
    last = numbers[-1]
    before = _PROSE_WORD.split(text[: last.start()].rpartition("\n")[2][-_REACH:])[-1].rpartition("=")[2]
    after = _PROSE_WORD.split(text[last.end() :].partition("\n")[0][:_REACH])[0].rstrip()
    if kind == "number" and not _EXPRESSION.search(before + last[0] + after):
        return last.span()
    return last.start() - len(before.lstrip()), last.end() + len(after)


def _stressed(text: str, kind: Kind) -> FinalAnswer | None:
    """Read the last value in bold, if the numbers after it are mere circumstances or stand in a comment."""
    for bold in reversed(list(_BOLD.finditer(text))):
        before = text[: bold.start()].rpartition("\n")[2][-_REACH:]
        is_heading = bold[1].endswith(":") or text.startswith(":", bold.end()) or _NUMBERED.match(bold[1])
        if is_heading or not NUMBER.search(bold[1]) or _is_circumstance(before):
            continue
        after = text[bold.end() :]
        if re.search(r"\S ?[-+/^<>\u00d7] ?\Z", before) or re.match(r"[\w^]|\\[a-z]| ?[+/\u00d7]", after):
            return None  # only a part of a formula is in bold
        rest = re.split(rf"{_SENTENCE_END}|\n| (?=\()", after, maxsplit=1)[0]
        leads = (bold[1] + rest[: number.start()] for number in NUMBER.finditer(rest))
        if not all(_is_circumstance(lead) or _BESIDE_BOLD.search(lead) for lead in leads):
            return None
        if NUMBER.search(after, len(rest)) and not _COMMENT.match(after, len(rest)):
            return None
        values = _short_answer(bold[1] + _tail(text, bold.end()), kind).values
        return FinalAnswer(_in_context(values, before, after) if values else [])
    return None


def _unannounced(text: str, kind: Kind) -> FinalAnswer:
    """Read a solution that announces no answer."""
    text = text[-_ENDING:]
    if kind in ("number", "formula") and (stressed := _stressed(text, kind)):
        return stressed
    last_line = text.rpartition("\n")[2]
    named = [*_NAMED_LAST.finditer(last_line), *(_PICKED.finditer(last_line) if kind == "choice" else ())]
    if named and (kind == "choice" or NUMBER.fullmatch(bare(named[-1]["value"]))):
        last = named[-1]
        if not _EXPRESSION.search(last_line[: last.end()]):
            return FinalAnswer(_in_context([last["value"]], last_line[: last.start()], last_line[last.end() :]))
    if kind == "choice":
        lines = [line for line in text.splitlines() if len(line) < LONGEST_ANSWER and choice_of(bare(line))]
        return FinalAnswer(lines)
    span = None if kind == "words" else _last_quantity(text, kind)
    if span is None:
        return FinalAnswer([text])
    start, end = span
    tail = _tail(text, end)
    before = text[max(0, start - _REACH) : start]
    return FinalAnswer(_in_context([text[start:end] + tail], before, text[end:]))


def _read(announced: Announcement, text: str, kind: Kind) -> FinalAnswer | None:
    """Read an announcement of any form. None if it turns out to announce nothing."""
    if announced.form == "box":
        return _boxed(announced, text, kind)
    if announced.form != "element":
        return _stated(announced, text, kind)
    content = announced.content
    is_short = len(content) < _REACH and len(re.split(r"\n|\. [A-Z]", content)) == 1
    return _short_answer(content, kind) if is_short and not announcements(content) else final_answer(content, kind)


def final_answer(text: str, kind: Kind, wanted: str = "") -> FinalAnswer:
    """Find the answer that a solution commits to. `text` holds no thoughts.

    An announcement that spells out `wanted` is taken whole, though it may read as a hedge: "not enough information".
    """
    found = announcements(text)
    # A line such as "#### Paris" is taken for a Markdown heading, unless nothing else gives the words that are wanted.
    headings = [each for each in found if each.form == "heading" and kind in ("choice", "words")]
    denied: list[str] = []
    for announced in [each for each in found if each.form != "heading"] + headings[-1:]:
        if wanted and announced.form != "box" and plain(bare(announced.content)) == plain(wanted):
            before = text[max(0, announced.start - _REACH) : announced.start]
            return FinalAnswer(_in_context([wanted], before, text[announced.end :]), denied)
        answer = _read(announced, text, kind)
        if answer and (answer.values or not answer.denied):
            return FinalAnswer(answer.values, denied + answer.denied)
        if answer:
            denied += answer.denied
    return FinalAnswer(_unannounced(text, kind).values, denied)


def reference_answer(text: str) -> str:
    """Take the answer out of a row's `answer` field, which may be a whole solution."""
    found = announcements(text.strip())
    for forms in [("box", "hashes"), ("label", "sentence"), ("heading",)]:
        for announced in found:
            if announced.form == "element":
                return reference_answer(announced.content)
            if announced.form in forms:
                is_worded = announced.form in ("label", "sentence")
                return _clause(announced.content, "words") if is_worded else announced.content
    return text
