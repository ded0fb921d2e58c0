"""Finds the model that a command's argument names: a stage's, the champion, a round's, or any folder."""

import json
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.files import load_settings
from ..errors import InputError, first_line
from ..models.remote_code import consent_to_code
from ..rounds.history import Outcome, parse_round, read_outcomes, read_standing, tag_of
from ..storage.journal import FOLDER
from .dvc.repository import freshness
from .dvc.versioning import download_folder
from .rounds.steps import CHAMPION
from .scaffold import find_workspace

#: The stage whose metrics describe each stage's model.
_MEASURED_BY = {"sft": "sft", "reward": "reward", "ppo": "evaluate_ppo", "dpo": "evaluate_dpo"}


@dataclass(frozen=True)
class FoundModel:
    """A model's folder on this machine, and what the workspace knows about the model."""

    folder: Path
    #: Empty unless they are known to be those of this very model.
    metrics: dict[str, Any]
    #: The workspace that the command runs in, if any.
    root: Path | None


def _outcome_of(root: Path, number: int) -> Outcome | None:
    for outcome in read_outcomes(root):
        if outcome.number == number:
            return outcome
    return None


def _metrics_of(root: Path | None, folder: Path) -> dict[str, Any]:
    """Return the metrics of the champion, or of a stage's model whose evaluation is up to date. Others have none."""
    if root is None:
        return {}

    if folder == root / CHAMPION:
        outcome = _outcome_of(root, read_standing(root).champion)
        return outcome.metrics if outcome else {}

    if folder.parent == root / "models" and folder.name in _MEASURED_BY:
        stage = _MEASURED_BY[folder.name]
        if freshness(root)[stage] == "done":
            return json.loads((root / "metrics" / f"{stage}.json").read_bytes())
    return {}


@contextmanager
def _fetched_round_model(root: Path, number: int, only: Sequence[str]) -> Iterator[FoundModel]:
    """Fetch a round's model from DVC into a temporary folder."""
    tag = tag_of(number)
    outcome = _outcome_of(root, number)
    if outcome is None or not outcome.metrics:
        raise InputError(f"There is no {tag}. `rlhf status` says how many rounds there have been.")

    (root / FOLDER).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root / FOLDER) as temporary:
        try:
            download_folder(root, tag, f"models/{outcome.candidate}", Path(temporary), only)
        except Exception as error:  # git's, DVC's and the remote's
            raise InputError(f"Cannot fetch the model of {tag} ({first_line(error)}).") from None
        yield FoundModel(Path(temporary), outcome.metrics, root)


def _model_folder(here: Path, root: Path | None, name: str) -> Path | None:
    """Look for a model's folder in the working folder, then in the workspace, and then in its `models`."""
    candidates = [here / Path(name).expanduser()]
    if root:
        candidates += [root / name, root / "models" / name]

    for folder in candidates:
        if (folder / "config.json").is_file():
            return folder.resolve()
    return None


@contextmanager
def open_model(here: Path, name: str, only: Sequence[str] = ()) -> Iterator[FoundModel]:
    """Find the model that `name` means, such as `dpo`, `champion`, `round-0002` or a path.

    A round's model is fetched, and deleted again after the block. `only` limits that to some of its files.
    """
    root = None
    with suppress(InputError):
        root = find_workspace(here)
    consent_to_code(root is not None and load_settings(root).cluster.trust_remote_code)

    folder = _model_folder(here, root, name)
    if folder:
        yield FoundModel(folder, _metrics_of(root, folder), root)
    elif root and re.fullmatch(r"(round-)?[0-9]{1,9}", name):
        with _fetched_round_model(root, parse_round(name), only) as model:
            yield model
    else:
        options = ["a folder", "a round"]
        if root:
            options += sorted(config.parent.name for config in root.glob("models/*/config.json"))
        raise InputError(f"There is no model {name}. Name {', '.join(options)}.")
