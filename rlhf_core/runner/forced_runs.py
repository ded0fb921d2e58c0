"""Remembers a run of `dvc repro --force` until it has finished. A forced run resumes only such a run."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..config.yaml_files import write_atomically
from ..storage.journal import FOLDER
from ..storage.runs import digest_of
from .outputs import locked_inputs


def _mark(root: Path, stage: str) -> Path:
    """Return the file that holds the digest of the forced run's inputs."""
    return root / FOLDER / "forced" / stage


def begin(root: Path, stage: str, inputs: Mapping[str, Any]) -> None:
    """Note that a forced run with these inputs has begun."""
    mark = _mark(root, stage)
    mark.parent.mkdir(exist_ok=True)
    write_atomically(mark, digest_of(inputs))


def end(root: Path, stage: str) -> None:
    """Note that the stage has finished."""
    _mark(root, stage).unlink(missing_ok=True)


def is_unfinished(root: Path, stage: str, inputs: Mapping[str, Any]) -> bool:
    """Return whether a forced run with these inputs has begun, and has not finished."""
    mark = _mark(root, stage)
    return mark.exists() and mark.read_text() == digest_of(inputs)


def was_to_be_replaced(root: Path, stage: str) -> bool:
    """Return whether an unfinished forced run was meant to replace the stage's recorded result."""
    return _mark(root, stage).exists() and is_unfinished(root, stage, locked_inputs(root, stage))
