"""The model that a command's argument names: a stage's, the champion, a round's, or any folder."""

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
from ..rounds.history import parse_round, read_outcomes, standing, tag_of
from ..storage.journal import FOLDER
from .dvc.repository import freshness
from .rounds.steps import CHAMPION
from .scaffold import find_workspace

#: The stage whose metrics describe each stage's model.
_MEASURED_BY = {"sft": "sft", "reward": "reward", "ppo": "evaluate_ppo", "dpo": "evaluate_dpo"}


@dataclass(frozen=True)
class FoundModel:
    folder: Path
    #: Empty unless they are known to be those of this very model.
    metrics: dict[str, Any]
    #: The workspace that the command runs in, if any.
    root: Path | None


def _round_metrics(root: Path, number: int) -> dict[str, Any]:
    return next((outcome.metrics for outcome in read_outcomes(root) if outcome.number == number), {})


def _metrics(root: Path, folder: Path) -> dict[str, Any]:
    if folder == root / CHAMPION:
        return _round_metrics(root, standing(root).champion)
    stage = _MEASURED_BY.get(folder.name) if folder.parent == root / "models" else None
    if stage and freshness(root)[stage] == "done":
        return json.loads((root / "metrics" / f"{stage}.json").read_bytes())
    return {}


@contextmanager
def _of_round(root: Path, number: int, only: Sequence[str]) -> Iterator[FoundModel]:
    from dvc.api import DVCFileSystem

    if not (metrics := _round_metrics(root, number)):
        raise InputError(f"There is no {tag_of(number)}. `rlhf status` says how many rounds there have been.")
    (root / FOLDER).mkdir(exist_ok=True)
    folder = next(f"/models/{outcome.candidate}" for outcome in read_outcomes(root) if outcome.number == number)
    with tempfile.TemporaryDirectory(dir=root / FOLDER) as temporary:
        try:
            files = DVCFileSystem(str(root), rev=tag_of(number))
            for name in only or [Path(path).name for path in files.ls(folder, detail=False) if files.isfile(path)]:
                files.get_file(f"{folder}/{name}", f"{temporary}/{name}")
        except Exception as error:  # git's, DVC's and the remote's
            raise InputError(f"Cannot fetch the model of {tag_of(number)} ({first_line(error)}).") from None
        yield FoundModel(Path(temporary), metrics, root)


@contextmanager
def open_model(here: Path, name: str, only: Sequence[str] = ()) -> Iterator[FoundModel]:
    """Find the model that `name` means. A round's is fetched for the time of the block: whole, or `only` some files."""
    root = None
    with suppress(InputError):
        root = find_workspace(here)
    consent_to_code(bool(root and load_settings(root).cluster.trust_remote_code))
    places = [here / Path(name).expanduser(), *([root / name, root / "models" / name] if root else [])]
    if folder := next((place.resolve() for place in places if (place / "config.json").is_file()), None):
        yield FoundModel(folder, _metrics(root, folder) if root else {}, root)
    elif root and re.fullmatch(r"(round-)?[0-9]{1,9}", name):
        with _of_round(root, parse_round(name), only) as found:
            yield found
    else:
        made = sorted(path.parent.name for path in root.glob("models/*/config.json")) if root else []
        raise InputError(f"There is no model {name}. Name a folder, a round{''.join(f', {each}' for each in made)}.")
