"""Finds the models that only DVC holds: those of experiments and of rounds."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...errors import InputError, first_line
from ...rounds.history import parse_round, read_outcomes, tag_of
from ..dvc.stored_folders import link_stored_folder
from .names import ROUND_NAME
from .reading import Experiment, read_experiment, read_output
from .refs import experiment_refs

#: The stage whose metrics describe each stage's model.
MEASURED_BY = {"sft": "sft", "reward": "reward", "ppo": "evaluate_ppo", "dpo": "evaluate_dpo"}


@dataclass(frozen=True)
class StoredModel:
    """A model in DVC's cache or on its remote."""

    name: str
    #: DVC's hash of its folder.
    md5: str
    metrics: dict[str, Any]

    def link_into(self, root: Path, folder: Path, only: Sequence[str] = ()) -> None:
        """Put read-only links to its files, or to `only` some of them, into a folder."""
        try:
            link_stored_folder(root, self.md5, folder, only)
        except Exception as error:  # DVC's and the remote's
            raise InputError(f"Cannot fetch the model of {self.name} ({first_line(error)}).") from None


def _model_hashes(root: Path, experiment: Experiment) -> dict[str, str]:
    """Return the hash of each model of an experiment, by stage. A stage that had nothing to do left no model."""
    hashes = {}
    for stage in MEASURED_BY:
        folder = f"models/{stage}"
        for output in experiment.records.get(stage, {}).get("outs", ()):
            if output["path"] == folder and not _is_skipped(root, experiment, stage):
                hashes[stage] = output["md5"]
    return hashes


def _is_skipped(root: Path, experiment: Experiment, stage: str) -> bool:
    """Return whether a stage left a record and no model, as `reward` does for a function."""
    has_record = read_output(root, experiment, stage, f"models/{stage}/rlhf.json") is not None
    return has_record and read_output(root, experiment, stage, f"models/{stage}/config.json") is None


def last_policy_stage(root: Path, experiment: Experiment) -> str:
    """Return the stage that trained an experiment's last policy: `dpo`, `ppo` or `sft`."""
    order = ["dpo", "ppo", "sft"]
    if experiment.settings.get("ppo.start") == "dpo":
        order = ["ppo", "dpo", "sft"]
    hashes = _model_hashes(root, experiment)
    for stage in order:
        if stage in hashes:
            return stage
    raise InputError(f"The experiment {experiment.name} has no model. Its stages are {', '.join(experiment.records)}.")


def _model_of_experiment(root: Path, name: str) -> StoredModel:
    experiment_name, _, stage = name.partition(":")
    experiment = read_experiment(root, experiment_name)
    stage = stage or last_policy_stage(root, experiment)

    hashes = _model_hashes(root, experiment)
    if stage not in hashes:
        known = ", ".join(hashes) or "none"
        raise InputError(f"The experiment {experiment_name} has no model {stage}. It has {known}.")
    return StoredModel(name, hashes[stage], experiment.metrics.get(MEASURED_BY[stage], {}))


def _model_of_round(root: Path, number: int) -> StoredModel:
    for outcome in read_outcomes(root):
        if outcome.number == number and outcome.metrics:
            return StoredModel(tag_of(number), outcome.model["md5"], outcome.metrics)
    raise InputError(f"There is no {tag_of(number)}. `rlhf status` says how many rounds there have been.")


def find_stored_model(root: Path, name: str) -> StoredModel | None:
    """Return the model of a round, of an experiment, or of an experiment's stage as `NAME:sft`.

    Returns None for any other name.
    """
    if ROUND_NAME.fullmatch(name):
        return _model_of_round(root, parse_round(name))
    if name.partition(":")[0] in experiment_refs(root):
        return _model_of_experiment(root, name)
    return None
