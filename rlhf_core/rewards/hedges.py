"""Recognises the words with which a solution doubts, denies or takes back a value, or offers a second one."""

import re

#: "maybe" or "could also be".
DOUBT = r"(?:maybe|perhaps|possibly|probably|either|(?:might|may|could)(?: also)? be)"

#: The start of a clause that denies a value: "definitely not 24".
DENIAL = re.compile(r"(?i)[* ]*(?:(?:definitely |certainly )?not|never|isn't|cannot be|can't be)\b[* ]*")
#: The start of a clause that commits to no value.
NO_COMMITMENT = re.compile(
    r"(?i)[<>≤≥] ?\d"  # "> 24"
    rf"|\**(?:{DOUBT}|between|neither"  # "maybe 24"
    r"|at (?:least|most)|up(?:wards of| to)"  # "at least 24"
    r"|(?:no )?(?:more|less|\w+er) than"  # "no greater than 24"
    r"|(?:over|under|above|below|almost|nearly)(?= \S+(?: \w+)?$)"  # "almost 24 eggs"
    r"|unknown|unclear|none|impossible|undefined"
    r"|I (?:do not|don't|cannot|can't)|I(?: am|'m) not)\b"  # "I don't know"
)
#: After an answer in words, this offers another: "Paris. Or maybe Rome."
OTHER_WORDS_AFTER = re.compile(rf"(?i)[\s*.,;]{{1,6}}(?:or|alternatively)\b,? (?:{DOUBT} )?\w")

#: Words just before a value that deny or doubt it.
_HEDGE_BEFORE = re.compile(
    r"(?i)(?:"
    r"(?:(?<!\bor )\bnot|n't|\bcannot|\bnever)(?: be| equal(?: to)?)?"  # "cannot be 24"
    r"|\\neq?|≠"  # "x ≠ 24"
    r"|\b(?:maybe|perhaps|possibly|probably|either)(?: it is| it's)?"  # "maybe it is 24"
    r"|\b(?:it|answer) (?:might|may|could)(?: also)? be"  # "it could be 24"
    r"|\bbetween \S+ and"  # "between 20 and 24"
    r"|(?:not sure|unsure|I doubt|(?:n't|not) (?:think|believe|know|determine|tell|say))"  # "I don't think it is 24"
    r"(?: that| whether| if)?(?: it is| it's)?"
    r")"
    r"(?: the| my)?(?: final| correct)?"  # "maybe the final answer is 24"
    r"[\s$*]*(?:\\[(\[]\s*)?\Z"  # the start of emphasis or of a formula
)
#: Words just after a value that take it back.
_RETRACTION_AFTER = re.compile(
    r"(?i)(?:[\s$*]|\\[)\]]){0,4}"  # the end of emphasis or of a formula
    r"(?:\?"  # "24?"
    r"|(?:is|[.\s]*(?:(?:but|wait|no|hmm|actually)\W+)*(?:that's|that is|this is))"  # "24. Wait, that's wrong"
    r" (?:wrong|incorrect|not (?:the answer|right|correct))"
    r"|[.\s]*(?:(?:but|wait|no|hmm|actually|oops|sorry)\W+)+"  # "24. Oops, I made a mistake"
    r"(?:I (?:made a mistake|was wrong|mis\w+ed)|it should be))"
)

#: Another value just before the answer: the "20 eggs or " of "20 eggs or 24 eggs".
_ALTERNATIVE_BEFORE = re.compile(
    r"(?<!\S)(?P<value>\S*\d[^\s,]*|\(?[A-J]\)?)"  # "20" or "(A)"
    r"(?P<unit> [a-z]+)?"
    r",? \(?or(?: the)?[\s$*]*(?:\\\()?\Z"
)
#: Another value just after the answer: the ". Or maybe it is 24" of "20. Or maybe it is 24".
_ALTERNATIVE_AFTER = re.compile(
    r"(?:[\s$*.,;(]|\\[)\]]){0,8}"  # punctuation
    rf"(?i:or|(?:but |and )?(?:it )?{DOUBT}|alternatively,?)"  # "Or"
    rf"(?i: {DOUBT}| it| is| it's| the answer)* "  # " maybe it is "
    r"(?P<value>\S*\d[^\s,]*|\(?[A-J]\b\)?(?=[.,]|$))"  # "24" or "(B)"
)
#: Another bare value on the next line, as in a list of guesses.
_NEXT_IN_LIST = re.compile(r" *\n(?:[-•*] )?(?P<value>-?[\d.,/]*\d|\(?[A-J]\)?) *(?:\n|\Z)")
_PUNCTUATION_AFTER_NUMBER = re.compile(r"(?<=\d)\)?\.?$")


def values_in_context(values: list[str], before: str, after: str, or_restates: bool = False) -> list[str]:
    r"""Return an answer's values, and any alternatives that the text before or after it offers.

    The list is empty if that text denies or doubts the answer. With `or_restates`, an "or" before the answer offers no
    alternative, and only says the same thing again, as in "3 \cdot 4 or \boxed{12}".
    """
    if _HEDGE_BEFORE.search(before) or _RETRACTION_AFTER.match(after):
        return []

    alternatives = [_ALTERNATIVE_AFTER.match(after), _NEXT_IN_LIST.match(after)]
    earlier = _ALTERNATIVE_BEFORE.search(before)
    if earlier and not or_restates:
        # "120 minutes or 2 hours" is one answer, but "20 eggs or 24 eggs" are two.
        earlier_unit = earlier["unit"] or ""
        if earlier_unit in values[0] + after[:20]:
            alternatives.append(earlier)

    all_values = list(values)
    for alternative in alternatives:
        if alternative:
            all_values.append(_PUNCTUATION_AFTER_NUMBER.sub("", alternative["value"]))
    return all_values
