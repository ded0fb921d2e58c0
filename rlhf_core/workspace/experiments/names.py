"""Which names an experiment may have. A name also stands for a model, so it must mean nothing else."""

import re
from pathlib import Path

from ...errors import InputError
from ...storage.journal import FOLDER
from ..git import git
from .refs import experiment_refs

LONGEST_NAME = 100
#: How a user may name a round.
ROUND_NAME = re.compile(r"(round-)?[0-9]{1,9}")
_VALID = re.compile(r"[A-Za-z0-9]+([._+=-]+[A-Za-z0-9]+)*")
_MODELS = ("sft", "reward", "ppo", "dpo", "champion", "parent", "candidate")
#: These mean something to git or DVC wherever they take an experiment's name.
_REVISIONS = ("HEAD", "workspace")


def _other_meaning(root: Path, name: str) -> str | None:
    """Say what a name stands for already, other than an experiment."""
    if name in _MODELS:
        return "a model of the pipeline"
    if ROUND_NAME.fullmatch(name):
        return "a round"
    for folder in (name, f"models/{name}"):
        is_start_link = (root / folder).resolve().is_relative_to(root / FOLDER)  # to an experiment that is gone
        if (root / folder / "config.json").exists() and not is_start_link:
            return f"the model in {folder}"
    if name in _REVISIONS or git(root, "show-ref", "--", f"refs/heads/{name}", f"refs/tags/{name}", check=False):
        return "a branch or a revision in git"
    return None


def require_valid_name(root: Path, name: str) -> None:
    """Refuse a name that git cannot store, or that stands for another model."""
    if not _VALID.fullmatch(name) or ".." in name or name.endswith(".lock") or len(name) > LONGEST_NAME:
        raise InputError(
            f"{name!r} cannot name an experiment. Use up to {LONGEST_NAME} letters and digits, with any of . _ + = - "
            "between them. git allows no `..`, and no `.lock` at the end."
        )
    meaning = _other_meaning(root, name)
    if meaning:
        raise InputError(f"{name} cannot name an experiment, because it stands for {meaning}.")


def require_free_name(root: Path, name: str) -> None:
    """Refuse a name that is not valid, or that an experiment has already."""
    require_valid_name(root, name)
    if name in experiment_refs(root):
        raise InputError(
            f"There is already an experiment {name}. Choose another name, or run `rlhf experiments --remove {name}`."
        )
