"""Finds out whether this release tokenizes or splits a workspace's data differently from the one that prepared it."""

import filecmp
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...config.params import Params
from ...datasets.io.sources import KINDS
from ...errors import InputError
from ...models import hub
from ...models.files import is_hub_name
from ...models.remote_code import consent_to_code
from ...runtime.events import Reporter
from ...stage_inputs.model_locations import starting_model
from .upgraded import UpgradedWorkspace

PREPARED = "data/prepared"
_UNLESS_THE_SAME = "Later stages run again only if it comes out otherwise"


@dataclass(frozen=True)
class TokenComparison:
    """How a workspace's prepared data compares with what this release makes of the same raw data."""

    #: Why `prepare` has to run again, if it has to.
    fault: str | None = None
    #: The kinds of data that nothing may train on as they are.
    wrong_kinds: tuple[str, ...] = ()


def _has_same_files(old_folder: Path, new_folder: Path) -> bool:
    """Return whether each file of the new folder is in the old one too, with the same content."""
    if not old_folder.is_dir():
        return False
    for new_file in new_folder.iterdir():
        old_file = old_folder / new_file.name
        if not old_file.exists() or not filecmp.cmp(new_file, old_file, shallow=False):
            return False
    return True


def _with_cached_model(params: Params) -> Params:
    """Replace a starting model on the hub by this machine's copy of it. Fetching it anew could bring another commit."""
    model = starting_model(params)
    if not is_hub_name(model.name):
        return params
    folder = hub.cached_folder(model.name, model.revision)
    if folder is None:
        return params

    sft = params.sft.model_copy(update={"from_": str(folder)})
    return params.model_copy(update={"sft": sft})


def prepare_again(workspace: UpgradedWorkspace, scratch: Path) -> TokenComparison:
    """Prepare the data into `scratch`, and compare it with what the workspace has."""
    root = workspace.root
    params = workspace.settings.params
    if not any((root / PREPARED).glob("*")):
        return TokenComparison(f"its data is not here to be checked. {_UNLESS_THE_SAME}")

    # These are slow to import.
    from ...datasets.preparation import list_all_sources, prepare_data
    from ...stages.prepare import starting_renderer

    consent_to_code(workspace.settings.cluster.trust_remote_code)
    try:
        renderer = starting_renderer(root, _with_cached_model(params))
        list_all_sources(root, params.data, params.task_sources)  # raises if a source cannot be found
    except InputError as error:
        return TokenComparison(f"its data cannot be checked now ({error}) {_UNLESS_THE_SAME}")

    try:
        summary = prepare_data(root, scratch, params.data, renderer, Reporter(), params.task_sources)
    except InputError as error:
        shutil.rmtree(scratch)
        return TokenComparison(f"this release refuses its data: {str(error).rstrip('.')}", KINDS)

    wrong_kinds = tuple(kind for kind in KINDS if not _has_same_files(root / PREPARED / kind, scratch / kind))
    if not wrong_kinds:
        return TokenComparison()
    return TokenComparison(describe_faults(wrong_kinds, summary), wrong_kinds)


def describe_faults(wrong_kinds: Sequence[str], summary: Mapping[str, Any]) -> str:
    """Say why these kinds of data change. Where a source now repeats, earlier releases dropped rows of the others."""
    repeating = [kind for kind in wrong_kinds if "epoch" in summary[kind]]
    others = [kind for kind in wrong_kinds if kind not in repeating]
    faults = []
    if repeating:
        names = " and the ".join(repeating)
        faults.append(f"source weights dropped rows of the {names} data, and this release uses every row")
    if others:
        names = " and the ".join(others)
        faults.append(f"this release corrects the tokens or the split of the {names} data")
    return "; ".join(faults)


def replace_wrong_tokens(root: Path, comparison: TokenComparison, scratch: Path) -> None:
    """Replace the wrong prepared data now, so that not even a stage that is run without `prepare` reads it."""
    for kind in comparison.wrong_kinds:
        shutil.rmtree(root / PREPARED / kind, ignore_errors=True)
        if (scratch / kind).exists():
            shutil.move(scratch / kind, root / PREPARED / kind)
