"""What `rlhf stage` does around a stage's own work, where that takes DVC."""

from collections.abc import Callable, Collection
from pathlib import Path
from typing import TYPE_CHECKING

from ..feedback.questions import read_request
from ..stages.table import ASK
from .asking import job_inputs
from .earlier_tokens import keep_earlier_tokens
from .given_model import keep_record_of_given_model
from .graph import input_hashes, outputs_of

if TYPE_CHECKING:
    from ..stages.supervisor import Job

#: By stage: what puts back those earlier outputs that should not have changed. It may return warnings.
_KEEPERS: dict[str, Callable[[Path], list[str] | None]] = {
    "prepare": keep_earlier_tokens,
    "sft": keep_record_of_given_model,
}


def job_of(root: Path, name: str, planned: Collection[str] | None, is_under_dvc: bool = False) -> "Job":
    from ..stages.supervisor import Job  # it imports torch

    if name == ASK.name:
        return Job(root, name, [read_request(root).output], lambda: job_inputs(root), [name])
    return Job(root, name, outputs_of(root, name), lambda: input_hashes(root, name), planned, is_under_dvc)


def keep_earlier_outputs(root: Path, name: str) -> list[str]:
    """Call this once the stage has run. Returns warnings."""
    return _KEEPERS[name](root) or [] if name in _KEEPERS else []
