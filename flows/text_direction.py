"""The direction in which a prompt or an answer runs, on the labelling page and in the report."""

import itertools
import re
import unicodedata
from collections import Counter

_CODE_SPAN = re.compile(r"`[^`\n]+`")


def direction_of(text: str, default: str = "ltr") -> str:
    """Return the direction of most of the words outside code, or `default` if there are none.

    A browser would go by the first letter, and so set an Arabic sentence that opens with a Latin name backwards.
    """
    words: Counter[str] = Counter()
    for word in _CODE_SPAN.sub(" ", text).split():
        kinds = (kind for kind in map(unicodedata.bidirectional, word) if kind in ("L", "R", "AL"))
        words[next(kinds, "")] += 1
    from_right = words["R"] + words["AL"]
    if not from_right and not words["L"]:
        return default
    return "rtl" if from_right >= words["L"] else "ltr"


def paragraphs(text: str) -> list[tuple[str, str]]:
    """Split a text where its direction changes, into pairs of direction and text. Fenced code runs left to right."""
    lines = []
    overall = direction_of(text)
    in_code = False
    for line in text.splitlines(keepends=True):
        is_fence = line.lstrip().startswith("```")
        lines.append(("ltr" if in_code or is_fence else direction_of(line, overall), line))
        in_code ^= is_fence
    runs = itertools.groupby(lines, key=lambda pair: pair[0])
    return [(direction, "".join(line for _, line in run)) for direction, run in runs]
