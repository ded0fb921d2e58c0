"""Finding the places where a solution announces an answer: a box, `####`, `<answer>`, or words such as "Answer:"."""

import re
from dataclasses import dataclass
from typing import Literal

#: No answer is longer, and the patterns would be slow on one that is.
LONGEST_ANSWER = 1000
#: Only this many of each form are looked at, from the end.
_MOST = 50

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*\{| ([^\s${}]+))")
_BRACE = re.compile(r"\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"[\s$,\\()]*(?:(?:text\{|q?quad)? ?(?:and|or)? ?\}?)?[\s$,\\()]*")
_HASHES = re.compile(r"(?<!#)####+\s*")
_HEADING = re.compile(r"[*_]*(?:[^\W\d]|\d+[.):] +\S)")
_ELEMENT = re.compile(r"<(?:answer|final_answer|solution)>|<\|begin_of_(?:box|solution)\|>", re.IGNORECASE)
_ELEMENT_END = re.compile(r"</(?:answer|final_answer|solution)>|<\|end_of_(?:box|solution)\|>", re.IGNORECASE)
#: An element right before another, which makes the two alternatives.
_ELEMENT_BEFORE = re.compile(r"<answer>([^<>]*)</answer>[\s,]*(?:or|and)?\s*\Z", re.IGNORECASE)
_NOUN = r"(?:\banswers?|\b(?:correct|right|best) (?:option|choice))"
#: "Answer:", a JSON key, or a heading that says "Answer" and no more.
LABEL = re.compile(
    rf"(?:{_NOUN}[*_\"}}]{{0,3}} ?[:=\uff1a]|^\**(?:final )?answer\** [-\u2013\u2014] "
    r"|^[#* ]{0,8}(?:final )?answer[* ]{0,3}$|答案[是为:\uff1a]{1,2})(?:[*_}]{1,3}(?=\s))?\s*",
    re.IGNORECASE | re.MULTILINE,
)
_SENTENCE = re.compile(
    rf"{_NOUN}(?: to (?:the|this|your) \w+)?\*{{0,2}}"
    r" (?:is|are|(?:would|should|must|will) be|(?=isn't|cannot be|can't be|(?:might|may|could) be))"
    r"(?:(?<= )|\b)(?:\*{0,2}:)?(?:\*\*(?=\s))?\s*",
    re.IGNORECASE,
)
#: What makes the words after it a remark on an answer, and no announcement.
_REMARK = re.compile(
    r"(?i)\b(?:(?:if|whether|suppose|assume|assuming|check|checking|verify|verifying)(?: that)?(?: the| my| our)?"
    r"(?: final| correct)?|this|that|wrong|incorrect) \Z"
)
_DISPLAY = re.compile(r"\$\$[^$]+\$\$|\\\[.+?\\\]", re.DOTALL)

Form = Literal["box", "element", "hashes", "heading", "label", "sentence"]


@dataclass(frozen=True)
class Announcement:
    form: Form
    #: Where it starts in the solution, and where its content does.
    start: int
    content_start: int
    #: What a box or an element holds, or else the rest of the line.
    content: str
    end: int


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.start()
    return None


def _last_box(text: str) -> list[Announcement]:
    """Find the last box, if there is one. Boxes in a row are one answer of several parts."""
    parts: list[str] = []
    start = end = 0
    while box := _BOX.search(text, end):
        closing = box.end() - 1 if box[1] else _closing_brace(text, box.end())
        if closing is None:  # the answer was cut off inside it
            return [Announcement("box", box.start(), box.start(), "", len(text))]
        between = text[end : box.start()]
        if not parts or len(between) > 30 or not _BETWEEN_BOXES.fullmatch(between):
            parts = []
            start = box.start()
        parts.append(box[1].rstrip(".") if box[1] else text[box.end() : closing])
        end = closing + 1
    return [Announcement("box", start, start, ", ".join(dict.fromkeys(parts)), end)] if parts else []


def _last_element(text: str) -> list[Announcement]:
    openings = list(_ELEMENT.finditer(text))
    if not openings:
        return []
    opening = openings[-1]
    closing = _ELEMENT_END.search(text, opening.end())
    content_end, end = closing.span() if closing else (len(text), len(text))
    content = text[opening.end() : content_end].strip()
    if earlier := _ELEMENT_BEFORE.search(text[max(0, opening.start() - 200) : opening.start()]):
        content = f"{earlier[1].strip()} or {content}" if earlier[1].strip() != content else content
    return [Announcement("element", opening.start(), opening.end(), content, end)]


def _line_after(form: Form, marker: re.Match[str]) -> Announcement:
    rest = marker.string[marker.end() : marker.end() + 2 * LONGEST_ANSWER]
    display = _DISPLAY.match(rest)
    line = display[0] if display else rest.partition("\n")[0]
    end = marker.end() + len(line)
    if form == "hashes" and end < len(marker.string) and _HEADING.match(line):
        form = "heading"
    return Announcement(form, marker.start(), marker.end(), " ".join(line.split("\n")), end)


def announcements(text: str) -> list[Announcement]:
    """List a solution's announcements, the last one first. What stands inside a box or an element is a part of that."""
    enclosing = _last_element(text) + _last_box(text)
    found = list(enclosing)
    markers: dict[Form, re.Pattern[str]] = {"hashes": _HASHES, "label": LABEL, "sentence": _SENTENCE}
    for form, pattern in markers.items():
        for marker in list(pattern.finditer(text))[-_MOST:]:
            if not _REMARK.search(text[max(0, marker.start() - 40) : marker.start()]):
                found.append(_line_after(form, marker))
    outermost = [each for each in found if not any(outer.start < each.start < outer.end for outer in enclosing)]
    return sorted(outermost, key=lambda each: (each.content_start, each.form == "box", each.start), reverse=True)
