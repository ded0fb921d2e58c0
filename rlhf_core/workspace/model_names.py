"""Finds the model that a name means: a stage's, the champion, a round's, an experiment's, a folder or a hub model."""

import difflib
import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..config.files import load_settings
from ..errors import InputError
from ..models.files import ModelSource, find_model, is_hub_name
from ..models.remote_code import consent_to_code
from ..rounds.history import read_outcomes, read_standing
from ..storage.journal import FOLDER
from .dvc.repository import freshness
from .experiments.refs import experiment_refs
from .experiments.stored_models import MEASURED_BY, StoredModel, find_stored_model
from .inputs.start_link import start_link
from .rounds.steps import CHAMPION
from .scaffold import find_workspace


@dataclass(frozen=True)
class FoundModel:
    """A model's folder on this machine, and what the workspace knows about the model."""

    folder: Path
    #: Empty unless they are known to be those of this very model.
    metrics: dict[str, Any]
    #: The workspace that the command runs in, if any.
    root: Path | None


def _metrics_of(root: Path | None, folder: Path) -> dict[str, Any]:
    """Return the metrics of the champion, or of a stage's model whose evaluation is up to date. Others have none."""
    if root is None:
        return {}

    if folder == root / CHAMPION:
        metrics_by_round = {outcome.number: outcome.metrics for outcome in read_outcomes(root)}
        return metrics_by_round.get(read_standing(root).champion, {})

    if folder.parent == root / "models" and folder.name in MEASURED_BY:
        stage = MEASURED_BY[folder.name]
        if freshness(root)[stage] == "done":
            return json.loads((root / "metrics" / f"{stage}.json").read_bytes())
    return {}


@contextmanager
def _linked_model(root: Path, stored: StoredModel, only: Sequence[str]) -> Iterator[FoundModel]:
    """Link a model from DVC's cache into a temporary folder."""
    (root / FOLDER).mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=root / FOLDER) as temporary:
        stored.link_into(root, Path(temporary), only)
        yield FoundModel(Path(temporary), stored.metrics, root)


def _model_folder(here: Path, root: Path | None, name: str) -> Path | None:
    """Look for a model's folder in the working folder, then in the workspace, and then in its `models`."""
    candidates = [here / Path(name).expanduser()]
    if root:
        candidates.append(root / name)
        if root / "models" / name != start_link(root):  # that link only stands for what the name means
            candidates.append(root / "models" / name)

    for folder in candidates:
        if (folder / "config.json").is_file():
            return folder.resolve()
    return None


def _unknown_model(root: Path | None, name: str) -> InputError:
    """Make the error for a name that means no model. It lists some that do."""
    stages = []
    experiments = []
    if root:
        stages = sorted(config.parent.name for config in root.glob("models/*/config.json"))
        experiments = list(experiment_refs(root))

    options = ", ".join([*stages, "a folder", "a round", "an experiment"])
    message = f"There is no model {name}. Name {options}, or a hub model as ORG/NAME."
    similar = difflib.get_close_matches(name, experiments, n=1)
    if similar:
        message += f" Did you mean {similar[0]}?"
    return InputError(message)


@contextmanager
def open_model(here: Path, name: str, only: Sequence[str] = ()) -> Iterator[FoundModel]:
    """Find the model that `name` means, such as `dpo`, `champion`, `round-0002`, a path or `ORG/NAME` on the hub.

    An experiment's name means its last trained policy, and `NAME:sft` another of its models. The folder of a round's
    or an experiment's model holds read-only links into DVC's cache, and lasts only for the block. `only` limits it to
    some of the model's files.
    """
    root = None
    with suppress(InputError):
        root = find_workspace(here)
    consent_to_code(root is not None and load_settings(root).cluster.trust_remote_code)

    folder = _model_folder(here, root, name)
    if folder:
        yield FoundModel(folder, _metrics_of(root, folder), root)
        return

    if root:
        stored = find_stored_model(root, name)
        if stored:
            with _linked_model(root, stored, only) as model:
                yield model
            return

    # Without an organisation, a mistyped name would load whatever the hub has under it.
    if "/" not in name or not is_hub_name(name):
        raise _unknown_model(root, name)
    folder = find_model(root or here, ModelSource("MODEL", name), "config" if only else "weights")
    yield FoundModel(folder, {}, root)
