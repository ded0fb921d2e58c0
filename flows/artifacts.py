"""What a task shows in Prefect's UI. It is sent in the background, so that a server which is down holds nothing up."""

import contextvars
import json
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, Self
from uuid import UUID

from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact

from rlhf_core.diagnostics.diagnosis import Diagnosis
from rlhf_core.runtime.events import Event

from .display import as_text
from .results import MODEL_NAMES

PROGRESS_SECONDS = 3.0
FLUSH_SECONDS = 10.0


class Artifacts:
    """Publishes a stage's events and results as Prefect artifacts. Each artifact's key ends in `name`."""

    def __init__(self, name: str) -> None:
        self.name = name.replace("_", "-")
        self._waiting: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        self._sender = threading.Thread(target=contextvars.copy_context().run, args=(self._send,), daemon=True)
        self._phase: Event = {}
        #: The percentage and the phase: as they are now, and as the bar in the UI has them.
        self._progress: tuple[float, str] | None = None
        self._shown: tuple[float, str] | None = None
        self._bar: UUID | None = None

    def __enter__(self) -> Self:
        self._sender.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: Any) -> None:
        if self._phase and kind is None:
            self._progress = (100.0, "finished")
        self._waiting.put(self._move_bar)
        self._waiting.put(None)
        self._sender.join(FLUSH_SECONDS)

    def _next(self) -> Callable[[], Any] | None:
        """The next thing to send. Whenever there has been nothing for a while, the bar catches up."""
        try:
            return self._waiting.get(timeout=PROGRESS_SECONDS)
        except queue.Empty:
            return self._move_bar

    def _send(self) -> None:
        while send := self._next():
            with suppress(Exception):  # the workspace holds all of it too
                send()

    def _move_bar(self) -> None:
        """Show the newest progress, however many events have come since the last call."""
        progress = self._progress
        if progress is None or progress == self._shown:
            return
        percent, phase = progress
        if self._bar is None:
            self._bar = create_progress_artifact(percent, description=f"{self.name}: {phase}")  # type: ignore[assignment]
        else:
            update_progress_artifact(self._bar, percent, f"{self.name}: {phase}")
        self._shown = progress

    def _note_progress(self, done: int) -> None:
        percent = min(100.0, 100 * done / max(1, self._phase["total"]))
        self._progress = (percent, self._phase["name"])

    def text(self, kind: str, text: str) -> None:
        self._waiting.put(lambda: create_markdown_artifact(as_text(text), key=f"{kind}-{self.name}"))

    def metrics(self, values: Mapping[str, Any]) -> None:
        self.text("metrics", json.dumps(values, indent=2))

    def samples(self, rows: Sequence[Mapping[str, Any]]) -> None:
        def shown(row: Mapping[str, Any]) -> str:
            answers = (f"{title}: {row[name]['text']}" for name, title in MODEL_NAMES.items() if name in row)
            return "\n".join([f"Prompt: {row['prompt']}", *answers])

        if rows:
            self.text("samples", "\n\n".join(map(shown, rows)))

    def __call__(self, event: Event) -> None:
        if event["kind"] == "diagnosis":
            self.text("diagnosis", str(Diagnosis(**event["diagnosis"])))
        elif event["kind"] == "plan":
            self.text("plan", event["text"])
        elif event["kind"] == "phase":
            self._phase = event
            self._note_progress(event["done"])
            self._waiting.put(self._move_bar)
        elif event["kind"] == "advance":
            self._note_progress(event["done"])
