"""Everything that a command prints passes through here, so that users' text cannot steer the terminal."""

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

from rlhf_core.config.url_keys import without_keys

#: C0 but for tab and newline, DEL, C1, and the marks that override the direction of text.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u061c\u200e\u200f\u202a-\u202e\u2066-\u2069]")
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


def escaped(text: str) -> str:
    """Spell out control characters as JSON does, so that JSON keeps its meaning."""
    return _CONTROL.sub(lambda match: f"\\u{ord(match[0]):04x}", text)


def _printable(text: str) -> str:
    text = _COLOUR.sub("", text)  # as libraries write them
    text = re.sub(r"\r\n?", "\n", text)
    text = text.encode(errors="backslashreplace").decode()  # the bytes of a file name that is not UTF-8
    return escaped(text)


class _Filtered:
    """A text stream that filters what is written. It claims to be no terminal, so libraries write plain text."""

    def __init__(self, raw: TextIO, clean: Callable[[str], str]) -> None:
        self.unfiltered, self._clean = raw, clean

    def write(self, text: str) -> int:
        self.unfiltered.write(self._clean(text) if isinstance(text, str) else text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def isatty(self) -> bool:
        return False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered, name)


def _raw(stream: Any) -> Any:
    """The stream under the filter. Asked for by name, since DVC's colorama puts a wrapper of its own on top."""
    return getattr(stream, "unfiltered", stream)


def guard_terminal() -> None:
    """Filter standard output and standard error from now on. Errors also lose the keys of the URLs that they quote."""
    sys.stdout = _Filtered(_raw(sys.stdout), _printable)
    sys.stderr = _Filtered(_raw(sys.stderr), lambda text: _printable(without_keys(text)))


class Screen(Console):
    """A console that has colours and moves the cursor, while the text that it shows can do neither."""

    def __init__(self, file: TextIO | None = None) -> None:
        super().__init__(file=file or _raw(sys.stdout), highlight=False)

    def on_broken_pipe(self) -> None:
        self.quiet = True

    def _check_buffer(self) -> None:
        """Fall silent once the terminal is gone. A stage that it has hung up on still has its state to save."""
        try:
            super()._check_buffer()
        except OSError:
            self.quiet = True

    def render(self, renderable: RenderableType, options: ConsoleOptions | None = None) -> Iterable[Segment]:
        for segment in super().render(renderable, options):
            yield segment if segment.control else segment._replace(text=_printable(segment.text))


@contextmanager
def noise_to(log: Path) -> Iterator[TextIO]:
    """Send all that libraries and child processes print to the log. Yields the real standard output."""
    kept = {number: os.dup(number) for number in (1, 2)}
    terminal = os.fdopen(os.dup(1), "w", errors="replace")
    with log.open("w") as file:
        for number in kept:
            os.dup2(file.fileno(), number)
        faulthandler.enable(file)
        try:
            yield terminal
        finally:
            faulthandler.disable()
            with suppress(OSError):
                sys.stdout.flush()
            with suppress(OSError):  # it may have hung up
                terminal.close()
            for number, original in kept.items():
                os.dup2(original, number)
