"""Takes a written answer apart: its decoration, its choice letter, its number, its scale word and its unit."""

import re
import unicodedata
from dataclasses import dataclass
from fractions import Fraction

# Numbers

NUMBER = re.compile(
    r"(?:(?<![\w)])-)?"  # a minus sign, but not the one in "10-3"
    r"(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)"  # "1,250.5" or ".5"
    r"(?:[eE][-+]?\d{1,3}\b|/[1-9]\d*)?"  # "e-5" or "/4"
)
#: "+3/4" or "2 \times 10^{5}".
_PLAIN_NUMBER = re.compile(
    rf"\+?(?P<number>{NUMBER.pattern})(?: ?\\(?:times|cdot) *10\^\{{(?P<power>[-+]?\d{{1,3}})\}})?"
)
#: The " 1/2" of "3 1/2".
_MIXED_NUMBER = re.compile(r"(?<=\d) (\d+)/(\d+)\b")
#: Words that belong to a formula.
MATH_WORD = r"(?:pi|sqrt|sin|cos|tan|cot|csc|arc(?:sin|cos|tan)|mod|log|ln|exp|inf|infinity)\b"

SCALES = {"hundred": 10**2, "thousand": 10**3, "million": 10**6, "billion": 10**9, "trillion": 10**12}
SCALE_WORDS = "|".join(SCALES)
_SCALE = re.compile(rf"({SCALE_WORDS})s?\b ?")

_WORDS_BELOW_TWENTY = (  # noqa: SIM905 (a list would take twenty lines)
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
).split()
_WORDS_FOR_TENS = ["twenty", "thirty", "forty", "fifty", "sixty", "seventy", "eighty", "ninety"]
_VALUE_OF_WORD = {word: value for value, word in enumerate(_WORDS_BELOW_TWENTY)}
_VALUE_OF_WORD |= {word: 10 * tens for tens, word in enumerate(_WORDS_FOR_TENS, start=2)}
_NUMBER_WORDS = "|".join(_VALUE_OF_WORD)
_DIGIT_WORDS = "|".join(_WORDS_BELOW_TWENTY[1:10])
_LEADING_NUMBER_IN_WORDS = re.compile(
    r"(?ai)(?:^|(?<=^-))"  # at the start, or after a leading minus sign
    rf"({_NUMBER_WORDS})"  # "twenty"
    rf"(?:(?<=ty)[- ]({_DIGIT_WORDS}))?"  # "-four"
    r"(?= |$)"
)

_MINUS = re.compile(
    r"(?i)\N{MINUS SIGN}"
    r"|(?:(?<!or )\b(?:negative|minus) "  # "negative ", but not "plus or minus "
    r"|\\text\{(?:negative|minus) ?\}[\\ ]{0,2})"  # "\text{negative } "
    rf"(?=[$*]{{0,3}}(?:\d|\\d?frac|\\sqrt|(?:{_NUMBER_WORDS})\b))"  # before a number
)
#: The start of "-$5" or "-**5**".
_MINUS_BEFORE_DECORATION = re.compile(r"(?<![\w$])-(\\?\$|\*\*)(?=[\d\\])")

# Decoration and spellings

#: Everything that does not change a value.
_DECORATION = re.compile(
    r"\\?\$|[€£¥₹`]"  # currency signs and backticks
    r"|(?<![\w)])\*\*|\*\*(?![\d(])"  # bold, but not the power in "2**3"
    r"|(?<!\\)\\[!,;()\[\]]"  # LaTeX's thin spaces and delimiters, such as "\," and "\("
    r"|(?<=\d)(?:\{,\}|\\? )(?=\d{3}\b)"  # the separator in "1{,}250" or "1 250"
    r"|\\displaystyle"
)
#: A whole text in emphasis, such as "*Paris*" or "__Paris__".
_EMPHASIS = re.compile(r"^([*_]+)(.+)\1$")
_TEXT_COMMAND = re.compile(r"\\(?:text|textbf|textit|textrm|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
_IN_QUOTES = re.compile(r"^[\"'“](.+)[\"'”]$")
_PUNCTUATION_AFTER_WORD = re.compile(r"(?<=[^\W\d]{2})[.!]$")

#: Plain spellings, each with its replacement in LaTeX.
_LATEX_SPELLINGS = [
    (r"(?<![\\a-zA-Z])(?:sqrt|√) ?(?:\(([^()]*)\)|([\d.]+|[a-z]))", r"\\sqrt{\1\2}"),  # sqrt(2) or √2
    (r"(?<![\\a-zA-Z])pi\b|π", r"\\pi "),
    (r"(?<![\\a-zA-Z])inf(?:inity)?\b|∞", r"\\infty "),
    (r"(?<![\\a-zA-Z])(sin|cos|tan|log|ln|exp)\b", r"\\\1"),
    (r"\*\*", "^"),
    (r"\^\(([^()]*)\)|\^(-?\d+)", r"^{\1\2}"),  # 2^(n+1) or 2^10
    (r"[\u00d7·]|(?<=\d) ?x ?(?=10\^)", r"\\times "),  # 2 x 10^5
    (r"(?<=\d)[eE]([-+]?\d{1,3})$", r"\\times 10^{\1}"),  # 2e5
]
_SUPERSCRIPT = re.compile("[⁻⁰¹²³⁴-⁹]+")
_VULGAR_FRACTION = re.compile(" ?([¼-¾⅐-⅞])")

# Multiple choice

_CHOICE = re.compile(
    r"(?i:(?:option|choice|letter) )?"
    r"(?:[(\[](?P<bracketed>[A-Ja-j])[)\]][.:]?"  # "(C)"
    r"|(?P<letter>[A-Ja-j])(?:\)|[.:] |$)"  # "C)", "C. " or "C" alone
    r"|(?P<capital>[A-J])(?:,| [-\u2013\u2014]| (?=\())(?= ?\(?[A-Za-z]{3}))"  # "C, " or "C - " before a word
    r"[\\~ ]*?(?P<value>(?:\\[a-zA-Z{]|[^\\~ ]).*)?",  # "Neptune"
    re.DOTALL,
)
#: In the text after a choice letter, these offer another choice.
_SECOND_CHOICE = re.compile(
    r"^\(?(?:[,/&]|or\b|and\b|maybe\b)"  # "(A) or ..."
    r"|(?<![\w(])\(?[A-J]\)"  # "(A) Mars (B) Venus"
    r"|\b(?:or|maybe) (?:option )?[A-J]\b"  # "(A) Mars or B"
    r"|^\(?[A-Ja-j]\)?$"  # "(A) B"
)

# Units

#: The spellings of each unit, whose first is its name. If two answers both have a unit from here, it must be the same.
_UNITS = (
    *("mm millimeter millimetre", "cm centimeter centimetre", "m meter metre", "km kilometer kilometre"),
    *("in inch inches", "ft foot feet", "yd yard", "mi mile", "ml milliliter millilitre", "l liter litre"),
    *("mg milligram", "g gram", "kg kilogram", "oz ounce", "lb pound", "dollar usd", "cent", "am", "pm"),
    *("s sec second", "min minute", "h hr hour", "day", "week", "month", "yr year", "degree deg", "rad radian"),
    *("celsius", "fahrenheit"),
    *("january", "february", "march", "april", "may", "june", "july", "august"),
    *("september", "october", "november", "december"),
)
_UNIT_BY_SPELLING = {spelling: unit.split()[0] for unit in _UNITS for spelling in unit.split()}
#: "km", "mph", "p.m." or the "rd" of "3rd".
_UNIT_ABBREVIATION = (
    r"(?:[cmk]m|[km]gs?|[kKMGT][bB]|m[lL]|mph|ft|in|oz|lbs?|[ap]\.?m\.?|hrs?|sq|[kM]?Hz|kW|kJ|st|nd|rd|th)(?![a-z])"
)
_UNIT_WORD = (
    rf"(?:(?!{MATH_WORD})(?=[b-df-hj-np-tv-z]*[aeiouA-Z])[^\W\d_]{{3}}"  # a word with a vowel: "marbles", not "xyz"
    r"|(?:of|to|at|on|an?) [a-z]{2})"  # "of them"
)
#: The place where a unit starts, right after a value.
_UNIT_START = re.compile(
    r"(?<=[\w})])[\\ ~]{0,4}"
    r"(?:\\(?:text|textrm|mathrm|mbox)\{(?![eij]\})"  # "\text{ square feet}", but not the constant "\mathrm{e}"
    r"|\\?%|°|\^\{?\\circ\}?|\\degree)"  # "%" or "^\circ"
    r"|(?:(?<=[\d})])|(?<=\\pi))"
    rf"(?:\\? +{_UNIT_WORD}| ?{_UNIT_ABBREVIATION}|/{_UNIT_WORD})"  # " marbles", "kg" or "/hour"
    r"|(?<=\d) [mgshLNJWVK](?![a-zA-Z])"  # the single letter of "5 m"
)
#: A text with only letters and the signs between them, such as "miles per hour" or "kg \cdot m/s".
_UNIT_TEXT = re.compile(r"(?:[^\W\d]|[ .,'\u2019&/~-]|\\ |\\cdot|\\times)+")
#: Words that are not a unit, because they bound, deny or change the value before them.
_CHANGES_VALUE = re.compile(
    r"\b(?:or|not|least|most|maybe|perhaps|probably|possibly|wrong|incorrect"  # "5 or more"
    r"|plus|minus|factorial|(?<=a )half"  # "5 and a half"
    rf"|(?:{SCALE_WORDS})(?:ths?)?)\b"  # "5 hundredths"
    r"|^(?:squared|cubed|halves|half$|thirds|fourths|fifths|tenths|third$)"  # "2 thirds"
)


@dataclass(frozen=True)
class Quantity:
    """An answer taken apart. "4.5 million dollars" has the value 4.5, the scale 1000000 and the units ("dollar",)."""

    #: The number or formula, in LaTeX.
    value: str
    scale: int = 1
    #: Its unit, and then each unit that it is divided by. An unknown unit such as "marbles" is empty, because it may
    #: be a synonym of any other.
    units: tuple[str, ...] = ("",)


@dataclass(frozen=True)
class LetteredChoice:
    """The answer to a multiple-choice question. "(c) Neptune" has the letter "C" and the value "Neptune"."""

    letter: str
    #: The text after the letter, which may be empty.
    value: str


def normalise_minus_signs(text: str) -> str:
    """Write each minus sign as a hyphen right before its number: "negative 5" becomes "-5", and "-$5" becomes "$-5"."""
    text = _MINUS.sub("-", text)
    return _MINUS_BEFORE_DECORATION.sub(r"\1-", text)


def strip_decoration(text: str) -> str:
    """Remove currency signs, emphasis, LaTeX's delimiters and a final full stop: "**$18**." becomes "18"."""
    # A mixed number is rewritten first, or its space could be taken for a separator of thousands.
    text = _MIXED_NUMBER.sub(r"\\frac{\1}{\2}", text.strip())
    text = _DECORATION.sub("", text).strip().rstrip(".")
    return _EMPHASIS.sub(r"\2", text).strip()


def unwrap_text_commands(text: str) -> str:
    r"""Replace LaTeX's text commands with their content, up to two deep: "\text{ cm}" becomes " cm"."""
    text = _TEXT_COMMAND.sub(r"\1", text)
    return _TEXT_COMMAND.sub(r"\1", text)


def normalise_words(text: str) -> str:
    """Prepare an answer to be compared as words: drop its case, text commands, quotation marks and a leading "the"."""
    text = unwrap_text_commands(text).replace("\\ ", " ").replace("\\%", "%")
    text = " ".join(text.casefold().split())
    text = _IN_QUOTES.sub(r"\1", text.rstrip("."))
    text = _PUNCTUATION_AFTER_WORD.sub("", text)
    return text.removeprefix("the ")


def leading_number_as_digits(text: str) -> str:
    """Write a leading number below a hundred in digits: "twenty-four eggs" becomes "24 eggs"."""

    def digits(number: re.Match[str]) -> str:
        values = [_VALUE_OF_WORD[word.lower()] for word in number.groups() if word]
        return str(sum(values))

    return _LEADING_NUMBER_IN_WORDS.sub(digits, text)


def parse_choice(text: str) -> LetteredChoice | None:
    """Split a choice such as "(C) Neptune" into its letter and its value. None unless it is exactly one choice."""
    choice = _CHOICE.fullmatch(unwrap_text_commands(text).strip())
    if not choice:
        return None
    letter = choice["bracketed"] or choice["letter"] or choice["capital"]
    value = (choice["value"] or "").strip()
    if _SECOND_CHOICE.search(value):
        return None
    return LetteredChoice(letter.upper(), value)


def parse_number(text: str) -> Fraction | None:
    r"""Return the exact value of a plain number, such as 1,250, 3/4 or 2 \times 10^{5}. None for any other formula."""
    number = _PLAIN_NUMBER.fullmatch(text)
    if not number:
        return None
    numerator, _, denominator = number["number"].replace(",", "").partition("/")
    power = int(number["power"] or 0)
    return Fraction(numerator) / int(denominator or 1) * Fraction(10) ** power


def parse_quantity(text: str) -> Quantity | None:
    """Split an undecorated answer into value, scale and units. None if its words change the value: "5 or more"."""
    text = _as_latex(leading_number_as_digits(text))
    for unit_start in _UNIT_START.finditer(text):
        value = text[: unit_start.start()].strip()
        words = _unit_words(text[unit_start.start() :])
        if words is None:
            continue

        # One letter is a unit after a plain number, as in "5 m". After a formula it is a variable, as in "x + 2 m".
        first_word = unit_start[0].strip()
        is_single_letter = len(first_word) == 1 and first_word.isalpha()
        if is_single_letter and parse_number(value) is None:
            continue
        return _quantity_with_words(value, words)
    return Quantity(text)


def _quantity_with_words(value: str, words: str) -> Quantity | None:
    """Read the scale and the units from the words after a value, such as "million dollars per year"."""
    scale = 1
    while scale_word := _SCALE.match(words):
        scale *= SCALES[scale_word[1]]
        words = words[scale_word.end() :]
    if _CHANGES_VALUE.search(words):
        return None

    spelled_units = re.split("/| per ", words.replace("mph", "mi/h"))
    units = tuple(_unit_name(spelling) for spelling in spelled_units)
    return Quantity(_as_latex(value), scale, units)


def _as_latex(text: str) -> str:
    """Rewrite plain and Unicode spellings, such as sqrt(2), π, x² and ½, as LaTeX."""
    text = _SUPERSCRIPT.sub(_superscript_as_latex, text)
    text = _VULGAR_FRACTION.sub(_fraction_as_latex, text.replace("√", " √"))
    for spelling, latex in _LATEX_SPELLINGS:
        text = re.sub(spelling, latex, text)
    return text.strip()


def _superscript_as_latex(superscript: re.Match[str]) -> str:
    digits = unicodedata.normalize("NFKC", superscript[0]).replace("\N{MINUS SIGN}", "-")
    return f"^{{{digits}}}"


def _fraction_as_latex(fraction: re.Match[str]) -> str:
    numerator, denominator = unicodedata.normalize("NFKC", fraction[1]).split("\N{FRACTION SLASH}")
    return f"\\frac{{{numerator}}}{{{denominator}}}"


def _unit_words(after_value: str) -> str | None:
    """Spell out the text after a value as words, without powers. None if it holds more than words and their powers."""
    words = re.sub(r"°|\^\{?\\circ\}?|\\degree", " degree ", after_value)
    words = re.sub(r"\\?%|per cent\b", " percent ", words)
    words = re.sub(r"\^\{(-?\d)\}", "", words)
    words = normalise_words(words)
    if not _UNIT_TEXT.fullmatch(words):
        return None
    return words.strip("\\~ ")


def _unit_name(spelling: str) -> str:
    """Return the name of a unit, such as "ft" for "feet". It is empty for an unknown unit."""
    spelling = spelling.replace(".", "").strip()
    temperature = re.fullmatch(r"degrees? ([cf])(?:elsius|ahrenheit)?", spelling)
    if temperature:
        return "celsius" if temperature[1] == "c" else "fahrenheit"
    for name in ("percent", "dozen"):
        if spelling.startswith(name):
            return name

    if spelling in _UNIT_BY_SPELLING:
        return _UNIT_BY_SPELLING[spelling]
    return _UNIT_BY_SPELLING.get(spelling.removesuffix("s"), "")
