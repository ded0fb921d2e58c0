"""What `rlhf stage` does before and after a stage's own work, where that takes DVC."""

from collections.abc import Collection
from pathlib import Path

from ..config.files import load_settings
from ..feedback.questions import read_request
from ..runner.job import Job
from ..stages.table import SAMPLE_PAIRS
from .dvc.input_hashes import InputHashes
from .inputs.given_model import keep_record_of_given_model
from .inputs.judgement_snapshots import drop_held_out
from .labelling.pair_sampling import job_inputs


def job_of(
    root: Path, name: str, planned: Collection[str] | None, is_under_dvc: bool = False, is_forced: bool = False
) -> Job:
    """Describe a run of the stage for the supervisor, with its inputs hashed."""
    if name == SAMPLE_PAIRS.name:
        return Job(root, name, [read_request(root).output], lambda: job_inputs(root), [name])
    hashes = InputHashes(root, name)
    return Job(root, name, hashes.outputs, hashes.current, planned, is_under_dvc, is_forced)


def after_stage(root: Path, name: str) -> None:
    """Bring the workspace in line with a stage that has just run."""
    if name == "prepare":  # judged prompts may be held out now
        drop_held_out(root, load_settings(root).params)
    if name == "sft":
        keep_record_of_given_model(root)
