"""Renders a text as HTML that shows every one of its characters, in their order.

Markdown only decides the style. Its marks stay visible, so a wrong guess about them cannot change what is judged.
"""

import itertools
import re
import unicodedata
from collections.abc import Iterable
from html import escape
from typing import NamedTuple

from markdown_it import MarkdownIt
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.token import STANDARD_TYPES
from pygments.util import ClassNotFound

from ..text_direction import direction_of

#: Longer texts get no style, since the parsers take very long over some.
LONGEST_MARKDOWN = 100_000
#: The invisible characters that ordinary writing needs: tab, line end, two joiners, and three marks of direction.
_ORDINARY = "\t\n\u200c\u200d\u200e\u200f\u061c"
_LINE = re.compile(r"[^\n]*\n|[^\n]+")
_INLINE = re.compile(r"(?P<code>`[^`\n]+`)|(?P<bold>(?<![\w*])\*\*[^\s*][^*\n]*\*\*(?![\w*]))")
#: A table's cell with the bar before it. The last also has the bar after it.
_CELL = re.compile(r"\s*\|?(?:\\.|[^|])+(?:\|\s*\Z)?|\|\s*\Z|\|")
#: The most columns that fit side by side on a phone, and in half of a laptop's window.
_TABLE_WIDTHS = {"narrow": 3, "medium": 8}
_BLOCK_PARSER = MarkdownIt("js-default").disable(["inline", "reference"])
_STYLED_BLOCKS = ("fence", "code_block", "table_open", "heading_open")


class _CodePiece(NamedTuple):
    """A stretch of code that has one colour."""

    css_class: str
    text: str


def code_styles() -> str:
    """Return the CSS that colours code."""
    return "\n".join(HtmlFormatter(style="github-dark").get_token_style_defs(".code"))


def _is_invisible(letter: str) -> bool:
    """Return whether a browser would draw nothing for this character, or let it reorder the others."""
    return unicodedata.category(letter) in ("Cc", "Cf", "Cs", "Zl", "Zp") and letter not in _ORDINARY


def _escape(text: str) -> str:
    """Escape text for HTML, and write each invisible character as its code point."""
    pieces = []
    for is_invisible, letters in itertools.groupby(text, _is_invisible):
        if is_invisible:
            pieces += [f'<bdi class="unseen">U+{ord(letter):04X}</bdi>' for letter in letters]
        else:
            pieces.append(escape("".join(letters)))
    return "".join(pieces)


def _render_inline(text: str) -> str:
    """Render text in which code spans and bold words stand out."""
    pieces = []
    position = 0
    for match in _INLINE.finditer(text):
        tag = "code" if match["code"] else "strong"
        pieces.append(_escape(text[position : match.start()]))
        pieces.append(f"<{tag}>{_escape(match[0])}</{tag}>")
        position = match.end()
    pieces.append(_escape(text[position:]))
    return "".join(pieces)


def _render_lines(lines: list[str], css_class: str = "prose") -> str:
    """Render each line as an element with its own direction."""
    elements = [f'<div class="{css_class}" dir="{direction_of(line)}">{_render_inline(line)}</div>' for line in lines]
    return "".join(elements)


def _highlight(text: str, language: str) -> list[_CodePiece]:
    """Split code into coloured pieces. If the language is unknown, or its lexer changes the text, there is one."""
    uncoloured = [_CodePiece("", text)]
    try:
        tokens = get_lexer_by_name(language).get_tokens_unprocessed(text)
    except ClassNotFound:
        return uncoloured

    pieces = [_CodePiece(STANDARD_TYPES.get(token_type, ""), token) for _, token_type, token in tokens]
    if "".join(piece.text for piece in pieces) != text:
        return uncoloured
    return pieces


def _render_code(pieces: Iterable[_CodePiece]) -> str:
    """Render code with an element for each line, so that a line that wraps can be told from a new one."""
    lines: list[list[str]] = [[]]
    for piece in pieces:
        for part in _LINE.findall(piece.text):
            lines[-1].append(f'<span class="{piece.css_class}">{_escape(part)}</span>')
            if part.endswith("\n"):
                lines.append([])

    html = "".join(f"<div>{''.join(spans)}</div>" for spans in lines if spans)
    return f'<div class="code" dir="ltr">{html}</div>'


def code(text: str, language: str) -> str:
    """Return code as coloured HTML."""
    if len(text) > LONGEST_MARKDOWN:
        return _render_code([_CodePiece("", text)])
    return _render_code(_highlight(text, language))


def _render_fenced_code(lines: list[str], language: str) -> str:
    """Render a fenced block of code, with its fences."""
    opening_fence, *body = lines
    closing_fence = ""
    if body and body[-1].strip().endswith(("```", "~~~")):
        closing_fence = body.pop()

    pieces = _highlight("".join(body), language)
    return _render_code([_CodePiece("fence", opening_fence), *pieces, _CodePiece("fence", closing_fence)])


def _table_width(columns: int) -> str:
    for width, most_columns in _TABLE_WIDTHS.items():
        if columns <= most_columns:
            return width
    return "wide"


def _render_table(lines: list[str]) -> str:
    """Render a table's rows as cells, with their bars. The second row is the rule under the headings."""
    rows = [_CELL.findall(line) for line in lines]
    html = ""
    for number, cells in enumerate(rows):
        css_class = {0: "head", 1: "rule"}.get(number, "body")
        spans = "".join(f'<span dir="{direction_of(cell)}">{_render_inline(cell)}</span>' for cell in cells)
        html += f'<div class="{css_class}">{spans}</div>'

    width = _table_width(max(len(cells) for cells in rows))
    return f'<div class="table {width}" dir="{direction_of(lines[0])}">{html}</div>'


def plain(text: str) -> str:
    """Return a text as HTML with no style."""
    return "".join(f'<div dir="{direction_of(line)}">{_escape(line)}</div>' for line in _LINE.findall(text))


def styled(text: str) -> str:
    """Return a text as HTML in which code, tables, headings and bold words stand out."""
    if len(text) > LONGEST_MARKDOWN:
        return plain(text)

    lines = _LINE.findall(text)
    # The parser would take a carriage return for a line end, and so count the lines differently.
    blocks = _BLOCK_PARSER.parse(text.replace("\r", " "))

    pieces = []
    next_line = 0
    for block in blocks:
        if block.map is None or block.type not in _STYLED_BLOCKS:
            continue
        start, end = block.map
        pieces.append(_render_lines(lines[next_line:start]))

        block_lines = lines[start:end]
        if block.type == "fence":
            language = block.info.strip().partition(" ")[0]
            pieces.append(_render_fenced_code(block_lines, language))
        elif block.type == "table_open":
            pieces.append(_render_table(block_lines))
        elif block.type == "heading_open":
            pieces.append(_render_lines(block_lines, "heading"))
        else:
            pieces.append(_render_lines(block_lines, "indented"))
        next_line = end

    pieces.append(_render_lines(lines[next_line:]))
    return "".join(pieces)
