"""Messages as HTML. Markdown is rendered, but HTML in it stays text, and nothing is loaded or linked."""

import json
from collections.abc import Mapping
from html import escape
from typing import Any

from markdown_it import MarkdownIt
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name
from pygments.util import ClassNotFound

#: Longer texts are shown as they are, since some take the parsers very long.
LONGEST_MARKDOWN = 100_000
END_OF_REASONING = "</think>"


def _highlighted(code: str, language: str, _: str) -> str:
    try:
        return highlight(code, get_lexer_by_name(language), HtmlFormatter(nowrap=True))
    except ClassNotFound:
        return ""


# A link or a reference would hide its address, which is part of what is judged.
_MARKDOWN = MarkdownIt("js-default", {"html": False, "breaks": True, "highlight": _highlighted}).disable(
    ["image", "link", "autolink", "reference"]
)


def code_styles() -> str:
    return HtmlFormatter(style="github-dark").get_style_defs("pre code")


def _markdown(text: str) -> str:
    return _MARKDOWN.render(text) if len(text) <= LONGEST_MARKDOWN else f"<pre>{escape(text)}</pre>"


def shown(message: Mapping[str, Any]) -> dict[str, str]:
    """Return a message's `role`, its `text` as it is, and its `html`, with any reasoning folded away."""
    text = message["content"]
    if calls := message.get("tool_calls"):
        text += f"\n\n```json\n{json.dumps(calls, indent=2, ensure_ascii=False)}\n```"
    reasoning, ends, answer = text.partition(END_OF_REASONING)
    if ends and message["role"] == "assistant":
        folded = _markdown(reasoning.lstrip().removeprefix("<think>"))
        html = f"<details><summary>Reasoning</summary>{folded}</details>{_markdown(answer)}"
    else:
        html = _markdown(text)
    return {"role": message["role"], "text": text, "html": html}
