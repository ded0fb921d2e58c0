"""The report's charts, each as a light and a dark SVG image in a `data:` address."""

import base64
import io
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..comparisons import Comparison, Entry

BLUE, GREEN, GREY, PALE, INK, GRID = "#2563c9", "#17713f", "#667085", "#b9c0cc", "#1b2230", "#eceef2"
#: What each colour becomes in dark mode.
DARK = {BLUE: "#7fb0ff", GREEN: "#5fd394", GREY: "#a3adbd", PALE: "#5b6576", INK: "#e4e8ef", GRID: "#29303b"}
STYLE: Any = {
    "font.size": 10,
    "text.color": INK,
    "text.parse_math": False,
    "axes.labelcolor": INK,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": PALE,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": GRID,
    "legend.frameon": False,
    "savefig.transparent": True,
    "svg.hashsalt": "rlhf",
}
#: A longer curve is averaged down to this many points.
MAX_POINTS = 300
#: In inches. At this width, the labels can still be read on a phone.
WIDTH = 4.4
SMALL = (3.4, 2.0)


@dataclass
class Chart:
    title: str
    light: str = ""
    dark: str = ""


def _address(svg: str) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


@contextmanager
def _drawing(chart: Chart, size: tuple[float, float], x: str, y: str = "") -> Iterator[Axes]:
    with matplotlib.rc_context(STYLE):
        figure = Figure(size, layout="constrained")
        yield figure.add_subplot(xlabel=x, ylabel=y)
        image = io.StringIO()
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})
    chart.light = _address(image.getvalue())
    chart.dark = _address(re.sub("|".join(DARK), lambda colour: DARK[colour[0]], image.getvalue()))


def _points(rows: Sequence[Mapping[str, float]], *names: str) -> np.ndarray:
    """Return these metrics as an array [names, points], averaged down to at most `MAX_POINTS` points."""
    values = np.array([[row[name] for name in names] for row in rows if all(name in row for name in names)])
    return np.array([part.mean(0) for part in np.array_split(values, min(len(values), MAX_POINTS))]).T


def curve(title: str, rows: Sequence[Mapping[str, float]], name: str) -> Chart:
    with _drawing(chart := Chart(title), SMALL, "step") as axes:
        axes.plot(*_points(rows, "step", name), color=BLUE, linewidth=1.4, marker="." if len(rows) < 30 else "")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return chart


def training_path(steps: Sequence[Mapping[str, float]]) -> Chart:
    with _drawing(chart := Chart("RL: reward against KL, on training prompts"), SMALL, "KL") as axes:
        axes.plot(*_points(steps, "kl", "reward"), ".-", color=BLUE, linewidth=1)
    return chart


def _height(comparison: Comparison) -> float:
    return max(2.3, 0.9 + 0.3 * len(comparison.models))


def gains(comparison: Comparison, winner: Entry | None) -> Chart:
    """Draw each model's gain over the baseline, with its interval."""
    chart = Chart(f"Gain over {comparison.baseline.title}, with its interval")
    with _drawing(chart, (WIDTH, _height(comparison)), "gain") as axes:
        axes.axvline(0, color=GREY, linewidth=1)
        for place, entry in enumerate(comparison.models):
            colour = GREEN if entry is winner else BLUE
            if entry.gain:
                axes.plot(entry.gain.mean, place, "o", color=colour)
            if entry.gain and entry.gain.low is not None and entry.gain.high is not None:
                axes.plot([entry.gain.low, entry.gain.high], [place, place], color=colour, linewidth=2)
        axes.set_yticks(range(len(comparison.models)), [entry.title for entry in comparison.models], color=INK)
        axes.set_ylim(len(comparison.models) - 0.4, -0.6)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.grid(False, axis="y")
    return chart


def reward_against_kl(comparison: Comparison, winner: Entry | None) -> Chart:
    """Draw what each model earns against how far it has moved from the baseline."""
    size = (WIDTH, _height(comparison))
    x = f"KL to {comparison.baseline.title}" + (" (numbers are rounds)" if comparison.outcomes else "")
    with _drawing(chart := Chart("Reward against KL"), size, x, "reward") as axes:
        for entry in comparison.entries:
            place = entry.figures["kl"], entry.figures["reward"]
            if None in place:
                continue
            colour = GREEN if entry is winner else BLUE
            axes.plot(*place, "o", color=GREY if entry is comparison.baseline else colour)
            label = str(entry.round or entry.title)
            axes.annotate(label, place, (0, 6), textcoords="offset points", horizontalalignment="center")
        axes.margins(x=0.15, y=0.2)
    return chart


def memory(place: str, peaks: Mapping[str, Mapping[str, int]]) -> Chart:
    chart = Chart(f"Peak {'GPU' if place == 'device' else place} memory")
    with _drawing(chart, (WIDTH, 0.9 + 0.36 * len(peaks)), "GiB") as axes:
        for offset, kind, colour in ((-0.2, "planned", PALE), (0.2, "measured", BLUE)):
            sizes = [peak[f"{kind}_{place}_bytes"] / 2**30 for peak in peaks.values()]
            bars = axes.barh(np.arange(len(peaks)) + offset, sizes, 0.38, color=colour, label=kind)
            axes.bar_label(bars, fmt="%.1f", padding=3)
        axes.set_yticks(range(len(peaks)), list(peaks))
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.grid(False, axis="y")
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)
    return chart
