"""Finds whether a prompt or an answer runs from left to right, for the labelling page and the report."""

import re
import unicodedata
from collections import Counter

_CODE_SPAN = re.compile(r"`[^`\n]+`")
#: The direction of each of Unicode's classes of letters that have one.
_DIRECTIONS = {"L": "ltr", "R": "rtl", "AL": "rtl"}


def _direction_of_word(word: str) -> str | None:
    """Return the direction of a word's first letter that has one."""
    for letter in word:
        letter_class = unicodedata.bidirectional(letter)
        if letter_class in _DIRECTIONS:
            return _DIRECTIONS[letter_class]
    return None


def direction_of(text: str, default: str = "ltr") -> str:
    """Return the direction of most of the words outside code, `ltr` or `rtl`, or `default` if there are no words.

    A browser would go by the first letter, and so set an Arabic sentence that opens with a Latin name backwards.
    """
    words = _CODE_SPAN.sub(" ", text).split()
    counts = Counter(_direction_of_word(word) for word in words)
    if not counts["rtl"] and not counts["ltr"]:
        return default
    return "rtl" if counts["rtl"] >= counts["ltr"] else "ltr"


def split_by_direction(text: str) -> list[tuple[str, str]]:
    """Split a text where its direction changes, into pairs of direction and text. Fenced code runs left to right."""
    overall_direction = direction_of(text)
    runs: list[tuple[str, list[str]]] = []
    is_in_code = False
    for line in text.splitlines(keepends=True):
        is_fence = line.lstrip().startswith("```")
        direction = "ltr" if is_in_code or is_fence else direction_of(line, overall_direction)
        if is_fence:
            is_in_code = not is_in_code

        if not runs or runs[-1][0] != direction:
            runs.append((direction, []))
        runs[-1][1].append(line)
    return [(direction, "".join(lines)) for direction, lines in runs]
