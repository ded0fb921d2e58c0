"""Draws the report's charts. Each is a light and a dark SVG image in a `data:` URL."""

import base64
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from ..comparisons import ComparedModel, Comparison

BLUE = "#2563c9"
GREEN = "#17713f"
GREY = "#667085"
PALE = "#b9c0cc"
INK = "#1b2230"
GRID = "#eceef2"
#: What each colour becomes in dark mode.
DARK = {BLUE: "#7fb0ff", GREEN: "#5fd394", GREY: "#a3adbd", PALE: "#5b6576", INK: "#e4e8ef", GRID: "#29303b"}
#: The colours of overlaid curves. Each can be read on a light and on a dark page.
PALETTE = ("#3b82e0", "#e8801a", "#2ca05a", "#d94848", "#9a6fd0", "#a5744f", "#dd6fb8", "#8a8f99", "#b0ab22", "#1cb0c4")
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
#: A model's title may hold a whole path, which would leave a chart no room.
LONGEST_LABEL = 24
#: In inches. At this width, the labels can still be read on a phone.
WIDTH = 4.4
#: The width and the height of a training curve.
SMALL = (3.4, 2.0)


@dataclass
class Chart:
    """A chart's title, and the URLs of its images for light mode and for dark mode."""

    title: str
    light: str = ""
    dark: str = ""


def _data_url(svg: str) -> str:
    return f"data:image/svg+xml;base64,{base64.b64encode(svg.encode()).decode()}"


@contextmanager
def _drawing(chart: Chart, size: tuple[float, float], x_label: str, y_label: str = "") -> Iterator[Axes]:
    """Yield axes to draw on, and afterwards store the drawing in `chart`."""
    with matplotlib.rc_context(STYLE):
        figure = Figure(size, layout="constrained")
        yield figure.add_subplot(xlabel=x_label, ylabel=y_label)
        image = io.StringIO()
        figure.savefig(image, format="svg", metadata={"Date": None, "Creator": None})

    light_svg = image.getvalue()
    dark_svg = re.sub("|".join(DARK), lambda colour: DARK[colour[0]], light_svg)
    chart.light = _data_url(light_svg)
    chart.dark = _data_url(dark_svg)


def _points(rows: Sequence[Mapping[str, float]], x_name: str, y_name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return two metrics from the rows that have both, averaged down to at most `MAX_POINTS` points."""
    values = np.array([(row[x_name], row[y_name]) for row in rows if x_name in row and y_name in row])
    buckets = np.array_split(values, min(len(values), MAX_POINTS))
    means = np.array([bucket.mean(0) for bucket in buckets])
    return means[:, 0], means[:, 1]


def draw_curve(title: str, steps: Sequence[Mapping[str, float]], metric: str) -> Chart:
    """Draw one metric over the steps of training."""
    chart = Chart(title)
    marker = "." if len(steps) < 30 else ""
    with _drawing(chart, SMALL, "step") as axes:
        axes.plot(*_points(steps, "step", metric), color=BLUE, linewidth=1.4, marker=marker)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return chart


def task_curve_titles(metrics: Iterable[str]) -> dict[str, str]:
    """Return a title for each of these metrics that is a task's reward."""
    titles = {}
    for metric in sorted(metrics):
        match = re.fullmatch(r"task/([^/]+)/(reward|validation_reward)", metric)
        if match:
            titles[metric] = f"RL: {match[2].replace('_', ' ')} on {match[1]}"
    return titles


def draw_overlaid(title: str, settings: Sequence[Sequence[Sequence[Mapping[str, float]]]], metric: str) -> Chart:
    """Draw one metric of several runs. `settings` has each setting's runs, which share a colour of `PALETTE`."""
    chart = Chart(title)
    with _drawing(chart, SMALL, "step") as axes:
        for runs, colour in zip(settings, PALETTE, strict=False):
            for steps in runs:
                count = sum(metric in step for step in steps)
                if count:
                    marker = "." if count < 10 else ""
                    axes.plot(*_points(steps, "step", metric), color=colour, linewidth=1.1, marker=marker)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=True))
    return chart


def draw_training_path(steps: Sequence[Mapping[str, float]]) -> Chart:
    """Draw the reward against the KL over the steps of RL."""
    chart = Chart("RL: reward against KL, on training prompts")
    with _drawing(chart, SMALL, "KL") as axes:
        axes.plot(*_points(steps, "kl", "reward"), ".-", color=BLUE, linewidth=1)
    return chart


def _shortened(title: str) -> str:
    if len(title) <= LONGEST_LABEL:
        return title
    return title[: LONGEST_LABEL - 1] + "…"


def _size_for(comparison: Comparison) -> tuple[float, float]:
    height = max(2.3, 0.9 + 0.3 * len(comparison.models))
    return WIDTH, height


def _colour_of(model: ComparedModel, comparison: Comparison, winner: ComparedModel | None) -> str:
    if model is comparison.baseline:
        return GREY
    if model is winner:
        return GREEN
    return BLUE


def draw_gains(comparison: Comparison, winner: ComparedModel | None) -> Chart:
    """Draw each model's gain over the baseline, with its interval."""
    chart = Chart(f"Gain over {comparison.baseline.title}, with its interval")
    titles = [_shortened(model.title) for model in comparison.models]
    with _drawing(chart, _size_for(comparison), "gain") as axes:
        axes.axvline(0, color=GREY, linewidth=1)
        for row, model in enumerate(comparison.models):
            gain = model.gain
            if gain is None:
                continue
            colour = _colour_of(model, comparison, winner)
            axes.plot(gain.mean, row, "o", color=colour)
            if gain.low is not None and gain.high is not None:
                axes.plot([gain.low, gain.high], [row, row], color=colour, linewidth=2)

        axes.set_yticks(range(len(titles)), titles, color=INK)
        axes.set_ylim(len(titles) - 0.4, -0.6)
        axes.xaxis.set_major_locator(MaxNLocator(4))
        axes.grid(False, axis="y")
    return chart


def draw_reward_against_kl(comparison: Comparison, winner: ComparedModel | None) -> Chart:
    """Draw each model's reward against how far it has moved from the baseline."""
    chart = Chart("Reward against KL")
    x_label = f"KL to {_shortened(comparison.baseline.title)}"
    if comparison.outcomes:
        x_label += " (numbers are rounds)"

    with _drawing(chart, _size_for(comparison), x_label, "reward") as axes:
        for model in comparison.all_models:
            kl = model.metrics["kl"]
            reward = model.metrics["reward"]
            if kl is None or reward is None:
                continue
            axes.plot(kl, reward, "o", color=_colour_of(model, comparison, winner))
            label = str(model.round or model.title)
            axes.annotate(label, (kl, reward), (0, 6), textcoords="offset points", horizontalalignment="center")
        axes.margins(x=0.15, y=0.2)
    return chart


def draw_memory(place: str, peaks: Mapping[str, Mapping[str, int]]) -> Chart:
    """Draw each stage's planned and measured peak of memory. `place` is `host` or `device`."""
    place_name = "GPU" if place == "device" else place
    chart = Chart(f"Peak {place_name} memory")
    height = 0.9 + 0.36 * len(peaks)
    with _drawing(chart, (WIDTH, height), "GiB") as axes:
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
