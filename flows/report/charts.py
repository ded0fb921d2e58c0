"""The report's charts, each as an SVG image in a `data:` address."""

import base64
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from rlhf_core.config.algorithms import RL_ALGORITHMS
from rlhf_core.rounds.history import Outcome

BLUE, GREEN, RED, ORANGE, GREY = "#2563c9", "#1a7f4b", "#c2372f", "#c46a00", "#667085"
STYLE: Any = {
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#b9c0cc",
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eceef2",
    "legend.frameon": False,
    "svg.hashsalt": "rlhf",
}
#: A longer curve is averaged down to this many points.
MAX_POINTS = 300
#: With more rounds than this, their numbers would cover each other.
NUMBERED_ROUNDS = 20
WIDE = (5.6, 3.3)


@dataclass
class Chart:
    title: str
    source: str = ""


@contextmanager
def _drawing(chart: Chart, size: tuple[float, float], x: str, y: str = "") -> Iterator[Axes]:
    with matplotlib.rc_context(STYLE):
        figure = Figure(size, layout="constrained")
        yield figure.add_subplot(xlabel=x, ylabel=y)
        figure.savefig(image := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None})
    chart.source = f"data:image/svg+xml;base64,{base64.b64encode(image.getvalue()).decode()}"


def _points(rows: Sequence[Mapping[str, float]], *names: str) -> np.ndarray:
    """Return these metrics as an array [names, points], averaged down to at most `MAX_POINTS` points."""
    values = np.array([[row[name] for name in names] for row in rows if all(name in row for name in names)])
    return np.array([part.mean(0) for part in np.array_split(values, min(len(values), MAX_POINTS))]).T


def curve(title: str, rows: Sequence[Mapping[str, float]], name: str) -> Chart:
    with _drawing(chart := Chart(title), (3.0, 1.9), "step") as axes:
        axes.plot(*_points(rows, "step", name), color=BLUE, linewidth=1.4, marker="." if len(rows) < 30 else "")
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return chart


def reward_against_kl(
    steps: Sequence[Mapping[str, float]], models: Mapping[str, Mapping[str, Any]], outcomes: Sequence[Outcome]
) -> Chart:
    with _drawing(chart := Chart("Reward against KL"), WIDE, "KL to the baseline, per answer", "reward") as axes:
        if any("kl" in row for row in steps):
            axes.plot(*_points(steps, "kl", "reward"), ".-", color=BLUE, alpha=0.35, label="RL's training steps")
        for name, row in models.items():
            colour = BLUE if name.lower() in RL_ALGORITHMS else ORANGE if "baseline" in row else GREY
            axes.plot(row["kl"], row["reward"], "D", color=colour, label=f"{name}, held out")
        for promoted, colour, marker, label in ((True, GREEN, "o", "promoted"), (False, RED, "X", "rejected")):
            if own := [outcome.metrics for outcome in outcomes if outcome.promoted == promoted]:
                axes.plot(*_points(own, "kl", "reward"), marker, color=colour, label=f"{label} rounds")
        if len(outcomes) <= NUMBERED_ROUNDS:
            for outcome in outcomes:
                place = outcome.metrics["kl"], outcome.metrics["reward"]
                axes.annotate(str(outcome.number), place, (6, -9), textcoords="offset points")
        axes.legend()
    return chart


def gains(outcomes: Sequence[Outcome]) -> Chart:
    title = "Each round's gain over its champion, with its confidence interval"
    with _drawing(chart := Chart(title), WIDE, "round", "gain in reward") as axes:
        axes.axhline(0, color=GREY, linewidth=1)
        for outcome in outcomes:
            gain = outcome.checks[0]
            colour = GREEN if outcome.promoted else RED
            axes.plot([outcome.number] * 2, [gain.low or 0, gain.high or 0], color=colour, linewidth=2)
            axes.plot(outcome.number, gain.value, "o" if outcome.promoted else "X", color=colour)
        axes.set_xlim(outcomes[0].number - 0.6, outcomes[-1].number + 0.6)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    return chart


def memory(place: str, peaks: Mapping[str, Mapping[str, int]]) -> Chart:
    chart = Chart(f"Peak {'GPU' if place == 'device' else place} memory")
    with _drawing(chart, (WIDE[0], 0.9 + 0.36 * len(peaks)), "GiB") as axes:
        for offset, kind, colour in ((-0.2, "planned", "#b9c0cc"), (0.2, "measured", BLUE)):
            sizes = [peak[f"{kind}_{place}_bytes"] / 2**30 for peak in peaks.values()]
            bars = axes.barh(np.arange(len(peaks)) + offset, sizes, 0.38, color=colour, label=kind)
            axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
        axes.set_yticks(range(len(peaks)), list(peaks))
        axes.invert_yaxis()
        axes.margins(x=0.1)
        axes.grid(False, axis="y")
        axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, borderaxespad=0)
    return chart
