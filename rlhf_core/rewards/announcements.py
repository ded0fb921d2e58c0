"""Finds the places where a solution announces an answer: a box, `####`, `<answer>`, or words such as "Answer:"."""

import re
from dataclasses import dataclass
from typing import Literal

#: No answer has more characters than this. The patterns would be slow on one that had.
LONGEST_ANSWER = 1000
#: Only the last this many announcements of each form are read.
_MAX_PER_FORM = 50

#: "\boxed{", or "\boxed 5" with no braces.
_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?:\s*\{| (?P<bare_content>[^\s${}]+))")
#: A brace, or an escaped character, which may be a brace that does not count.
_BRACE = re.compile(r"\\.|[{}]")
#: What may separate the boxes of one list: ", ", "$ and $" or "\text{ or }".
_BETWEEN_BOXES = re.compile(r"[\s$,\\()]*(?:(?:text\{|q?quad)? ?(?:and|or)? ?\}?)?[\s$,\\()]*")

_ELEMENT_START = re.compile(r"<(?:answer|final_answer|solution)>|<\|begin_of_(?:box|solution)\|>", re.IGNORECASE)
_ELEMENT_END = re.compile(r"</(?:answer|final_answer|solution)>|<\|end_of_(?:box|solution)\|>", re.IGNORECASE)
#: An element right before another one, which makes the two alternatives: "<answer>20</answer> or ".
_ELEMENT_BEFORE = re.compile(r"<answer>(?P<content>[^<>]*)</answer>[\s,]*(?:or|and)?\s*\Z", re.IGNORECASE)

_HASHES = re.compile(r"(?<!#)####+\s*")
#: After hashes, a word or a numbered title starts a Markdown heading: "#### Step 1" or "#### 2. Add them".
_HEADING_TEXT = re.compile(r"[*_]*(?:[^\W\d]|\d+[.):] +\S)")

#: "answer" or "correct option".
_ANSWER_NOUN = r"(?:\banswers?|\b(?:correct|right|best) (?:option|choice))"
ANSWER_LABEL = re.compile(
    r"(?:"
    rf"{_ANSWER_NOUN}[*_\"}}]{{0,3}} ?[:=\uff1a]"  # "Answer:", or the JSON key "answer":
    r"|^\**(?:final )?answer\** [-\u2013\u2014] "  # "Answer - "
    r"|^[#* ]{0,8}(?:final )?answer[* ]{0,3}$"  # "### Final Answer", on a line of its own
    r"|答案[是为:\uff1a]{1,2}"  # "The answer is", in Chinese
    r")"
    r"(?:[*_}]{1,3}(?=\s))?\s*",  # the end of any emphasis
    re.IGNORECASE | re.MULTILINE,
)
_ANSWER_SENTENCE = re.compile(
    rf"{_ANSWER_NOUN}(?: to (?:the|this|your) \w+)?\*{{0,2}}"  # "answer to the question"
    r" (?:is|are|(?:would|should|must|will) be"  # " is"
    r"|(?=isn't|cannot be|can't be|(?:might|may|could) be))"  # a denial or a doubt, which is left in the content
    r"(?:(?<= )|\b)(?:\*{0,2}:)?(?:\*\*(?=\s))?\s*",  # a colon, and the end of any emphasis
    re.IGNORECASE,
)
#: After these words, "answer" starts a remark and not an announcement.
_REMARK_BEFORE = re.compile(
    r"(?i)\b(?:"
    r"(?:if|whether|suppose|assume|assuming|check|checking|verify|verifying)"  # "check that the final answer is"
    r"(?: that)?(?: the| my| our)?(?: final| correct)?"
    r"|this|that|wrong|incorrect"  # "this answer is"
    r") \Z"
)
#: A displayed formula, which may take several lines: "$$ ... $$" or "\[ ... \]".
_DISPLAY_MATH = re.compile(r"\$\$[^$]+\$\$|\\\[.+?\\\]", re.DOTALL)

#: For example: "\boxed{5}", "<answer>5</answer>", "#### 5", "#### Paris", "Answer: 5" and "The answer is 5".
AnnouncementForm = Literal["box", "element", "hashes", "heading", "label", "sentence"]

#: The forms that have no end mark, and so run to the end of their line.
_LINE_MARKERS: dict[AnnouncementForm, re.Pattern[str]] = {
    "hashes": _HASHES,
    "label": ANSWER_LABEL,
    "sentence": _ANSWER_SENTENCE,
}


@dataclass(frozen=True)
class Announcement:
    """A place where a solution seems to give an answer. The positions are indices into the solution."""

    form: AnnouncementForm
    start: int
    content_start: int
    #: What a box or an element holds. For the other forms, the rest of the line.
    content: str
    end: int


def find_announcements(text: str) -> list[Announcement]:
    """List a solution's announcements, the last one first. Anything inside a box or an element is part of that."""
    containers = [container for container in (_last_element(text), _last_box(text)) if container]
    announcements = list(containers)
    for form, pattern in _LINE_MARKERS.items():
        markers = list(pattern.finditer(text))
        for marker in markers[-_MAX_PER_FORM:]:
            before = text[max(0, marker.start() - 40) : marker.start()]
            if not _REMARK_BEFORE.search(before):
                announcements.append(_line_after(form, marker))

    outermost = []
    for announcement in announcements:
        if not any(container.start < announcement.start < container.end for container in containers):
            outermost.append(announcement)
    return sorted(outermost, key=_reading_order, reverse=True)


def _reading_order(announcement: Announcement) -> tuple[int, bool, int]:
    """Order by where the content starts. In "Answer: \\boxed{5}" that is one place, and the box counts as later."""
    return announcement.content_start, announcement.form == "box", announcement.start


def _find_closing_brace(text: str, start: int) -> int | None:
    """Return the position of the brace that closes a group whose content begins at `start`, or None."""
    depth = 1
    for brace in _BRACE.finditer(text, start):
        if brace[0] == "{":
            depth += 1
        elif brace[0] == "}":
            depth -= 1
        if depth == 0:
            return brace.start()
    return None


def _last_box(text: str) -> Announcement | None:
    """Find the last box. Several boxes in a row are one answer with several parts."""
    parts: list[str] = []
    start = 0
    end = 0
    while box := _BOX.search(text, end):
        gap = text[end : box.start()]
        continues_a_list = parts and len(gap) <= 30 and _BETWEEN_BOXES.fullmatch(gap)
        if not continues_a_list:
            parts = []
            start = box.start()

        if box["bare_content"]:
            parts.append(box["bare_content"].rstrip("."))
            end = box.end()
            continue
        closing_brace = _find_closing_brace(text, box.end())
        if closing_brace is None:  # the solution was cut off inside the box
            return Announcement("box", box.start(), box.start(), "", len(text))
        parts.append(text[box.end() : closing_brace])
        end = closing_brace + 1

    if not parts:
        return None
    distinct_parts = dict.fromkeys(parts)
    return Announcement("box", start, start, ", ".join(distinct_parts), end)


def _last_element(text: str) -> Announcement | None:
    """Find the last element such as `<answer>`. If it is never closed, it runs to the end of the text."""
    openings = list(_ELEMENT_START.finditer(text))
    if not openings:
        return None
    opening = openings[-1]

    closing = _ELEMENT_END.search(text, opening.end())
    if closing:
        content = text[opening.end() : closing.start()].strip()
        end = closing.end()
    else:
        content = text[opening.end() :].strip()
        end = len(text)

    before = text[max(0, opening.start() - 200) : opening.start()]
    earlier_element = _ELEMENT_BEFORE.search(before)
    if earlier_element:
        earlier_content = earlier_element["content"].strip()
        if earlier_content != content:
            content = f"{earlier_content} or {content}"
    return Announcement("element", opening.start(), opening.end(), content, end)


def _line_after(form: AnnouncementForm, marker: re.Match[str]) -> Announcement:
    """Build the announcement that a marker starts. Its content is the rest of the line, or a displayed formula."""
    text = marker.string
    rest = text[marker.end() : marker.end() + 2 * LONGEST_ANSWER]
    display_math = _DISPLAY_MATH.match(rest)
    line = display_math[0] if display_math else rest.partition("\n")[0]
    end = marker.end() + len(line)

    text_follows = end < len(text)
    if form == "hashes" and text_follows and _HEADING_TEXT.match(line):
        form = "heading"
    return Announcement(form, marker.start(), marker.end(), line.replace("\n", " "), end)
