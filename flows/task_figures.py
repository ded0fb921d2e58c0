"""Picks each task's and each benchmark's figures out of a stage's metrics, to show them while and after it runs."""

from collections.abc import Iterable, Mapping
from typing import Any

from rlhf_core.runtime.events import Event

#: The most tasks that a line of progress names.
TASKS_IN_A_LINE = 6

Figures = dict[str, dict[str, float]]


def split_by_task(values: Mapping[str, Any]) -> Figures:
    """Turn a step's figures named `task/NAME/FIGURE` into each task's figures."""
    tasks: Figures = {}
    for key, value in values.items():
        if key.startswith("task/") and value is not None:
            task, _, figure = key.removeprefix("task/").partition("/")
            tasks.setdefault(task, {})[figure] = value
    return tasks


class LatestByTask:
    """A listener that keeps each task's latest figures. A task with a small weight is not in every step."""

    def __init__(self, events: Iterable[Event] = ()) -> None:
        self.tasks: Figures = {}
        for event in events:
            self(event)

    def __call__(self, event: Event) -> None:
        if event["kind"] == "step":
            for task, figures in split_by_task(event["values"]).items():
                self.tasks.setdefault(task, {}).update(figures)

    def summary(self, figure: str) -> str:
        """Write one figure of each task, such as ` (form 0.90, maths 0.25)`. It is empty if no task has the figure."""
        parts = [f"{task} {figures[figure]:.2f}" for task, figures in sorted(self.tasks.items()) if figure in figures]
        if not parts:
            return ""
        if len(parts) > TASKS_IN_A_LINE:
            parts[TASKS_IN_A_LINE:] = [f"and {len(parts) - TASKS_IN_A_LINE} more"]
        return f" ({', '.join(parts)})"


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _row(figures: Mapping[str, Any]) -> dict[str, str]:
    row = {}
    for name, value in figures.items():
        if isinstance(value, float):
            row[name] = f"{value:.4g}"
        elif _is_number(value) or name == "metric":
            row[name] = str(value)

    gain = figures.get("gain")
    if gain:
        row["gain"] = f"{gain['mean']:+.3g}"
        if gain.get("low") is not None:
            row["gain"] += f" ({gain['low']:+.3g} to {gain['high']:+.3g})"
    return row


def table_rows(heading: str, figures_by_name: Mapping[str, Mapping[str, Any]]) -> list[list[str]]:
    """Lay out the figures of tasks or of benchmarks as a table. Its first row has the headings."""
    rows = {name: _row(figures) for name, figures in figures_by_name.items()}
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    table = [[heading, *columns]]
    for name, row in rows.items():
        table.append([name, *(row.get(column, "-") for column in columns)])
    return table


def table_text(heading: str, figures_by_name: Mapping[str, Mapping[str, Any]]) -> str:
    """Write the figures of tasks or of benchmarks as a table of plain text."""
    rows = table_rows(heading, figures_by_name)
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    lines = []
    for row in rows:
        cells = [cell.ljust(width) for cell, width in zip(row, widths, strict=True)]
        lines.append("  ".join(cells).rstrip())
    return "\n".join(lines)
