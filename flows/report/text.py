"""The direction in which a prompt or an answer runs."""

import itertools
import re
import unicodedata


def _direction(text: str) -> str | None:
    """Return the direction of most of the words, or None if there are none.

    A browser would go by the first letter, and so set an Arabic sentence that opens with a Latin name backwards.
    """
    kinds = [unicodedata.bidirectional(word[0]) for word in re.findall(r"[^\W\d_]\S*", text)]
    if not kinds:
        return None
    right_to_left = sum(kind in ("R", "AL") for kind in kinds)
    return "rtl" if 2 * right_to_left >= len(kinds) else "ltr"


def paragraphs(text: str) -> list[tuple[str, str]]:
    """Split a text where its direction changes, into pairs of direction and text. Fenced code runs left to right."""
    lines = []
    overall = _direction(text) or "ltr"
    in_code = False
    for line in text.splitlines(keepends=True):
        is_fence = line.lstrip().startswith("```")
        lines.append(("ltr" if in_code or is_fence else _direction(line) or overall, line))
        in_code ^= is_fence
    runs = itertools.groupby(lines, key=lambda pair: pair[0])
    return [(direction, "".join(line for _, line in run)) for direction, run in runs]
