"""Shows a stage's events: as a progress bar on a terminal, and as plain lines elsewhere."""

import threading
import time
from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeRemainingColumn
from rich.table import Column
from rich.text import Text

from rlhf_core.runtime.events import Event

from .task_figures import LatestByTask
from .terminal import escaped

#: The least time between two plain lines of one phase.
LINE_SECONDS = 10.0
#: Where there is no progress bar, a line after this much silence shows that the stage is alive.
HEARTBEAT_SECONDS = 60.0


def plain(text: str, style: str = "") -> Text:
    """Make text from a user or a model safe to print: it is not read as markup, and control codes are spelled out."""
    return Text(escaped(text), style)


def as_code_block(text: str) -> str:
    """Indent text as a Markdown code block, so that nothing in it is read as Markdown."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def duration(seconds: float) -> str:
    """Format a number of seconds, such as `0:01:05`."""
    return str(timedelta(seconds=round(seconds)))


def _format_metrics(metrics: Mapping[str, float], by_task: LatestByTask) -> str:
    parts = []
    for name, value in metrics.items():
        if abs(value) >= 100:
            parts.append(f"{name} {value:.0f}")
        else:
            parts.append(f"{name} {value:.3g}")
        if name == "reward":
            parts[-1] += by_task.summary(name)
    return "  ".join(parts)


class LogLines:
    """A listener that turns a stage's events into lines for a log. `write` gets each line and whether it warns."""

    def __init__(self, stage: str, write: Callable[[str, bool], None]) -> None:
        self.stage = stage
        self.write = write
        #: The event that began the current phase.
        self.phase: Event = {}
        self.by_task = LatestByTask()
        self._last_progress_time = 0.0

    def __call__(self, event: Event) -> None:
        self.by_task(event)
        kind = event["kind"]
        if kind == "note":
            self.write(f"{self.stage}: {event['text']}", False)
        elif kind == "waiting":
            self.write(f"{self.stage}: waiting. {event['text']}", False)
        elif kind == "warning":
            self.write(f"{self.stage}: warning: {event['text']}", True)
        elif kind == "phase":
            self.phase = event
            self._last_progress_time = event["time"]
            self.write(f"{self.stage}: {event['name']}", False)
        elif kind == "advance" and self._is_worth_a_line(event):
            self._last_progress_time = event["time"]
            self.write(self._progress_line(event), False)

    def _is_worth_a_line(self, event: Event) -> bool:
        # The next line shows that a phase has ended, so its last step is news only if it has metrics.
        if event["done"] == self.phase["total"]:
            return bool(event["metrics"])
        return event["time"] - self._last_progress_time >= LINE_SECONDS

    def _progress_line(self, event: Event) -> str:
        phase = self.phase
        done = event["done"]
        seconds_each = (event["time"] - phase["time"]) / max(1, done - phase["done"])
        seconds_left = seconds_each * max(0, phase["total"] - done)

        progress = f"{phase['name']} {done}/{phase['total']} {phase['unit']}, ETA {duration(seconds_left)}"
        return f"{self.stage}: {progress}  {_format_metrics(event['metrics'], self.by_task)}".rstrip()


class Display:
    """A listener that shows a stage's events on a console. Use it as a context manager.

    A terminal gets a progress bar with a spinner. A file or a pipe gets plain lines, and a heartbeat in a long silence.
    """

    def __init__(self, stage: str, console: Console) -> None:
        self.stage = stage
        self.console = console
        self.lines = LogLines(stage, self._print)
        self.bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=16),
            MofNCompleteColumn(),
            TextColumn("ETA"),
            TimeRemainingColumn(),
            TextColumn("{task.fields[metrics]}", markup=False, style="dim", table_column=Column(no_wrap=True, ratio=1)),
            console=console,
            transient=True,
            expand=True,
            refresh_per_second=4,
            speed_estimate_period=3600,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not console.is_terminal,
        )
        self.task = self.bar.add_task(stage, total=None, metrics="")
        self._last_print_time = time.monotonic()
        self._has_ended = threading.Event()
        self._heartbeat = threading.Thread(target=self._print_heartbeats, daemon=True)

    def __enter__(self) -> Self:
        if self.console.is_terminal:
            self.bar.start()
        else:
            self._heartbeat.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.console.is_terminal:
            self.bar.stop()
        else:
            self._has_ended.set()
            self._heartbeat.join()

    def __call__(self, event: Event) -> None:
        kind = event["kind"]
        if not self.console.is_terminal or kind in ("note", "step", "waiting", "warning"):
            self.lines(event)
        elif kind == "phase":
            self.bar.remove_task(self.task)
            title = f"{self.stage}: {event['name']}"
            self.task = self.bar.add_task(title, total=event["total"] or None, completed=event["done"], metrics="")
        elif kind == "advance":
            metrics = _format_metrics(event["metrics"], self.lines.by_task)
            self.bar.update(self.task, completed=event["done"], metrics=metrics)

    def _print(self, line: str, is_warning: bool) -> None:
        self._last_print_time = time.monotonic()
        style = "yellow" if is_warning else ""
        self.console.print(plain(line, style), soft_wrap=True)

    def _print_heartbeats(self) -> None:
        """Print how long the current phase has taken, whenever nothing has been printed for a long time."""
        while not self._has_ended.wait(HEARTBEAT_SECONDS / 10):
            phase = self.lines.phase
            silence = time.monotonic() - self._last_print_time
            if phase and silence >= HEARTBEAT_SECONDS:
                elapsed = duration(time.time() - phase["time"])
                self._print(f"{self.stage}: {phase['name']}, {elapsed} so far", is_warning=False)
