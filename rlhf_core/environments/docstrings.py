"""Splits a tool's docstring into the description of each argument, and the description of the tool.

Every sentence ends up in one of the two. The parsers of `transformers` and `docstring_parser` each leave some out.
"""

import re
from collections.abc import Collection

#: "Args:", "Parameters" or "Keyword arguments:".
_ARGUMENTS_HEADING = re.compile(r"(?:keyword |other )?(?:args|arguments|parameters|params):?", re.IGNORECASE)
#: "Returns:" or "See also:".
_OTHER_HEADING = re.compile(r"[A-Z][\w ]*:")
#: The line below a heading in NumPy's style.
_UNDERLINE = re.compile(r"-{3,}")

#: ":param str city: Where."
_SPHINX_ENTRY = re.compile(
    r"[:@](?:param|parameter|arg|argument|key|keyword) "
    r"(?:[^:]* )?"  # the type
    r"(?P<names>\w+) ?:(?P<text>.*)"
)
#: ":type city: str" or ":rtype: dict".
_SPHINX_TYPE = re.compile(r"[:@]r?type\b.*")
#: "city (str): Where." or "- `city` - Where."
_GOOGLE_ENTRY = re.compile(
    r"(?:[-*] )?"  # a bullet
    r"[*`]*(?P<names>\w+)`? ?"
    r"(?:\(.*?\))? ?"  # the type
    r"(?::| -+ )(?P<text>.*)"
)
#: "city : str" or "x, y : int". The type is kept only if it lists values, as in `mode : {"fast", "slow"}`.
_NUMPY_ENTRY = re.compile(r"\**(?P<names>\w+(?:, ?\w+)*)(?: ?:(?:(?P<text>.*[\d'\"].*)|.*))?")


def split_docstring(docstring: str, arguments: Collection[str]) -> tuple[str, dict[str, str]]:
    """Return the tool's description, and each argument's by name. It reads Google's, Sphinx's and NumPy's style."""
    tool_lines: list[str] = []
    lines_by_argument: dict[str, list[str]] = {}
    # The pattern that starts an argument's entry in this section. None in a section such as "Returns:".
    entry_pattern: re.Pattern[str] | None = _GOOGLE_ENTRY
    # The lines of the argument that is being read, and the indent of its first line.
    entry_lines: list[str] | None = None
    entry_indent = 0

    lines = docstring.splitlines()
    next_lines = [*lines[1:], ""]
    for line, next_line in zip(lines, next_lines, strict=False):
        text = line.strip()
        if not text or _UNDERLINE.fullmatch(text) or _SPHINX_TYPE.fullmatch(text):
            continue
        indent = len(line) - len(line.lstrip())
        is_underlined = _UNDERLINE.fullmatch(next_line.strip())
        entry = _SPHINX_ENTRY.fullmatch(text)
        if not entry and entry_pattern:
            entry = entry_pattern.fullmatch(text)
        names = re.findall(r"\w+", entry["names"]) if entry else []

        if entry_lines is not None and indent > entry_indent:
            entry_lines.append(text)
        elif entry and all(name in arguments for name in names):
            entry_lines = [entry["text"] or ""]
            entry_indent = indent
            for name in names:
                lines_by_argument[name] = entry_lines
        elif _ARGUMENTS_HEADING.fullmatch(text):
            entry_pattern = _NUMPY_ENTRY if is_underlined else _GOOGLE_ENTRY
            entry_lines = None
        elif entry_lines is not None and indent > 0 and indent == entry_indent and not entry:
            # The entry goes on, though its author did not indent this line any further.
            entry_lines.append(text)
        else:
            is_heading = is_underlined or (indent == 0 and _OTHER_HEADING.fullmatch(text))
            if is_heading:
                entry_pattern = None
            if is_underlined:
                text += ":"
            tool_lines.append(text)
            entry_lines = None

    descriptions = {name: _as_one_line(parts) for name, parts in lines_by_argument.items()}
    return _as_one_line(tool_lines), descriptions


def _as_one_line(lines: list[str]) -> str:
    words = " ".join(lines).split()
    return " ".join(words)
