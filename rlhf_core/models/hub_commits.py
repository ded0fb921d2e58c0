"""The commit of each hub model that a workspace uses. A branch is looked up once, and then stays at that commit."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ruamel.yaml.comments import CommentedMap

from ..config.yaml_files import read_yaml, write_yaml
from . import hub

COMMITS_FILE = "data/links/hub_commits.yaml"
#: Stands for a commit that earlier results were made from, and that could not be found out.
UNKNOWN = "unknown"
_HEADER = "The commit that each hub model stays at. To take a branch's newest, delete its line and run `rlhf run`."


def read_commits(root: Path) -> dict[str, str]:
    """Read the commits, by `name@revision`."""
    stored = read_yaml(root / COMMITS_FILE) if (root / COMMITS_FILE).exists() else {}
    return {str(model): str(commit) for model, commit in stored.items()}


def write_commits(root: Path, commits: Mapping[str, str]) -> None:
    if commits != read_commits(root):
        document = CommentedMap(sorted(commits.items()))
        document.yaml_set_start_comment(_HEADER)
        write_yaml(root / COMMITS_FILE, document)


def pinned_commit(root: Path, name: str, revision: str) -> str | None:
    commit = read_commits(root).get(f"{name}@{revision}")
    return None if commit == UNKNOWN else commit


def look_up(model: str) -> str | None:
    """Ask the hub for the commit of `name@revision`. If it gives none, the stage that loads the model says why."""
    name, _, revision = model.partition("@")
    with suppress(Exception):
        return hub.current_commit(name, revision)
    return None


def pin_commits(root: Path, models: Iterable[str], are_loaded: bool = False) -> list[str]:
    """Look up each `name@revision` that has no commit yet, and return a line for each.

    An unknown commit stays so unless the models are about to be loaded, since replacing it makes results stale.
    """
    commits = read_commits(root)
    lines = []
    for model in dict.fromkeys(models):
        is_due = model not in commits or (commits[model] == UNKNOWN and are_loaded)
        if is_due and (commit := look_up(model)):
            commits[model] = commit
            lines.append(f"{model} stays at commit {commit}, until you delete its line in {COMMITS_FILE}.")
    write_commits(root, commits)
    return lines
