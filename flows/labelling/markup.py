"""Text as HTML that holds every character of it, in its order.

Markdown only decides the style. Its marks stay visible, so a wrong guess about them cannot change what is judged.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterable
from html import escape

from markdown_it import MarkdownIt
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.token import STANDARD_TYPES
from pygments.util import ClassNotFound

from ..text_direction import direction_of

#: Longer texts get no style, since some take the parsers very long.
LONGEST_MARKDOWN = 100_000
#: Ordinary writing needs these: the tab, the line end, the two joiners, and the three marks of direction.
_ORDINARY = "\t\n\u200c\u200d\u200e\u200f\u061c"
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_INLINE = re.compile(r"(?P<code>`[^`\n]+`)|(?P<bold>(?<![\w*])\*\*[^\s*][^*\n]*\*\*(?![\w*]))")
#: A table's cell with the bar before it. The last also has the bar after it.
_CELL = re.compile(r"\s*\|?(?:\\.|[^|])+(?:\|\s*\Z)?|\|\s*\Z|\|")
#: The most columns that fit side by side on a phone, and in half of a laptop's window.
_TABLE_WIDTHS = {"narrow": 3, "medium": 8}
_BLOCKS = MarkdownIt("js-default").disable(["inline", "reference"])


def code_styles() -> str:
    """Return the CSS that colours code."""
    return "\n".join(HtmlFormatter(style="github-dark").get_token_style_defs(".code"))


def _is_unseen(letter: str) -> bool:
    """Whether a browser would draw nothing for this character, or let it reorder the others."""
    return unicodedata.category(letter) in ("Cc", "Cf", "Cs", "Zl", "Zp") and letter not in _ORDINARY


def _escaped(text: str) -> str:
    """Escape text, and write each unseen character as its number."""
    pieces = []
    for is_unseen, letters in itertools.groupby(text, _is_unseen):
        if is_unseen:
            pieces += [f'<bdi class="unseen">U+{ord(letter):04X}</bdi>' for letter in letters]
        else:
            pieces.append(escape("".join(letters)))
    return "".join(pieces)


def _inline(text: str) -> str:
    pieces = []
    done = 0
    for found in _INLINE.finditer(text):
        tag = "code" if found["code"] else "strong"
        pieces += [_escaped(text[done : found.start()]), f"<{tag}>{_escaped(found[0])}</{tag}>"]
        done = found.end()
    return "".join(pieces) + _escaped(text[done:])


def _prose(text: str, style: str = "prose") -> str:
    return "".join(f'<div class="{style}" dir="{direction_of(x)}">{_inline(x)}</div>' for x in _LINE.findall(text))


def _coloured(text: str, language: str) -> list[tuple[str, str]]:
    """Split code into pieces, each with its CSS class. If the lexer would change the text, it is one plain piece."""
    try:
        tokens = get_lexer_by_name(language).get_tokens_unprocessed(text)
    except ClassNotFound:
        return [("", text)]
    pieces = [(STANDARD_TYPES.get(kind, ""), piece) for _, kind, piece in tokens]
    return pieces if "".join(piece for _, piece in pieces) == text else [("", text)]


def _code_block(pieces: Iterable[tuple[str, str]]) -> str:
    """Give each line an element, so that a line that wraps can be told from a new one."""
    lines: list[list[str]] = [[]]
    for style, piece in pieces:
        for part in _LINE.findall(piece):
            lines[-1].append(f'<span class="{style}">{_escaped(part)}</span>')
            if part.endswith("\n"):
                lines.append([])
    html = "".join(f"<div>{''.join(spans)}</div>" for spans in lines if spans)
    return f'<div class="code" dir="ltr">{html}</div>'


def code(text: str, language: str) -> str:
    """Return code as coloured HTML."""
    return _code_block(_coloured(text, language if len(text) <= LONGEST_MARKDOWN else ""))


def _fence(lines: list[str], language: str) -> str:
    """Style a fenced block, with its fences."""
    is_closed = len(lines) > 1 and lines[-1].strip().endswith(("```", "~~~"))
    end = len(lines) - is_closed
    body = _coloured("".join(lines[1:end]), language)
    return _code_block([("fence", lines[0]), *body, ("fence", "".join(lines[end:]))])


def _table(lines: list[str]) -> str:
    """Lay a table's rows out in cells, with their bars. The second row is the rule under the heads."""
    rows = [_CELL.findall(line) for line in lines]
    styles = itertools.chain(["head", "rule"], itertools.repeat("body"))
    html = ""
    for style, cells in zip(styles, rows, strict=False):
        spans = "".join(f'<span dir="{direction_of(cell)}">{_inline(cell)}</span>' for cell in cells)
        html += f'<div class="{style}">{spans}</div>'
    columns = max(map(len, rows))
    width = next((name for name, most in _TABLE_WIDTHS.items() if columns <= most), "wide")
    return f'<div class="table {width}" dir="{direction_of(lines[0])}">{html}</div>'


def plain(text: str) -> str:
    """Return a text as HTML with no style."""
    return "".join(f'<div dir="{direction_of(line)}">{_escaped(line)}</div>' for line in _LINE.findall(text))


def styled(text: str) -> str:
    """Return a text as HTML in which code, tables, headings and bold words stand out."""
    if len(text) > LONGEST_MARKDOWN:
        return plain(text)
    lines = _LINE.findall(text)
    pieces = []
    done = 0
    # The parser would take a carriage return for a line end, and so count the lines differently.
    for block in _BLOCKS.parse(text.replace("\r", " ")):
        if block.map is None or block.type not in ("fence", "code_block", "table_open", "heading_open"):
            continue
        start, end = block.map
        own = lines[start:end]
        pieces.append(_prose("".join(lines[done:start])))
        if block.type == "fence":
            pieces.append(_fence(own, block.info.strip().partition(" ")[0]))
        elif block.type == "table_open":
            pieces.append(_table(own))
        else:
            pieces.append(_prose("".join(own), "heading" if block.type == "heading_open" else "indented"))
        done = end
    return "".join(pieces) + _prose("".join(lines[done:]))
