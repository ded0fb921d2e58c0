"""The command `rlhf compare`, which scores models on the same held-out prompts and says which is better."""

import json
from collections.abc import Mapping
from typing import Annotated

import typer

from rlhf_core.config.files import parse_assignments
from rlhf_core.rounds.ranking import setting_title

from .. import api
from ..api_types import Compared, ComparedEntry, ComparedFigure
from ..display import plain
from ..tables import print_whole_table
from ..terminal import Screen
from .options import AsJson, Assignments

#: A row's name, its score and its gain.
_Row = tuple[str, float | None, ComparedFigure]


def _gain_cells(figure: ComparedFigure) -> list[str]:
    verdict = figure["verdict"]
    if figure["gain"] is None or verdict == "baseline":
        return ["", verdict]
    gain = f"{figure['gain']:+.3f}"
    if figure["gain_interval"] is None:
        return [gain, verdict]

    low, high = figure["gain_interval"]
    if verdict == "within the noise" and not low <= 0 <= high:
        verdict += " of so many comparisons"
    return [f"{gain} ({low:+.3f} to {high:+.3f})", verdict]


def _print_table(screen: Screen, title: str, score_heading: str, rows: list[_Row]) -> None:
    cells = []
    for name, score, figure in rows:
        cells.append([name, "-" if score is None else f"{score:.3f}", *_gain_cells(figure)])
    screen.print(plain(f"\n{title}:"))
    print_whole_table(screen, ["", score_heading, "gain (95% interval)", ""], cells)


def _print_entries(screen: Screen, title: str, scored_by: str, entries: Mapping[str, ComparedEntry]) -> None:
    """Print the overall table, and one for each task and benchmark."""
    first = next(iter(entries.values()))
    if any(entry["reward"] is not None for entry in entries.values()):
        _print_table(screen, title, scored_by, [(name, entry["reward"], entry) for name, entry in entries.items()])

    for task in first["tasks"]:
        tasks = {name: entry["tasks"][task] for name, entry in entries.items()}
        rows: list[_Row] = [(name, figure["reward"], figure) for name, figure in tasks.items()]
        _print_table(screen, f"The task {task}", scored_by, rows)

    for benchmark, about in first["benchmarks"].items():
        benchmarks = {name: entry["benchmarks"][benchmark] for name, entry in entries.items()}
        rows = [(name, figure["score"], figure) for name, figure in benchmarks.items()]
        heading = f"The benchmark {benchmark}, with {about['items']:,} items"
        if not about["higher_is_better"]:
            heading += ", where a lower score is a gain"
        _print_table(screen, heading, about["metric"], rows)


def print_comparison(screen: Screen, result: Compared) -> None:
    """Print the models' tables, those of their settings if some have several seeds, and the conclusion."""
    _print_entries(screen, f"On {result['prompts']:,} held-out prompts", result["scored_by"], result["models"])
    if result["settings"]:
        settings = {setting_title(entry["models"]): entry for entry in result["settings"]}
        _print_entries(screen, "By setting, with the noise between seeds", result["scored_by"], settings)
    if result["conclusion"]:
        screen.print(plain("\n" + " ".join(result["conclusion"])), soft_wrap=True)


def compare(
    models: Annotated[
        list[str], typer.Argument(metavar="MODEL MODEL...", help="Stages, rounds, experiments, folders or hub names.")
    ],
    fresh: Annotated[bool, typer.Option("--fresh", help="Score again even what was scored before.")] = False,
    as_json: AsJson = False,
    assignments: Assignments = None,
) -> None:
    """Score models on the same held-out prompts and benchmarks. Each gain is over the first model."""
    result = api.compare(models, fresh=fresh, settings=parse_assignments(assignments or []))
    if as_json:
        print(json.dumps(result, indent=2))
    else:
        print_comparison(Screen(), result)
