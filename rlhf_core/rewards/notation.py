"""Reading how an answer is written: its decoration, its choice letter, its scale word and its unit."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,3}\b|/[1-9]\d*)?")
#: Words that belong to a formula.
MATH_WORD = r"(?:pi|sqrt|sin|cos|tan|cot|csc|arc(?:sin|cos|tan)|mod|log|ln|exp|inf|infinity)\b"
SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}

#: What changes no value: currency signs, bold, thin spaces, LaTeX's delimiters, and separators of thousands.
_DECORATION = re.compile(
    r"\\?\$|[€£¥₹`]|(?<![\w)])\*\*|\*\*(?![\d(])|(?<!\\)\\[!,;()\[\]]|(?<=\d)(?:\{,\}|\\? )(?=\d{3}\b)|\\displaystyle"
)
_PLAIN_NUMBER = re.compile(
    rf"\+?(?P<number>{NUMBER.pattern})(?: ?\\(?:times|cdot) *10\^\{{(?P<power>[-+]?\d{{1,3}})\}})?"
)
_MIXED_NUMBER = re.compile(r"(?<=\d) (\d+)/(\d+)\b")
_TEXT = re.compile(r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_CHOICE = re.compile(
    r"(?i:(?:option|choice|letter) )?"
    r"(?:[(\[](?P<bracketed>[A-Ja-j])[)\]][.:]?|(?P<letter>[A-Ja-j])(?:\)|[.:] |$)"
    r"|(?P<capital>[A-J])(?:,| [-\u2013\u2014]| (?=\())(?= ?\(?[A-Za-z]{3}))"
    r"[\\~ ]*?(?P<value>(?:\\[a-zA-Z{]|[^\\~ ]).*)?",
    re.DOTALL,
)
_SECOND_CHOICE = re.compile(
    r"^\(?(?:[,/&]|or\b|and\b|maybe\b)|(?<![\w(])\(?[A-J]\)|\b(?:or|maybe) (?:option )?[A-J]\b|^\(?[A-Ja-j]\)?$"
)
#: Plain spellings, each with its LaTeX.
_SPELLINGS = [
    (r"(?<![\\a-zA-Z])(?:sqrt|√) ?(?:\(([^()]*)\)|([\d.]+|[a-z]))", r"\\sqrt{\1\2}"),
    (r"(?<![\\a-zA-Z])pi\b|π", r"\\pi "),
    (r"(?<![\\a-zA-Z])inf(?:inity)?\b|∞", r"\\infty "),
    (r"(?<![\\a-zA-Z])(sin|cos|tan|log|ln|exp)\b", r"\\\1"),
    (r"\*\*", "^"),
    (r"\^\(([^()]*)\)|\^(-?\d+)", r"^{\1\2}"),
    (r"[\u00d7·]|(?<=\d) ?x ?(?=10\^)", r"\\times "),
    (r"(?<=\d)[eE]([-+]?\d{1,3})$", r"\\times 10^{\1}"),
]
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴-⁹]+")
_VULGAR_FRACTION = re.compile(" ?([¼-¾⅐-⅞])")
_SMALL_NUMBERS = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_NUMBER_WORDS = {word: value for value, word in enumerate(_SMALL_NUMBERS.split())}
_NUMBER_WORDS |= {word: 10 * tens for tens, word in enumerate(_TENS.split(), 2)}
_NUMBER_IN_WORDS = re.compile(
    rf"(?ai)(?:^|(?<=^-))({'|'.join(_NUMBER_WORDS)})(?:(?<=ty)[- ]({'|'.join(_SMALL_NUMBERS.split()[1:10])}))?(?= |$)"
)
_MINUS = re.compile(
    rf"(?i)\N{{MINUS SIGN}}|(?:(?<!or )\b(?:negative|minus) |\\text\{{(?:negative|minus) ?\}}[\\ ]{{0,2}})"
    rf"(?=[$*]{{0,3}}(?:\d|\\d?frac|\\sqrt|(?:{'|'.join(_NUMBER_WORDS)})\b))"
)

#: Each unit's spellings. Two answers whose units are both here must have the same one.
_UNITS = (
    *("mm millimeter millimetre", "cm centimeter centimetre", "m meter metre", "km kilometer kilometre"),
    *("in inch inches", "ft foot feet", "yd yard", "mi mile", "ml milliliter millilitre", "l liter litre"),
    *("mg milligram", "g gram", "kg kilogram", "oz ounce", "lb pound", "dollar usd", "cent", "am", "pm"),
    *("s sec second", "min minute", "h hr hour", "day", "week", "month", "yr year", "degree deg", "rad radian"),
    *("celsius", "fahrenheit"),
    *("january", "february", "march", "april", "may", "june", "july", "august"),
    *("september", "october", "november", "december"),
)
_UNIT_NAMES = {spelling: unit.split()[0] for unit in _UNITS for spelling in unit.split()}
_ABBREVIATION = (
    r"(?:[cmk]m|[km]gs?|[kKMGT][bB]|m[lL]|mph|ft|in|oz|lbs?|[ap]\.?m\.?|hrs?|sq|[kM]?Hz|kW|kJ|st|nd|rd|th)(?![a-z])"
)
_UNIT_WORD = rf"(?:(?!{MATH_WORD})(?=[b-df-hj-np-tv-z]*[aeiouA-Z])[^\W\d_]{{3}}|(?:of|to|at|on|an?) [a-z]{{2}})"
#: Where a unit starts, after a value: `\text{ square feet}`, `%`, `^\circ`, ` marbles`, `kg`, or the letter of `5 m`.
_UNIT_START = re.compile(
    r"(?<=[\w})])[\\ ~]{0,4}(?:\\(?:text|textrm|mathrm|mbox)\{(?![eij]\})|\\?%|°|\^\{?\\circ\}?|\\degree)"
    rf"|(?:(?<=[\d}})])|(?<=\\pi))(?:\\? +{_UNIT_WORD}| ?{_ABBREVIATION}|/{_UNIT_WORD})"
    r"|(?<=\d) [mgshLNJWVK](?![a-zA-Z])"
)
_UNIT = re.compile(r"(?:[^\W\d]|[ .,'\u2019&/~-]|\\ |\\cdot|\\times)+")
#: Words that are no unit, since they bound, deny or change the value before them.
_CHANGES_VALUE = re.compile(
    r"\b(?:or|not|least|most|maybe|perhaps|probably|possibly|wrong|incorrect|plus|minus|factorial|(?<=a )half"
    rf"|(?:{'|'.join(SCALES)})(?:ths?)?)\b|^(?:squared|cubed|halves|half$|thirds|fourths|fifths|tenths|third$)"
)
_SCALE = re.compile(rf"({'|'.join(SCALES)})s?\b ?")


@dataclass(frozen=True)
class Quantity:
    """An answer taken apart. "4.5 million dollars" has the value 4.5, the scale 1000000 and the units ("dollar",)."""

    value: str
    scale: int = 1
    #: Its unit, and those that it is divided by. Each is empty if it may be another's synonym, as "marbles" may.
    units: tuple[str, ...] = ("",)


def with_plain_signs(text: str) -> str:
    """Write each minus sign as a hyphen right before its number: "-5" for "negative 5", and "$-5" for "-$5"."""
    return re.sub(r"(?<![\w$])-(\\?\$|\*\*)(?=[\d\\])", r"\1-", _MINUS.sub("-", text))


def bare(text: str) -> str:
    """Remove an answer's decoration and its full stop."""
    text = _MIXED_NUMBER.sub(r"\\frac{\1}{\2}", text.strip())
    text = _DECORATION.sub("", text).strip().rstrip(".")
    return re.sub(r"^([*_]+)(.+)\1$", r"\2", text).strip()


def unwrapped(text: str) -> str:
    """Remove LaTeX's text commands, and keep what they hold."""
    return _TEXT.sub(r"\1", _TEXT.sub(r"\1", text))


def plain(text: str) -> str:
    """Normalise an answer as words: without case, text commands, quotation marks or a leading "the"."""
    words = " ".join(unwrapped(text).replace("\\ ", " ").replace("\\%", "%").casefold().split())
    words = re.sub(r"^[\"'“](.+)[\"'”]$", r"\1", words.rstrip("."))
    return re.sub(r"(?<=[^\W\d]{2})[.!]$", "", words).removeprefix("the ")


def choice_of(text: str) -> tuple[str, str] | None:
    """Split a choice such as "(C) Neptune" into its letter and its value. None unless it is exactly one choice."""
    found = _CHOICE.fullmatch(unwrapped(text).strip())
    if not found:
        return None
    letter = found["bracketed"] or found["letter"] or found["capital"]
    value = (found["value"] or "").strip()
    if _SECOND_CHOICE.search(value):
        return None
    return letter.upper(), value


def in_digits(text: str) -> str:
    """Write a leading number below a hundred in digits, as "24 eggs" for "twenty-four eggs"."""
    return _NUMBER_IN_WORDS.sub(lambda x: str(sum(_NUMBER_WORDS[word.lower()] for word in x.groups() if word)), text)


def _superscript_as_latex(found: re.Match[str]) -> str:
    digits = unicodedata.normalize("NFKC", found[0]).replace("\N{MINUS SIGN}", "-")
    return f"^{{{digits}}}"


def _fraction_as_latex(found: re.Match[str]) -> str:
    top, bottom = unicodedata.normalize("NFKC", found[1]).split("\N{FRACTION SLASH}")
    return f"\\frac{{{top}}}{{{bottom}}}"


def _as_latex(text: str) -> str:
    text = _SUPERSCRIPT.sub(_superscript_as_latex, text)
    text = _VULGAR_FRACTION.sub(_fraction_as_latex, text.replace("√", " √"))
    for spelling, latex in _SPELLINGS:
        text = re.sub(spelling, latex, text)
    return text.strip()


def _unit_words(tail: str) -> str | None:
    """Spell out what follows a value. None if it is more than words and their powers."""
    words = re.sub(r"°|\^\{?\\circ\}?|\\degree", " degree ", tail)
    words = re.sub(r"\\?%|per cent\b", " percent ", words)
    words = re.sub(r"\^\{(-?\d)\}", "", words)
    words = plain(words)
    return words.strip("\\~ ") if _UNIT.fullmatch(words) else None


def _unit_name(words: str) -> str:
    word = words.replace(".", "").strip()
    if temperature := re.fullmatch(r"degrees? ([cf])(?:elsius|ahrenheit)?", word):
        return {"c": "celsius", "f": "fahrenheit"}[temperature[1]]
    if counting := re.match("percent|dozen", word):
        return counting[0]
    return _UNIT_NAMES.get(word) or _UNIT_NAMES.get(word.removesuffix("s"), "")


def quantity_of(text: str) -> Quantity | None:
    """Take a bare answer apart. None if the words after its value change that, as in "5 or more"."""
    text = _as_latex(in_digits(text))
    for start in _UNIT_START.finditer(text):
        value = text[: start.start()].strip()
        words = _unit_words(text[start.start() :])
        is_variable = len(start[0].strip()) == 1 and start[0].strip().isalpha() and exact_value(value) is None
        if words is None or is_variable:
            continue
        scale = 1
        while named := _SCALE.match(words):
            scale *= SCALES[named[1]]
            words = words[named.end() :]
        if _CHANGES_VALUE.search(words):
            return None
        units = re.split("/| per ", words.replace("mph", "mi/h"))
        return Quantity(_as_latex(value), scale, tuple(map(_unit_name, units)))
    return Quantity(text)


def exact_value(text: str) -> Fraction | None:
    """Read a plain number, such as 1,250, 3/4 or 2 \\times 10^{5}. None for any other formula."""
    found = _PLAIN_NUMBER.fullmatch(text)
    if not found:
        return None
    top, _, bottom = found["number"].replace(",", "").partition("/")
    return Fraction(top) / int(bottom or 1) * Fraction(10) ** int(found["power"] or 0)
