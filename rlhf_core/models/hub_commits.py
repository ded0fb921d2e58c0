"""Pinning each hub model of a workspace to a commit. A branch is looked up once, and then stays at that commit.

Models are named as `name@revision` here, such as `Qwen/Qwen3-0.6B@main`.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from ruamel.yaml.comments import CommentedMap

from ..config.yaml_files import read_yaml, write_yaml
from . import hub

COMMITS_FILE = "data/links/hub_commits.yaml"
#: Stands for a commit that earlier results were made from, and that could not be found out.
UNKNOWN_COMMIT = "unknown"
_HEADER = "The commit that each hub model stays at. To take a branch's newest, delete its line and run `rlhf run`."


def read_commits(root: Path) -> dict[str, str]:
    """Read the commit of each pinned model."""
    path = root / COMMITS_FILE
    if not path.exists():
        return {}
    return {str(model): str(commit) for model, commit in read_yaml(path).items()}


def write_commits(root: Path, commits: Mapping[str, str]) -> None:
    """Write the commit of each pinned model. If nothing has changed, the file is left alone."""
    if commits == read_commits(root):
        return
    document = CommentedMap(sorted(commits.items()))
    document.yaml_set_start_comment(_HEADER)
    write_yaml(root / COMMITS_FILE, document)


def pinned_commit(root: Path, name: str, revision: str) -> str | None:
    """Return the commit that a model is pinned to, or None if it is not pinned or its commit is unknown."""
    commit = read_commits(root).get(f"{name}@{revision}")
    if commit == UNKNOWN_COMMIT:
        return None
    return commit


def look_up_commit(model: str) -> str | None:
    """Ask the hub for a model's current commit. If it gives none, the stage that loads the model will say why."""
    name, _, revision = model.partition("@")
    with suppress(Exception):
        return hub.current_commit(name, revision)
    return None


def pin_commits(root: Path, models: Iterable[str], are_loaded: bool = False) -> list[str]:
    """Pin each model that has no commit yet, and return a message for each.

    An unknown commit stays unknown unless the models are about to be loaded, since replacing it makes results stale.
    """
    commits = read_commits(root)
    messages = []
    for model in dict.fromkeys(models):
        needs_commit = model not in commits or (commits[model] == UNKNOWN_COMMIT and are_loaded)
        if not needs_commit:
            continue
        commit = look_up_commit(model)
        if commit:
            commits[model] = commit
            messages.append(f"{model} stays at commit {commit}, until you delete its line in {COMMITS_FILE}.")

    write_commits(root, commits)
    return messages
