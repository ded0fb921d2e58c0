"""What `rlhf stage` does around a stage's own work, where that takes DVC."""

from collections.abc import Collection
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.files import load_settings
from ..feedback.questions import read_request
from ..stages.table import SAMPLE_PAIRS
from .dvc.repository import input_hashes, outputs_of
from .inputs.given_model import keep_record_of_given_model
from .inputs.judgement_snapshots import drop_held_out
from .labelling.pair_sampling import job_inputs

if TYPE_CHECKING:
    from ..runner.supervisor import Job


def job_of(
    root: Path, name: str, planned: Collection[str] | None, is_under_dvc: bool = False, is_forced: bool = False
) -> "Job":
    from ..runner.supervisor import Job  # it imports torch

    if name == SAMPLE_PAIRS.name:
        return Job(root, name, [read_request(root).output], lambda: job_inputs(root), [name])
    return Job(root, name, outputs_of(root, name), lambda: input_hashes(root, name), planned, is_under_dvc, is_forced)


def after_stage(root: Path, name: str) -> None:
    """Call this once the stage has run."""
    if name == "prepare":  # judged prompts may be held out now
        drop_held_out(root, load_settings(root).params)
    if name == "sft":
        keep_record_of_given_model(root)
