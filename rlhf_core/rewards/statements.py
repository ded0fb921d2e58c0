"""Finding where a text gives a score as its verdict, and not as a remark on some other number."""

import json
import re
from dataclasses import dataclass

_NUMBER = r"-?\d{1,9}(?:\.\d{1,9})?"
_OUT_OF = r" ?(?:/|\(?out of|\(?on a scale (?:of|from) \d+ ?(?:-|to)) ?"
#: A number, perhaps with the top of its scale. It is no part of a longer number, nor of a range.
_VALUE = (
    rf"(?P<value>{_NUMBER})(?:\]\]|\}})?(?:{_OUT_OF}(?P<top>{_NUMBER})\)?)?(?: points?| stars?)?"
    r"(?![\w%/?]|[.,]\d|[ ,(]{0,3}(?:[-+\u2013]|to|or|maybe)(?: maybe)? ?\d)"
)
#: What may follow a verdict: the end of its clause, or its reasons. "2 errors" and "9 if it had sources" are none.
_CLAUSE_ENDS = (
    r"(?! ?[,(] ?(?:(?:only )?if|had|unless|were|(?:but|not)[^.\n]{0,80}\d))"
    r"(?= *(?:$|[^\w\s]|(?:because|since|as|overall|due|given|for (?:this|the) (?:answer|response))\b))"
)
_LINE_ENDS = r"(?=[^\w\n]*$)"
_SENTENCE_STARTS = (
    r"(?:^[-#>|{\"' \t]{0,8}(?:\d\. )?|(?<=[.!?;,] )|(?<=[-\u2013\u2014] ))(?:(?:so|thus|therefore|hence),? )?"
)
_NOUN = r"(?P<label>score|rating|grade|verdict)"
_OVERALL = r"(?:(?:my|the|final|overall|total|revised)[ _]){0,3}"
_SCALE = r"(?: ?\((?:[^()\n]{0,20}?(?:out of|to|-|/) ?(?P<scale>\d+)|[^()\n]{1,30})\))?"
_COLON = r"[\"']? ?(?:[:=\uff1a]|\||[-\u2013\u2014] )"
#: What may stand between a label and its number. The "1." of a list on the next line is not that number.
_OPENERS = r"(?! *\n\s{0,4}\d[.)] \w)[\s\"'\[$]{0,6}(?:\\boxed\{)?"
_THE_ANSWER = r"(?:it|this|that|(?:this|the|the assistant's) (?:answer|response|reply))"


def _compiled(*forms: str) -> list[re.Pattern[str]]:
    return [re.compile(form, re.IGNORECASE | re.MULTILINE) for form in forms]


#: The line that the judge was asked for. With anything but a number, as in "Score: N/A", it declines to give one.
LABELLED = _compiled(
    rf"{_SENTENCE_STARTS}{_OVERALL}{_NOUN}{_SCALE}{_COLON}(?:{_OPENERS}{_VALUE}{_CLAUSE_ENDS}|(?<!verdict:))",
    rf"<{_NOUN}>\s*(?:{_VALUE}\s*</)?",
    rf"(?:{_SENTENCE_STARTS}(?=\[\[)|(?=\[RESULT))(?P<label>\[\[|\[RESULT\] ?){_VALUE}{_CLAUSE_ENDS}",
    rf"{_SENTENCE_STARTS}{_OVERALL}{_NOUN}(?: |\n\n?){_VALUE}{_LINE_ENDS}",
)
#: A verdict in a sentence, or a number that stands alone and does not complete the line above it.
WORDED = _compiled(
    r"\bI(?:'d|'ll| would| will| must| can only|'m| am)?(?: therefore)? "
    r"(?P<label>(?:giv|rat|scor|grad)(?:e|ing)|(?:assign|award)(?:ing)?|say(?= \S+/))"
    rf"(?: {_THE_ANSWER})?(?: as| at)?(?: an?(?: solid| strong| low)?)?"
    r"(?: (?:final |overall )?(?:score|rating|grade) of)? "
    rf"(?:\[\[)?{_VALUE}{_CLAUSE_ENDS}",
    rf"{_SENTENCE_STARTS}{_THE_ANSWER}"
    rf" (?:deserves|earns|gets|receives|merits|is(?= an? \S+/)) an? (?:{_NOUN} of )?{_VALUE}{_CLAUSE_ENDS}",
    rf"{_SENTENCE_STARTS}{_OVERALL}{_NOUN}(?: for {_THE_ANSWER})? is:? {_OPENERS}{_VALUE}{_CLAUSE_ENDS}",
    rf"{_SENTENCE_STARTS}(?P<label>overall)[:,] (?:an? )?{_VALUE}{_CLAUSE_ENDS}",
    rf"(?:\A|(?<=[.!] )|(?<=[.!]\n)|(?<=[.!]\n\n))(?:(?:it is |it's )?an? (?:solid )?)?"
    rf"(?={_NUMBER}{_OUT_OF}\d)"
    rf"{_VALUE}{_CLAUSE_ENDS}(?!,(?! (?:because|since|but)\b)| as\b)",
    rf"{_SENTENCE_STARTS}{_THE_ANSWER} [^.\n(]{{1,80}}\({_OVERALL}{_NOUN}:? {_VALUE}\)",
    rf"{_SENTENCE_STARTS}{_THE_ANSWER} [a-z ,]{{1,80}}, so (?={_NUMBER}{_OUT_OF}\d){_VALUE}{_LINE_ENDS}",
    rf"\A{_VALUE}\.?$",
    rf"(?:(?<=[.!]\n)|(?<=[.!a-z]\n\n)) {{0,4}}{_VALUE}\.?\Z",
    rf"\A[$ ]*(?P<label>\\boxed)\{{{_VALUE}[$. ]*\Z",
)
#: A score under a name of the rubric's, as in "Helpfulness score: 7". It counts where there is no other verdict.
NAMED = _compiled(
    rf"\b{_NOUN}{_SCALE}{_COLON}{_OPENERS}{_VALUE}{_LINE_ENDS}",
    rf"^[-# ]{{0,4}}(?P<label>[a-z]{{3,20}}): (?={_NUMBER}{_OUT_OF}\d){_VALUE}{_LINE_ENDS}",
)
#: Words that make a sentence's number a supposition, or somebody else's.
_SUPPOSITION = re.compile(
    r"(?i)\b(?:if|had|were|unless|otherwise|(?<!even )with|without|once|says?|said|claims?|writes?|wrote)\b"
)
_OTHER_NUMBER = re.compile(
    r"(?i)\b(?:true|correct|right|expected|actual|max|maximum|perfect|possible|confidence|claimed|its|own|test|exam"
    r"|average|mean|result|answer(?=:)|(?<=')s|probability|fraction|passed|says?|with"
    r"|initial|preliminary|provisional|tentative)\b|[\"“]"
)
#: The names of a score for the whole answer. "Clarity" may be that of one part.
_WHOLE = re.compile(r"(?i)\b(?:helpfulness|quality|overall|final|total)\b")
#: A calculation that is set and not worked out, so that a number after it may be its result.
_OPEN_CALCULATION = re.compile(
    r"(?i)(?:\d ?[-+*^x\u00d7\u00f7] ?\d[\d.)]*|\blet(?: me|'s| us) (?:compute|calculate|count|solve|work)[^.\n]*)"
    r"[.!]?\s*\Z|\b(?:is|are|be|equals|gives|makes|get|of|to)\s*\Z"
)
#: A number that the judge moves its score to: "so I lower this to 2", "make that a 4", "the score drops to 5".
_REVISION = re.compile(
    r"(?i)\b(?:I\b(?! (?:check|comput|calculat|count|test|g[eo]t|f(?:ou|i)nd))|actually|make (?=it|that)"
    r"|(?:the|my|this) (?:score|rating|grade)|it (?:drop|fall|become|should)|(?:lower|rais|revis|adjust|downgrad)ing)"
    rf"[^.!?\n]{{0,60}}?(?:\b(?:to|on|at|an?|it|that|with|say|be|becomes)|(?<=actually),) {_VALUE}{_CLAUSE_ENDS}"
)
#: Words with which the judge takes back what it has said.
_SECOND_THOUGHT = re.compile(
    r"(?im)(?:^|(?<=[.!?] ))(?:but )?(?:wait\b|hmm\b|no,|correction:|on (?:second thought|reflection)|scratch that)"
)
#: Words that make a number what the score would be for another answer, or the task's result.
_NO_REVISION = re.compile(
    r"(?i)(?<!\bI )\b(?:would|could|might|if)\b|\b(?:correct|true|right) (?!score)\w+ (?:is|should)"
)
_JSON_KEYS = ("final_score", "overall_score", "score", "rating", "grade", "verdict")
#: Only this many of a text's JSON objects are tried.
_MOST_OBJECTS = 100


@dataclass(frozen=True)
class Statement:
    """A place where a text gives a verdict, or declines to."""

    match: re.Match[str]

    @property
    def value(self) -> float | None:
        return None if self.match["value"] is None else float(self.match["value"])

    @property
    def wording(self) -> tuple[str, float | None]:
        return (self.match.groupdict().get("label") or "").lower(), self.value

    @property
    def lead(self) -> str:
        """The words of its sentence that come before it."""
        start = self.match.start()
        return re.split(r"[.!?] |\n", self.match.string[max(0, start - 200) : start])[-1]

    @property
    def is_supposed(self) -> bool:
        """Whether its sentence makes it a supposition or a quotation: "With sources, I would give it 9"."""
        last_clause = re.split(r", (?:so|but|and so|yet) ", self.lead)[-1]
        return bool(_SUPPOSITION.search(last_clause))

    @property
    def names_another_number(self) -> bool:
        """Whether it is named as something other than the answer's score: "Maximum score: 10"."""
        return bool(_OTHER_NUMBER.search(self.lead.rpartition("(")[2] + self.match[0]))

    @property
    def may_score_a_part(self) -> bool:
        """Whether it has the name of one aspect, and the judge goes on to others: "Clarity: 9/10. But it is wrong"."""
        return not self.ends_the_text and not _WHOLE.search(self.lead + self.match[0])

    @property
    def may_be_a_result(self) -> bool:
        """Whether it is a bare number that follows a calculation: "Let me compute 3+4. 7"."""
        start = self.match.start()
        return not self.wording[0] and bool(_OPEN_CALCULATION.search(self.match.string[max(0, start - 200) : start]))

    @property
    def is_revised(self) -> bool:
        """Whether the judge goes on to take it back, or to move it to another number."""
        for found in _REVISION.finditer(self.match.string, self.match.end()):
            later = Statement(found)
            if later.value != self.value and not later.is_supposed and not _NO_REVISION.search(later.lead + found[0]):
                return True
        return bool(_SECOND_THOUGHT.search(self.match.string, self.match.end()))

    @property
    def ends_the_text(self) -> bool:
        return (
            re.fullmatch(r"\W*(?:(?:score|rating|grade|verdict)>)?", self.match.string[self.match.end() :]) is not None
        )

    @property
    def is_the_whole_text(self) -> bool:
        return self.ends_the_text and not re.search(r"\w", self.match.string[: self.match.start()])

    def score_on(self, scale: tuple[float, float]) -> float | None:
        """Return the value, unless it is off the scale or on another one."""
        low, high = scale
        tops = [self.match.groupdict().get(name) for name in ("top", "scale")]
        if self.value is None or any(top and float(top) != high for top in tops):
            return None
        return self.value if low <= self.value <= high else None


def _without_contradictions(pairs: list[tuple[str, object]]) -> dict[str, object]:
    """Build a JSON object in which a key that is given two values has None."""
    document: dict[str, object] = {}
    for key, value in pairs:
        document[key] = value if document.get(key, value) == value else None
    return document


def as_plain_text(text: str) -> str:
    """Remove Markdown's emphasis, and write each JSON verdict as "Score: N", without the remarks in its other keys."""
    text = re.sub(r"```\w*|[*`\r]|__", "", text)
    decoder = json.JSONDecoder(strict=False, object_pairs_hook=_without_contradictions)
    pieces = []
    position = 0
    for brace in list(re.finditer(r'\{\s*"', text))[:_MOST_OBJECTS]:
        if brace.start() < position:
            continue
        try:
            document, end = decoder.raw_decode(text, brace.start())
        except (ValueError, RecursionError):
            continue
        fields = {name.lower().replace(" ", "_"): value for name, value in document.items()}
        if key := next((key for key in _JSON_KEYS if key in fields), None):
            value = fields[key] if isinstance(fields[key], int | float | str) else None
            pieces += [text[position : brace.start()], f"Score: {value}"]
            position = end
    lines = "\n".join([*pieces, text[position:]]).strip().splitlines()
    return "\n".join(line.rstrip() for line in lines)


def statements(text: str, forms: list[re.Pattern[str]]) -> list[Statement]:
    """List a plain text's statements of these forms, in their order."""
    matches = [match for form in forms for match in form.finditer(text)]
    return [Statement(match) for match in sorted(matches, key=lambda match: (match.end(), match["value"] is not None))]
