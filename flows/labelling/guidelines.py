"""Renders the team's guidelines for labellers. Unlike an answer they are not judged, so they are ordinary Markdown."""

import functools
from contextlib import suppress
from pathlib import Path

from markdown_it import MarkdownIt

from rlhf_core.errors import InputError, first_line

_MARKDOWN = MarkdownIt("js-default", {"html": False}).disable("image")


@functools.lru_cache(maxsize=1)
def _render(text: str) -> str:
    return _MARKDOWN.render(text)


class Guidelines:
    """The file that `feedback.guidelines` names, if any. Labellers see an edit of it with their next pair."""

    def __init__(self, root: Path, name: str | None) -> None:
        self._path = root / name if name else None
        try:
            self._text = self._read()
        except (OSError, ValueError) as error:
            raise InputError(f"feedback.guidelines: cannot read {name} as UTF-8 text. {first_line(error)}") from None

    def _read(self) -> str:
        if self._path is None:
            return ""
        return self._path.read_text(encoding="utf-8-sig")

    def html(self) -> str:
        """Return the file as HTML. While it cannot be read, as during a checkout, its last text is used."""
        with suppress(OSError, ValueError):
            self._text = self._read()
        return _render(self._text)
