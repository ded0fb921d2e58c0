"""Finds out whether this release prepares a workspace's data otherwise than the one that made it."""

import filecmp
import shutil
from dataclasses import dataclass
from pathlib import Path

from ...config.params import Params
from ...datasets.io.sources import KINDS, sources_of
from ...errors import InputError
from ...models import hub
from ...models.files import is_hub_name
from ...models.remote_code import consent_to_code
from ...runtime.events import Reporter
from ...stage_inputs.model_locations import starting_model
from .upgraded import Upgraded

PREPARED = "data/prepared"
_UNLESS_THE_SAME = "Later stages run again only if it comes out otherwise"


@dataclass(frozen=True)
class TokenComparison:
    #: Why `prepare` has to run again, if it has to.
    fault: str | None = None
    #: The kinds of data that nothing may train on as they are.
    wrong_kinds: tuple[str, ...] = ()


def _is_same(one: Path, other: Path) -> bool:
    return one.is_dir() and all(
        (one / file.name).exists() and filecmp.cmp(file, one / file.name, shallow=False) for file in other.iterdir()
    )


def _as_last_fetched(params: Params) -> Params:
    """Name the hub model by this machine's copy. Fetching it anew could bring another commit."""
    start = starting_model(params)
    folder = hub.cached_folder(start.name, start.revision) if is_hub_name(start.name) else None
    if folder is None:
        return params
    return params.model_copy(update={"sft": params.sft.model_copy(update={"from_": str(folder)})})


def prepare_again(workspace: Upgraded, scratch: Path) -> TokenComparison:
    """Prepare the data into `scratch`, and compare it with what the workspace has."""
    root = workspace.root
    params = workspace.settings.params
    if not any((root / PREPARED).glob("*")):
        return TokenComparison(f"its data is not here to be checked. {_UNLESS_THE_SAME}")
    from ...datasets.preparation import prepare_data
    from ...stages.prepare import starting_renderer

    consent_to_code(workspace.settings.cluster.trust_remote_code)
    try:
        renderer = starting_renderer(root, _as_last_fetched(params))
        for kind in KINDS:
            sources_of(root, kind, params.data)
    except InputError as error:
        return TokenComparison(f"its data cannot be checked now ({error}) {_UNLESS_THE_SAME}")
    try:
        prepare_data(root, scratch, params.data, renderer, Reporter())
    except InputError as error:
        shutil.rmtree(scratch)
        return TokenComparison(f"this release refuses its data: {str(error).rstrip('.')}", KINDS)
    wrong = tuple(kind for kind in KINDS if not _is_same(root / PREPARED / kind, scratch / kind))
    if not wrong:
        return TokenComparison()
    return TokenComparison(
        f"this release corrects the tokens or the split of the {' and the '.join(wrong)} data", wrong
    )


def replace_wrong_tokens(root: Path, comparison: TokenComparison, scratch: Path) -> None:
    """Put the right data in the place of the wrong at once, so that not even a stage that is run alone reads that."""
    for kind in comparison.wrong_kinds:
        shutil.rmtree(root / PREPARED / kind, ignore_errors=True)
        if (scratch / kind).exists():
            shutil.move(scratch / kind, root / PREPARED / kind)
