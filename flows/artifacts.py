"""Publishes a stage's progress and results in Prefect's UI.

They are sent from a background thread, so that a server which is down holds nothing up.
"""

import contextvars
import json
import queue
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, Self
from uuid import UUID

from prefect.artifacts import create_markdown_artifact, create_progress_artifact, update_progress_artifact

from rlhf_core.diagnostics.diagnosis import Diagnosis
from rlhf_core.runtime.events import Event

from .display import as_code_block
from .task_figures import table_text

#: How often the progress bar is updated within a phase.
PROGRESS_SECONDS = 3.0
#: How long the end of a stage waits for what is still to be sent.
FLUSH_SECONDS = 10.0
#: The title of each model that may have answered in a row of samples, by its key in the row.
MODEL_TITLES = {"baseline": "Baseline", "champion": "Champion", "policy": "New"}


class _BarState(NamedTuple):
    """What the progress bar shows."""

    percent: float
    phase: str


def _format_sample(row: Mapping[str, Any]) -> str:
    lines = []
    if "task" in row:
        lines.append(f"Task: {row['task']}")
    lines.append(f"Prompt: {row['prompt']}")
    for key, title in MODEL_TITLES.items():
        if key in row:
            lines.append(f"{title}: {row[key]['text']}")
    return "\n".join(lines)


class Artifacts:
    """A listener that publishes a stage's events, and also its results, as Prefect artifacts.

    Use it as a context manager. Each artifact's key ends in `name`, as in `metrics-sft`.
    """

    def __init__(self, name: str) -> None:
        self.name = name.replace("_", "-")
        #: The calls that the background thread has yet to make. None ends the thread.
        self._outbox: queue.SimpleQueue[Callable[[], Any] | None] = queue.SimpleQueue()
        # Prefect finds the current task in the context variables, so the thread gets a copy of them.
        self._sender = threading.Thread(target=contextvars.copy_context().run, args=(self._send_all,), daemon=True)
        self._phase: Event = {}
        self._bar_id: UUID | None = None
        self._latest_state: _BarState | None = None
        self._sent_state: _BarState | None = None

    def __enter__(self) -> Self:
        self._sender.start()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: Any) -> None:
        if self._phase and error_type is None:
            self._latest_state = _BarState(100.0, "finished")
        self._outbox.put(self._update_bar)
        self._outbox.put(None)
        self._sender.join(FLUSH_SECONDS)

    def __call__(self, event: Event) -> None:
        kind = event["kind"]
        if kind == "diagnosis":
            self.text("diagnosis", str(Diagnosis(**event["diagnosis"])))
        elif kind == "plan":
            self.text("plan", event["text"])
        elif kind == "waiting":
            self.text("waiting", event["text"])
        elif kind == "phase":
            self._phase = event
            self._note_progress(event["done"])
            self._outbox.put(self._update_bar)
        elif kind == "advance":
            self._note_progress(event["done"])

    def text(self, kind: str, text: str) -> None:
        """Publish plain text under the key `KIND-NAME`."""
        self._outbox.put(lambda: create_markdown_artifact(as_code_block(text), key=f"{kind}-{self.name}"))

    def metrics(self, values: Mapping[str, Any]) -> None:
        """Publish a stage's metrics as JSON, and those of its tasks and benchmarks as tables too."""
        self.text("metrics", json.dumps(values, indent=2))
        for kind, heading in (("tasks", "task"), ("benchmarks", "benchmark")):
            if values.get(kind):
                self.text(kind, table_text(heading, values[kind]))

    def samples(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Publish rows of an evaluation's samples, if there are any."""
        if rows:
            self.text("samples", "\n\n".join(_format_sample(row) for row in rows))

    def _note_progress(self, done: int) -> None:
        total = max(1, self._phase["total"])
        percent = min(100.0, 100 * done / total)
        self._latest_state = _BarState(percent, self._phase["name"])

    def _send_all(self) -> None:
        """Make the calls in the outbox. Whenever it has been empty for a while, update the progress bar."""
        while True:
            try:
                send = self._outbox.get(timeout=PROGRESS_SECONDS)
            except queue.Empty:
                send = self._update_bar
            if send is None:
                return
            with suppress(Exception):  # the workspace holds all of it too
                send()

    def _update_bar(self) -> None:
        """Send the latest progress, however many events have come since the last call."""
        state = self._latest_state
        if state is None or state == self._sent_state:
            return

        description = f"{self.name}: {state.phase}"
        if self._bar_id is None:
            self._bar_id = create_progress_artifact(state.percent, description=description)  # type: ignore[assignment]
        else:
            update_progress_artifact(self._bar_id, state.percent, description)
        self._sent_state = state
