"""Turns a sweep's grid into its cells, and refuses a grid that could not be run or would compare nothing."""

import itertools
import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...config.files import Settings, load_settings, parse_assignments
from ...config.url_keys import redact_url_keys
from ...config.yaml_files import read_yaml
from ...errors import InputError
from ..dvc.pipeline_file import DVC_FILE
from .reading import dotted

#: Each cell keeps a model, so a slip in a grid could fill the disk.
MOST_CELLS = 64
SEED = "seed"
_LONGEST_VALUE = 24

#: The values to try, by dotted key.
Grid = Mapping[str, Sequence[Any]]


@dataclass(frozen=True)
class Combination:
    """One value for each key of a grid."""

    values: dict[str, Any]
    #: The values, after the changes that the sweep makes in every cell.
    changes: dict[str, Any]
    settings: Settings

    @property
    def text(self) -> str:
        """The values as they would be typed, such as `ppo.steps=4 seed=1`."""
        return settings_text(self.values)

    @property
    def label(self) -> str:
        """The values in letters that a name may have, such as `steps-4_seed-1`."""
        parts = []
        for key, value in self.values.items():
            value_words = _as_words(redact_url_keys(value_text(value))[-_LONGEST_VALUE:])
            parts.append(_as_words(f"{key.rpartition('.')[2]}-{value_words}"))
        return "_".join(parts)


def value_text(value: Any) -> str:
    """Write a setting's value as YAML reads it."""
    if isinstance(value, str):
        return value
    return json.dumps(value, default=str)


def settings_text(values: Mapping[str, Any]) -> str:
    """Write settings as they would be typed, such as `ppo.steps=4 seed=1`."""
    return redact_url_keys(" ".join(f"{key}={value_text(value)}" for key, value in values.items()))


def _as_words(text: str) -> str:
    """Keep the letters and digits of a text, with at most one mark between them."""
    words = re.sub(r"[^A-Za-z0-9._]+|[._]{2,}", "-", text.replace(".lock", "-lock"))
    return words.strip("-._")


def parse_grid(arguments: Sequence[str]) -> dict[str, list[Any]]:
    """Parse `--grid` arguments: `["seed=0,1"]` gives `{"seed": [0, 1]}`. The values are the items of a YAML list."""
    grid = {}
    for argument in arguments:
        key, equals, values = argument.partition("=")
        key = key.strip()
        if not equals or not key:
            raise InputError(f"--grid takes key=a,b and not {redact_url_keys(argument)!r}.")
        if key in grid:
            raise InputError(f"--grid names {key} twice. Give all its values at once, as in {key}=a,b.")
        try:
            grid[key] = parse_assignments([f"{key}=[{values}]"])[key]
        except InputError:
            problem = f"--grid {key}: {values!r} is not a list of YAML values. Quote each one that is text."
            raise InputError(redact_url_keys(problem)) from None
    return grid


def _require_size(grid: Grid) -> None:
    if not grid:
        raise InputError("A sweep needs a grid, as in --grid ppo.learning_rate=1e-6,3e-6.")
    for key, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Sequence) or not values:
            raise InputError(f"The grid needs a list of one or more values for {key}.")
    cells = math.prod(len(values) for values in grid.values())
    if cells > MOST_CELLS:
        raise InputError(f"The grid has {cells:,} cells, and a sweep may have {MOST_CELLS}. Split it into several.")


def combinations(root: Path, grid: Grid, shared_changes: Mapping[str, Any]) -> list[Combination]:
    """List the grid's combinations, with the last key changing fastest. Each must be valid, and unlike the others."""
    _require_size(grid)
    for key in grid:
        if key in shared_changes:
            raise InputError(f"{key} is both in the grid and set for all cells.")

    found: list[Combination] = []
    for row in itertools.product(*grid.values()):
        values = dict(zip(grid, row, strict=True))
        changes = {**shared_changes, **values}
        combination = Combination(values, changes, load_settings(root, changes))
        for earlier in found:
            if earlier.settings.params == combination.settings.params:
                raise InputError(
                    f"The cells {earlier.text} and {combination.text} would give the same result: they have the same "
                    "settings in params.yaml."
                )
        found.append(combination)
    return found


def _overlaps(key: str, other: str) -> bool:
    """Return whether two dotted keys are the same, or one lies inside the other."""
    return f"{key}.".startswith(f"{other}.") or f"{other}.".startswith(f"{key}.")


def _first_reader(root: Path, stages: Sequence[str], key: str) -> str:
    """Return the first of these stages that reads a setting. A setting that none reads is refused."""
    entries = read_yaml(root / DVC_FILE)["stages"]
    for stage in stages:
        entry = entries.get(stage.partition("@")[0], {})
        settings = [name for name in entry.get("params", ()) if isinstance(name, str)]
        is_interpolated = any(f"${{{key}}}" in str(value) for value in dotted(entry).values())
        if is_interpolated or any(_overlaps(key, name) for name in settings):
            return stage
    raise InputError(f"No stage up to {stages[-1]} reads {key}, so its values would all give the same result.")


def first_seeded_stage(root: Path, stages: Sequence[str], grid: Grid, chosen: str | None) -> str:
    """Return the stage from which a cell's own seed counts. Earlier stages keep the workspace's, and so are shared.

    Unless one is `chosen`, that is the first stage that another key of the grid changes, or else the last that trains.
    """
    readers = [_first_reader(root, stages, key) for key in grid]
    if chosen:
        if SEED not in grid:
            raise InputError("--seed-from goes with a grid over seed.")
        if chosen not in stages:
            raise InputError(f"--seed-from is {chosen}, but the sweep runs {', '.join(stages)}.")
        return chosen
    if SEED not in grid:
        return stages[0]

    changed = [reader for key, reader in zip(grid, readers, strict=True) if key != SEED]
    trainers = [stage for stage in stages if stage in ("sft", "reward", "ppo", "dpo")]
    return min([*changed, *trainers[-1:], stages[-1]], key=stages.index)
