"""Finds the places where a text states a score, and tells them from remarks on other numbers.

The patterns come in three lists, from the most reliable to the least: `LABELLED_FORMS`, `WORDED_FORMS` and
`NAMED_FORMS`. `verdicts.py` decides which of the statements in an LLM judge's reply is its verdict.
"""

import json
import re
from dataclasses import dataclass

# The parts from which the forms are built

_NUMBER = r"-?\d{1,9}(?:\.\d{1,9})?"
#: "/", " out of " or " on a scale of 1 to ".
_OUT_OF = r" ?(?:/|\(?out of|\(?on a scale (?:of|from) \d+ ?(?:-|to)) ?"
#: Looks ahead for a number with its scale, such as "7/10".
_HAS_SCALE = rf"(?={_NUMBER}{_OUT_OF}\d)"
_VALUE = (
    rf"(?P<value>{_NUMBER})(?:\]\]|\}})?"  # "7", and the end of "[[7]]" or "\boxed{7}"
    rf"(?:{_OUT_OF}(?P<top>{_NUMBER})\)?)?"  # "/10"
    r"(?: points?| stars?)?"
    r"(?![\w%/?]|[.,]\d"  # It is not part of a longer number, a percentage or a question,
    r"|[ ,(]{0,3}(?:[-+\u2013]|to|or|maybe)(?: maybe)? ?\d)"  # or of a range such as "7-8" or "7 or 8".
)
#: Looks ahead for what may follow a verdict: the end of its clause, or its reasons. "2 errors" has neither.
_CLAUSE_ENDS = (
    r"(?! ?[,(] ?(?:(?:only )?if|had|unless|were"  # not a condition, as in "9, if it had sources"
    r"|(?:but|not)[^.\n]{0,80}\d))"  # and not another score, as in "3, but 9 for facts"
    r"(?= *(?:$|[^\w\s]|(?:because|since|as|overall|due|given|for (?:this|the) (?:answer|response))\b))"
)
_LINE_ENDS = r"(?=[^\w\n]*$)"
_SENTENCE_STARTS = (
    r"(?:^[-#>|{\"' \t]{0,8}(?:\d\. )?"  # the start of a line, perhaps with a bullet or a number
    r"|(?<=[.!?;,] )|(?<=[-\u2013\u2014] ))"  # or the place after punctuation
    r"(?:(?:so|thus|therefore|hence),? )?"
)
_SCORE_NOUN = r"(?P<label>score|rating|grade|verdict)"
#: "my final " or "overall_".
_OVERALL = r"(?:(?:my|the|final|overall|total|revised)[ _]){0,3}"
#: A note after the label, which may give the scale: " (1-10)" or " (strict)".
_SCALE_NOTE = r"(?: ?\((?:[^()\n]{0,20}?(?:out of|to|-|/) ?(?P<scale>\d+)|[^()\n]{1,30})\))?"
#: ":", "=", the bar of a table, or a dash.
_COLON = r"[\"']? ?(?:[:=\uff1a]|\||[-\u2013\u2014] )"
#: What may stand between a label and its number.
_BEFORE_VALUE = (
    r"(?! *\n\s{0,4}\d[.)] \w)"  # The "1." of a list on the next line is not that number.
    r"[\s\"'\[$]{0,6}(?:\\boxed\{)?"
)
#: "it" or "the assistant's response".
_THE_ANSWER = r"(?:it|this|that|(?:this|the|the assistant's) (?:answer|response|reply))"


def _compile_forms(*forms: str) -> list[re.Pattern[str]]:
    return [re.compile(form, re.IGNORECASE | re.MULTILINE) for form in forms]


#: The line that the judge was asked for. If it has no number, as in "Score: N/A", the judge declines to give one.
LABELLED_FORMS = _compile_forms(
    # "Final score (1-10): 7". "Verdict: correct" does not decline.
    rf"{_SENTENCE_STARTS}{_OVERALL}{_SCORE_NOUN}{_SCALE_NOTE}{_COLON}"
    rf"(?:{_BEFORE_VALUE}{_VALUE}{_CLAUSE_ENDS}|(?<!verdict:))",
    # "<score>7</score>"
    rf"<{_SCORE_NOUN}>\s*(?:{_VALUE}\s*</)?",
    # "[[7]]" or "[RESULT] 7"
    rf"(?:{_SENTENCE_STARTS}(?=\[\[)|(?=\[RESULT))(?P<label>\[\[|\[RESULT\] ?){_VALUE}{_CLAUSE_ENDS}",
    # "Score 7"
    rf"{_SENTENCE_STARTS}{_OVERALL}{_SCORE_NOUN}(?: |\n\n?){_VALUE}{_LINE_ENDS}",
)
#: A verdict in a sentence, or a number that stands alone and does not complete the line above it.
WORDED_FORMS = _compile_forms(
    # "I would give this answer a solid 7"
    r"\bI(?:'d|'ll| would| will| must| can only|'m| am)?(?: therefore)? "
    r"(?P<label>(?:giv|rat|scor|grad)(?:e|ing)|(?:assign|award)(?:ing)?|say(?= \S+/))"
    rf"(?: {_THE_ANSWER})?(?: as| at)?(?: an?(?: solid| strong| low)?)?"
    r"(?: (?:final |overall )?(?:score|rating|grade) of)? "
    rf"(?:\[\[)?{_VALUE}{_CLAUSE_ENDS}",
    # "It deserves a score of 7"
    rf"{_SENTENCE_STARTS}{_THE_ANSWER}"
    rf" (?:deserves|earns|gets|receives|merits|is(?= an? \S+/)) an? (?:{_SCORE_NOUN} of )?{_VALUE}{_CLAUSE_ENDS}",
    # "My rating for this answer is 7"
    rf"{_SENTENCE_STARTS}{_OVERALL}{_SCORE_NOUN}(?: for {_THE_ANSWER})? is:? {_BEFORE_VALUE}{_VALUE}{_CLAUSE_ENDS}",
    # "Overall: 7"
    rf"{_SENTENCE_STARTS}(?P<label>overall)[:,] (?:an? )?{_VALUE}{_CLAUSE_ENDS}",
    # "A solid 7/10" as a sentence of its own, but not "7/10, as shown above, is the probability"
    r"(?:\A|(?<=[.!] )|(?<=[.!]\n)|(?<=[.!]\n\n))(?:(?:it is |it's )?an? (?:solid )?)?"
    rf"{_HAS_SCALE}{_VALUE}{_CLAUSE_ENDS}(?!,(?! (?:because|since|but)\b)| as\b)",
    # "It is correct (score: 7)"
    rf"{_SENTENCE_STARTS}{_THE_ANSWER} [^.\n(]{{1,80}}\({_OVERALL}{_SCORE_NOUN}:? {_VALUE}\)",
    # "It is correct but terse, so 7/10"
    rf"{_SENTENCE_STARTS}{_THE_ANSWER} [a-z ,]{{1,80}}, so {_HAS_SCALE}{_VALUE}{_LINE_ENDS}",
    # "7" as the first line
    rf"\A{_VALUE}\.?$",
    # "7" as the last line, after a finished sentence or a paragraph
    rf"(?:(?<=[.!]\n)|(?<=[.!a-z]\n\n)) {{0,4}}{_VALUE}\.?\Z",
    # "\boxed{7}" as the whole text
    rf"\A[$ ]*(?P<label>\\boxed)\{{{_VALUE}[$. ]*\Z",
)
#: A score under a name from the rubric. It counts only if there is no other verdict.
NAMED_FORMS = _compile_forms(
    # "Helpfulness score: 7"
    rf"\b{_SCORE_NOUN}{_SCALE_NOTE}{_COLON}{_BEFORE_VALUE}{_VALUE}{_LINE_ENDS}",
    # "Helpfulness: 7/10"
    rf"^[-# ]{{0,4}}(?P<label>[a-z]{{3,20}}): {_HAS_SCALE}{_VALUE}{_LINE_ENDS}",
)

# Patterns for the text around a statement

#: Words that make a sentence's number hypothetical or a quotation: "With sources, ..." or "It claims ...".
_HYPOTHETICAL = re.compile(
    r"(?i)\b(?:if|had|were|unless|otherwise|(?<!even )with|without|once|says?|said|claims?|writes?|wrote)\b"
)
#: Words that name a number as something other than the verdict.
_OTHER_NUMBER = re.compile(
    r"(?i)\b(?:true|correct|right|expected|actual"  # "Expected score: 9"
    r"|max|maximum|perfect|possible"  # "Maximum score: 10"
    r"|confidence|claimed|its|own|test|exam|average|mean|result|answer(?=:)"  # "Confidence score: 9"
    r"|(?<=')s|probability|fraction|passed|says?|with"  # "The team's score: 3"
    r"|initial|preliminary|provisional|tentative)\b"  # "Preliminary score: 7"
    r"|[\"“]"  # a quotation
)
#: The names of a score for the whole answer. Any other name, such as "Clarity", may be that of one aspect.
_WHOLE_ANSWER_NAME = re.compile(r"(?i)\b(?:helpfulness|quality|overall|final|total)\b")
#: A calculation that is not worked out, so that a number after it may be its result.
_OPEN_CALCULATION = re.compile(
    r"(?i)(?:\d ?[-+*^x\u00d7\u00f7] ?\d[\d.)]*"  # "3+4."
    r"|\blet(?: me|'s| us) (?:compute|calculate|count|solve|work)[^.\n]*)"  # "Let's count the primes."
    r"[.!]?\s*\Z"
    r"|\b(?:is|are|be|equals|gives|makes|get|of|to)\s*\Z"  # "The sum equals"
)
#: A number to which the judge moves its score.
_REVISION = re.compile(
    r"(?i)\b(?:I\b(?! (?:check|comput|calculat|count|test|g[eo]t|f(?:ou|i)nd))"  # "I lower this to 2"
    r"|actually|make (?=it|that)"  # "make that a 4"
    r"|(?:the|my|this) (?:score|rating|grade)|it (?:drop|fall|become|should)"  # "the score drops to 5"
    r"|(?:lower|rais|revis|adjust|downgrad)ing)"  # "lowering it to 2"
    r"[^.!?\n]{0,60}?"  # a few more words of the sentence
    rf"(?:\b(?:to|on|at|an?|it|that|with|say|be|becomes)|(?<=actually),) {_VALUE}{_CLAUSE_ENDS}"
)
#: Words that show that such a number is no revision.
_NOT_A_REVISION = re.compile(
    r"(?i)(?<!\bI )\b(?:would|could|might|if)\b"  # "Sources would raise the score to 8"
    r"|\b(?:correct|true|right) (?!score)\w+ (?:is|should)"  # "I think the correct total should be 9"
)
#: Words with which the judge takes back what it has said, at the start of a sentence.
_SECOND_THOUGHT = re.compile(
    r"(?im)(?:^|(?<=[.!?] ))(?:but )?(?:wait\b|hmm\b|no,|correction:|on (?:second thought|reflection)|scratch that)"
)
#: Nothing but punctuation, or the rest of a closing tag such as "</score>".
_NO_MORE_WORDS = re.compile(r"\W*(?:(?:score|rating|grade|verdict)>)?")

#: The keys under which a JSON object may hold the verdict. The first that it has counts.
_JSON_KEYS = ("final_score", "overall_score", "score", "rating", "grade", "verdict")
#: Only this many of a text's JSON objects are parsed.
_MAX_JSON_OBJECTS = 100


@dataclass(frozen=True)
class ScoreStatement:
    """A place where a text gives a score, or declines to give one."""

    match: re.Match[str]

    @property
    def value(self) -> float | None:
        """The score. None if the statement declines to give one."""
        if self.match["value"] is None:
            return None
        return float(self.match["value"])

    @property
    def label(self) -> str:
        """The word that introduces the score, such as "rating", in lower case. It is empty for a bare number."""
        label = self.match.groupdict().get("label") or ""
        return label.lower()

    @property
    def _text_before(self) -> str:
        start = self.match.start()
        return self.match.string[max(0, start - 200) : start]

    @property
    def sentence_before(self) -> str:
        """The part of its sentence that comes before it."""
        return re.split(r"[.!?] |\n", self._text_before)[-1]

    @property
    def is_hypothetical(self) -> bool:
        """Whether its sentence makes it a supposition or a quotation: "With sources, I would give it 9"."""
        last_clause = re.split(r", (?:so|but|and so|yet) ", self.sentence_before)[-1]
        return bool(_HYPOTHETICAL.search(last_clause))

    @property
    def names_another_number(self) -> bool:
        """Whether it is named as something other than the answer's score: "Maximum score: 10"."""
        since_parenthesis = self.sentence_before.rpartition("(")[2]
        return bool(_OTHER_NUMBER.search(since_parenthesis + self.match[0]))

    @property
    def may_score_one_aspect(self) -> bool:
        """Whether it has the name of one aspect, and the judge goes on: "Clarity: 9/10. But it is wrong"."""
        if self.ends_the_text:
            return False
        return not _WHOLE_ANSWER_NAME.search(self.sentence_before + self.match[0])

    @property
    def may_be_a_result(self) -> bool:
        """Whether it is a bare number that follows a calculation: "Let me compute 3+4. 7"."""
        return not self.label and bool(_OPEN_CALCULATION.search(self._text_before))

    @property
    def is_revised(self) -> bool:
        """Whether the judge goes on to take it back, or to move it to another number."""
        text = self.match.string
        for match in _REVISION.finditer(text, self.match.end()):
            revision = ScoreStatement(match)
            if revision.value == self.value or revision.is_hypothetical:
                continue
            if not _NOT_A_REVISION.search(revision.sentence_before + match[0]):
                return True
        return bool(_SECOND_THOUGHT.search(text, self.match.end()))

    @property
    def ends_the_text(self) -> bool:
        """Whether no words follow it."""
        return bool(_NO_MORE_WORDS.fullmatch(self.match.string, self.match.end()))

    @property
    def is_the_whole_text(self) -> bool:
        """Whether no words come before it or after it."""
        return self.ends_the_text and not re.search(r"\w", self.match.string[: self.match.start()])

    def score_on(self, scale: tuple[float, float]) -> float | None:
        """Return the score, or None if it is outside this scale or is stated on another scale."""
        low, high = scale
        if self.value is None or not low <= self.value <= high:
            return None
        for group in ("top", "scale"):
            stated_top = self.match.groupdict().get(group)
            if stated_top and float(stated_top) != high:
                return None
        return self.value


def find_statements(text: str, forms: list[re.Pattern[str]]) -> list[ScoreStatement]:
    """List the statements of these forms in a text from `as_plain_text`, in the order in which they end."""
    matches: list[re.Match[str]] = []
    for form in forms:
        matches.extend(form.finditer(text))
    # Of two that end at the same place, the one with a number comes last.
    matches.sort(key=lambda match: (match.end(), match["value"] is not None))
    return [ScoreStatement(match) for match in matches]


def as_plain_text(text: str) -> str:
    """Remove Markdown's emphasis, and replace each JSON verdict with "Score: N", without the remarks in its keys."""
    text = re.sub(r"```\w*|[*`\r]|__", "", text)
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_without_contradictions)
    object_starts = [brace.start() for brace in re.finditer(r'\{\s*"', text)]

    pieces = []
    position = 0
    for start in object_starts[:_MAX_JSON_OBJECTS]:
        if start < position:  # it is nested in a verdict that has been replaced
            continue
        try:
            json_object, end = decoder.raw_decode(text, start)
        except (ValueError, RecursionError):
            continue
        score_line = _as_score_line(json_object)
        if score_line:
            pieces.append(text[position:start])
            pieces.append(score_line)
            position = end
    pieces.append(text[position:])

    lines = "\n".join(pieces).strip().splitlines()
    return "\n".join(line.rstrip() for line in lines)


def _as_score_line(json_object: dict[str, object]) -> str | None:
    """Write a JSON verdict as "Score: N". Return None if the object has no key for a score."""
    fields = {name.lower().replace(" ", "_"): value for name, value in json_object.items()}
    for key in _JSON_KEYS:
        if key not in fields:
            continue
        if isinstance(fields[key], int | float | str):
            return f"Score: {fields[key]}"
        return "Score: None"
    return None


def _without_contradictions(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Build a JSON object in which a key that is given two different values holds None."""
    json_object: dict[str, object] = {}
    for key, value in pairs:
        if json_object.get(key, value) == value:
            json_object[key] = value
        else:
            json_object[key] = None
    return json_object
