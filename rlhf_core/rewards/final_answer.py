"""Finding the final answer in a solution."""

import re

NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d+(?:,\d{3})*(?:\.\d+)?|\.\d+)(?:e[-+]?\d{1,3}\b|/[1-9]\d*)?")
#: What makes a number a part of a larger expression.
EXPRESSION = re.compile(
    r"[\\^{√π²³≤≥≠]| [<>] |\b(?:pi|sin|cos|tan|log|ln)\b|sqrt|\d[a-fh-ln-z]\b|\d [a-fh-ln-z]$"
    r"|\d \d+/\d|[(\[] ?-?[\d.]+, ?-?[\d.]+ ?[)\]]"
)

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*\{| ([^\s${}]+))")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"[\s$,\\()]*(?:(?:text\{)? ?(?:and|or) ?\}?)?[\s$,\\()]*")
_HASHES = re.compile(r"####+\s*(?P<line>.*)")
_HEADING = re.compile(r"[*_]*(?:[^\W\d]|\d+[.):] +\S)")
_MATH_SPAN = re.compile(
    r"\$\$([^$]+)\$\$|(?<!\\)\$((?:\\.|[^$\n\\])+)\$(?!\d)|\\\((.{1,500}?)\\\)|\\\[([\s\S]{1,500}?)\\\]"
)
_PROSE_WORD = re.compile(r"(?:^|(?<=\s))\**(?!pi\b)[^\W\d_]{2,}[.,:;!?*]*(?=\s|$)")
#: How far from a number the expression that it belongs to can reach.
_REACH = 300


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.start()
    return None


def _boxed(text: str) -> tuple[int, str | None]:
    """Where the last box ends, and what it holds. Boxes in a row are one answer of several parts."""
    parts: list[str] = []
    end = 0
    while box := _BOX.search(text, end):
        closing = box.end() - 1 if box[1] else _closing_brace(text, box.end())
        if closing is None:  # the answer was cut off inside it
            return len(text), ""
        between = text[end : box.start()]
        if len(between) > 30 or not _BETWEEN_BOXES.fullmatch(between):
            parts = []
        parts.append(box[1].rstrip(".") if box[1] else text[box.end() : closing])
        end = closing + 1
    return end, ", ".join(dict.fromkeys(parts)) if parts else None


def marked(text: str, skip_headings: bool = True) -> str | None:
    """The answer after `####` or in the last box, whichever comes later. A Markdown heading is no answer."""
    end, boxed = _boxed(text)
    text = text.rstrip()
    for hashes in _HASHES.finditer(text, end):
        is_heading = hashes.end() < len(text) and _HEADING.match(hashes["line"])
        if not (is_heading and (skip_headings or boxed)):
            return hashes["line"]
    return boxed


def unmarked(text: str, wants_number: bool) -> str:
    """The last formula or number of a text that marks no answer. A number keeps the expression that it is in."""
    text = re.sub(r"(?<![\w$])-\$(?=\d)", "-", text)
    numbers, spans = list(NUMBER.finditer(text)), list(_MATH_SPAN.finditer(text))
    if wants_number:  # in "so 5 is the value of $x$", the formula is not the answer
        spans = [span for span in spans if NUMBER.search(span[0])]
    if spans and (not numbers or numbers[-1].start() < spans[-1].end()):
        return next(filter(None, spans[-1].groups()))
    if not numbers:
        return text
    last = numbers[-1]
    before = _PROSE_WORD.split(text[: last.start()].rpartition("\n")[2][-_REACH:])[-1].rpartition("=")[2]
    after = _PROSE_WORD.split(text[last.end() :].partition("\n")[0][:_REACH])[0]
    expression = before + last[0] + after
    return last[0] if wants_number and not EXPRESSION.search(expression) else expression
