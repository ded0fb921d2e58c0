"""Showing a stage's events: a progress bar on a terminal, and plain lines elsewhere."""

from collections.abc import Callable, Mapping
from datetime import timedelta
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, SpinnerColumn, TextColumn, TimeRemainingColumn
from rich.table import Column
from rich.text import Text

from rlhf_core.runtime.events import Event

from .terminal import escaped

#: Time between two plain lines of one phase.
LINE_SECONDS = 10.0


def plain(text: str, style: str = "") -> Text:
    """Make text from a user or a model safe to print: it is not read as markup, and control codes are spelled out."""
    return Text(escaped(text), style)


def as_text(text: str) -> str:
    """Indent text as a Markdown code block, so that nothing in it is read as Markdown."""
    return "\n".join(f"    {line}" for line in text.splitlines())


def duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _figures(metrics: Mapping[str, float]) -> str:
    return "  ".join(
        f"{name} {value:.0f}" if abs(value) >= 100 else f"{name} {value:.3g}" for name, value in metrics.items()
    )


class Lines:
    """A listener that turns events into log lines. `write` gets each line and whether it is a warning."""

    def __init__(self, stage: str, write: Callable[[str, bool], None]) -> None:
        self.stage, self.write = stage, write
        self.phase: Event = {}
        self.written = 0.0

    def __call__(self, event: Event) -> None:
        if event["kind"] in ("note", "warning"):
            warns = event["kind"] == "warning"
            self.write(f"{self.stage}: {'warning: ' if warns else ''}{event['text']}", warns)
        elif event["kind"] == "phase":
            self.phase, self.written = event, event["time"]
            self.write(f"{self.stage}: {event['name']}", False)
        elif event["kind"] == "advance":
            phase, done = self.phase, event["done"]
            if event["time"] - self.written < LINE_SECONDS and not (done == phase["total"] and event["metrics"]):
                return
            self.written = event["time"]
            left = (event["time"] - phase["time"]) / max(1, done - phase["done"]) * max(0, phase["total"] - done)
            progress = f"{phase['name']} {done}/{phase['total']} {phase['unit']}, ETA {duration(left)}"
            self.write(f"{self.stage}: {progress}  {_figures(event['metrics'])}".rstrip(), False)


class Display:
    def __init__(self, stage: str, console: Console) -> None:
        self.stage, self.console = stage, console
        self.lines = Lines(stage, self._print)
        self.bar = Progress(
            SpinnerColumn(),
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=16),
            MofNCompleteColumn(),
            TextColumn("ETA"),
            TimeRemainingColumn(),
            TextColumn("{task.fields[figures]}", markup=False, style="dim", table_column=Column(no_wrap=True, ratio=1)),
            console=console,
            transient=True,
            expand=True,
            refresh_per_second=4,
            speed_estimate_period=3600,
            redirect_stdout=False,
            redirect_stderr=False,
            disable=not console.is_terminal,
        )
        self.task = self.bar.add_task(stage, total=None, figures="")

    def _print(self, line: str, warns: bool) -> None:
        self.console.print(plain(line, "yellow" if warns else ""), soft_wrap=True)

    def __enter__(self) -> Self:
        self.bar.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.console.is_terminal:
            self.bar.stop()

    def __call__(self, event: Event) -> None:
        if not self.console.is_terminal or event["kind"] in ("note", "warning"):
            self.lines(event)
        elif event["kind"] == "phase":
            self.bar.remove_task(self.task)
            title = f"{self.stage}: {event['name']}"
            self.task = self.bar.add_task(title, total=event["total"] or None, completed=event["done"], figures="")
        elif event["kind"] == "advance":
            self.bar.update(self.task, completed=event["done"], figures=_figures(event["metrics"]))
