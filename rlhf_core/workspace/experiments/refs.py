"""The git refs of experiments.

As in DVC, an experiment is a commit under `refs/exps/<hash of its parent>/<name>`. So `dvc exp show`, `apply` and
`push` see ours, and we see those of `dvc exp run`.
"""

import difflib
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from ...errors import InputError
from ..git import git

_NAMESPACE = "refs/exps"
#: DVC has other refs there too, for its queue and its stashes.
_EXPERIMENT = re.compile(rf"{_NAMESPACE}/[0-9a-f]{{2}}/[0-9a-f]+/(?P<name>[^/]+)")


@dataclass(frozen=True)
class ExperimentRef:
    """Where git keeps an experiment."""

    name: str
    #: The ref's full name.
    path: str
    commit: str


def _all_refs(root: Path) -> list[ExperimentRef]:
    """List the refs of all experiments, the oldest first."""
    listing = git(root, "for-each-ref", "--sort=committerdate", "--format=%(objectname) %(refname)", _NAMESPACE)
    refs = []
    for line in listing.splitlines():
        commit, path = line.split(" ", 1)
        match = _EXPERIMENT.fullmatch(path)
        if match:
            refs.append(ExperimentRef(match["name"], path, commit))
    return refs


def experiment_refs(root: Path) -> dict[str, ExperimentRef]:
    """Return each experiment's ref by its name, the oldest first. DVC allows a name twice: the newest then has it."""
    if not (root / ".git").exists():
        return {}
    return {ref.name: ref for ref in _all_refs(root)}


def find_ref(root: Path, name: str) -> ExperimentRef:
    """Return an experiment's ref. An unknown name is refused, with the nearest one."""
    refs = experiment_refs(root)
    if name in refs:
        return refs[name]
    nearest = difflib.get_close_matches(name, refs, n=1)
    if nearest:
        raise InputError(f"There is no experiment {name}. Did you mean {nearest[0]}?")
    raise InputError(f"There is no experiment {name}. `rlhf experiments` lists them.")


def add_ref(root: Path, name: str, parent: str, commit: str) -> None:
    """Make a commit the experiment of this name. git refuses if that ref exists."""
    git(root, "update-ref", f"{_NAMESPACE}/{parent[:2]}/{parent[2:]}/{name}", commit, "")


def remove_experiments(root: Path, names: Sequence[str]) -> None:
    """Remove these experiments, or none if one is unknown. Their files stay in DVC's cache until a clean-up."""
    refs = {find_ref(root, name) for name in names}
    for ref in refs:
        git(root, "update-ref", "-d", ref.path)
