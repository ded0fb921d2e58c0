"""Filters everything that a command prints, so that text from users or models cannot control the terminal."""

import faulthandler
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console, ConsoleOptions, RenderableType
from rich.segment import Segment

from rlhf_core.config.url_keys import redact_url_keys

#: The control characters other than tab and newline, and the marks that override the direction of text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def escaped(text: str) -> str:
    """Spell out control characters as JSON does, so that JSON keeps its meaning."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _printable(text: str) -> str:
    """Return text without colour codes, and with plain line ends and no control characters."""
    text = _COLOUR.sub("", text)  # libraries write them
    text = re.sub(r"\r\n?", "\n", text)
    text = text.encode(errors="backslashreplace").decode()  # the bytes of a file name that is not UTF-8
    return escaped(text)


def _printable_without_keys(text: str) -> str:
    return _printable(redact_url_keys(text))


class _FilteredStream:
    """A text stream that filters what is written. It claims to be no terminal, so libraries write plain text."""

    def __init__(self, stream: TextIO, clean: Callable[[str], str]) -> None:
        self.unfiltered = stream
        self._clean = clean

    def write(self, text: str) -> int:
        """Write the filtered text."""
        if isinstance(text, str):
            self.unfiltered.write(self._clean(text))
        else:  # a library writes bytes to find out whether a stream is binary
            self.unfiltered.write(text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        """Write the filtered lines."""
        self.write("".join(lines))

    def isatty(self) -> bool:
        """Return False, even on a terminal."""
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered, name)


def _unfiltered(stream: Any) -> Any:
    """Return the stream under the filter. It goes by the attribute, since DVC's colorama wraps the filter in turn."""
    return getattr(stream, "unfiltered", stream)


def guard_terminal() -> None:
    """Filter standard output and standard error from now on. Errors also lose the keys of the URLs that they quote."""
    sys.stdout = _FilteredStream(_unfiltered(sys.stdout), _printable)
    sys.stderr = _FilteredStream(_unfiltered(sys.stderr), _printable_without_keys)


class Screen(Console):
    """A console that can use colours and move the cursor, while the text that it shows can do neither."""

    def __init__(self, file: TextIO | None = None) -> None:
        super().__init__(file=file or _unfiltered(sys.stdout), highlight=False)

    def on_broken_pipe(self) -> None:
        """Stop printing, where rich would end the process."""
        self.quiet = True

    def _check_buffer(self) -> None:
        """Stop printing once the terminal has hung up, since the stage still has to save its state."""
        try:
            super()._check_buffer()
        except OSError:
            self.quiet = True

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        """Render as rich does, and filter every segment but rich's own control codes."""
        for segment in super().render(renderable, options):
            if segment.control:
                yield segment
            else:
                yield segment._replace(text=_printable(segment.text))


@contextmanager
def redirect_library_output(log: Path) -> Iterator[TextIO]:
    """Send all that libraries and child processes print to the log. Yields the real standard output."""
    originals = {descriptor: os.dup(descriptor) for descriptor in (1, 2)}
    terminal = os.fdopen(os.dup(1), "w", errors="replace")
    with log.open("w") as file:
        for descriptor in originals:
            os.dup2(file.fileno(), descriptor)
        faulthandler.enable(file)

        try:
            yield terminal
        finally:
            faulthandler.disable()
            with suppress(OSError):
                sys.stdout.flush()
            with suppress(OSError):  # it may have hung up
                terminal.close()
            for descriptor, original in originals.items():
                os.dup2(original, descriptor)
