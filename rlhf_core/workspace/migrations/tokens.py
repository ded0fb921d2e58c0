"""Finds out whether this release prepares a workspace's data otherwise than the one that made it."""

import filecmp
import shutil
from dataclasses import dataclass
from pathlib import Path

from ...datasets.sources import KINDS
from ...errors import InputError
from ...models.remote_code import consent_to_code
from ...runtime.events import Reporter
from .upgraded import Upgraded

PREPARED = "data/prepared"


@dataclass(frozen=True)
class Comparison:
    #: Why `prepare` has to run again, if it has to.
    fault: str | None = None
    #: The kinds of data that nothing may train on as they are.
    wrong_kinds: tuple[str, ...] = ()


def _is_same(one: Path, other: Path) -> bool:
    return one.is_dir() and all(
        (one / file.name).exists() and filecmp.cmp(file, one / file.name, shallow=False) for file in other.iterdir()
    )


def prepare_again(workspace: Upgraded, scratch: Path) -> Comparison:
    """Prepare the data into `scratch`, and compare it with what the workspace has."""
    root, settings = workspace.root, workspace.settings
    if not any((root / PREPARED).glob("*")):
        return Comparison("its data is not here to be checked. Later stages run again only if it comes out otherwise")
    from ...datasets.preparation import prepare_data
    from ...stages.prepare import starting_renderer

    consent_to_code(settings.cluster.trust_remote_code)
    try:
        prepare_data(root, scratch, settings.params.data, starting_renderer(root, settings.params), Reporter())
    except InputError as error:
        shutil.rmtree(scratch)
        return Comparison(f"its data cannot be prepared as it was: {str(error).rstrip('.')}", KINDS)
    wrong = tuple(kind for kind in KINDS if not _is_same(root / PREPARED / kind, scratch / kind))
    if not wrong:
        return Comparison()
    return Comparison(f"this release corrects the tokens or the split of the {' and the '.join(wrong)} data", wrong)


def replace_wrong_tokens(root: Path, comparison: Comparison, scratch: Path) -> None:
    """Put the right data in the place of the wrong at once, so that not even a stage that is run alone reads that."""
    for kind in comparison.wrong_kinds:
        shutil.rmtree(root / PREPARED / kind, ignore_errors=True)
        if (scratch / kind).exists():
            shutil.move(scratch / kind, root / PREPARED / kind)
