"""Splits a tool's docstring into what it says of each argument, and all the rest.

Every sentence ends up in one or the other. The parsers of `transformers` and `docstring_parser` each leave some out.
"""

import re
from collections.abc import Collection

_ARGUMENT_HEADING = re.compile(r"(?:keyword |other )?(?:args|arguments|parameters|params):?", re.IGNORECASE)
_OTHER_HEADING = re.compile(r"[A-Z][\w ]*:")
_UNDERLINE = re.compile(r"-{3,}")
_SPHINX = re.compile(r"[:@](?:param|parameter|arg|argument|key|keyword) (?:[^:]* )?(?P<names>\w+) ?:(?P<text>.*)")
_SPHINX_TYPE = re.compile(r"[:@]r?type\b.*")
_GOOGLE = re.compile(r"(?:[-*] )?[*`]*(?P<names>\w+)`? ?(?:\(.*?\))? ?(?::| -+ )(?P<text>.*)")
#: What follows the colon is a type, which says something new only where it has values: `mode : {"fast", "slow"}`.
_NUMPY = re.compile(r"\**(?P<names>\w+(?:, ?\w+)*)(?: ?:(?:(?P<text>.*[\d'\"].*)|.*))?")


def split_docstring(docstring: str, arguments: Collection[str]) -> tuple[str, dict[str, str]]:
    """Return the tool's description and each argument's, from Google's, Sphinx's or NumPy's style."""
    general: list[str] = []
    described: dict[str, list[str]] = {}
    #: The pattern of an argument's first line in this section, and the argument whose lines are being read.
    style: re.Pattern[str] | None = _GOOGLE
    current: list[str] | None = None
    current_indent = 0
    lines = docstring.splitlines()
    for line, following in zip(lines, [*lines[1:], ""], strict=False):
        words = line.strip()
        indent = len(line) - len(line.lstrip())
        is_underlined = _UNDERLINE.fullmatch(following.strip())
        entry = _SPHINX.fullmatch(words) or (style and style.fullmatch(words))
        names = re.findall(r"\w+", entry["names"]) if entry else []
        if not words or _UNDERLINE.fullmatch(words) or _SPHINX_TYPE.fullmatch(words):
            continue
        if current is not None and indent > current_indent:
            current.append(words)
        elif entry and all(name in arguments for name in names):
            current = [entry["text"] or ""]
            current_indent = indent
            described |= dict.fromkeys(names, current)
        elif _ARGUMENT_HEADING.fullmatch(words):
            style = _NUMPY if is_underlined else _GOOGLE
            current = None
        elif current is not None and indent == current_indent > 0 and not entry:
            current.append(words)
        else:
            if is_underlined or (indent == 0 and _OTHER_HEADING.fullmatch(words)):
                style = None
            general.append(f"{words}:" if is_underlined else words)
            current = None
    return _one_line(general), {name: _one_line(parts) for name, parts in described.items()}


def _one_line(lines: list[str]) -> str:
    return " ".join(" ".join(lines).split())
