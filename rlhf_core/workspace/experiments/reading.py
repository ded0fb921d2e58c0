"""Reads experiments: their settings, metrics, curves and evaluation samples."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from ...config.files import PARAMS_FILE
from ...config.yaml_files import PARSE_ERRORS
from ...errors import InputError, first_line
from ..dvc.run_records import LOCK_FILE, DvcCache, RunRecord, open_cache
from ..git import git
from .refs import ExperimentRef, experiment_refs, find_ref


@dataclass(frozen=True)
class Experiment:
    """A run's result, kept under a name."""

    name: str
    #: All of its `params.yaml`, by dotted key, such as `ppo.steps`.
    settings: dict[str, Any]
    #: The metrics of each of its stages, by the stage's name.
    metrics: dict[str, dict[str, Any]]
    commit: str
    #: What its `dvc.lock` says of each stage, by the stage's name.
    records: dict[str, RunRecord] = field(repr=False)


def dotted(document: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flatten nested mappings: `{"ppo": {"steps": 3}}` gives `{"ppo.steps": 3}`. A list is one value."""
    values = {}
    for key, value in document.items():
        if isinstance(value, Mapping) and value:
            values.update(dotted(value, f"{prefix}{key}."))
        else:
            values[f"{prefix}{key}"] = value
    return values


def _committed_yaml(root: Path, ref: ExperimentRef, path: str) -> dict[str, Any]:
    """Read a YAML file of an experiment's commit. A missing one is empty."""
    text = git(root, "cat-file", "blob", f"{ref.commit}:{path}", check=False)
    try:
        return YAML(typ="safe").load(text) or {}
    except PARSE_ERRORS as error:
        raise InputError(f"The experiment {ref.name} has a damaged {path} ({first_line(error)}).") from None


def _read(root: Path, cache: DvcCache, ref: ExperimentRef) -> Experiment:
    records = _committed_yaml(root, ref, LOCK_FILE).get("stages", {})
    metrics = {}
    for stage, record in records.items():
        content = cache.read_output(record, f"metrics/{stage}.json")
        if content:
            metrics[stage] = json.loads(content)
    settings = dotted(_committed_yaml(root, ref, PARAMS_FILE))
    return Experiment(ref.name, settings, metrics, ref.commit, records)


def list_experiments(root: Path) -> list[Experiment]:
    """Return all experiments of the workspace, the oldest first."""
    refs = experiment_refs(root)
    if not refs:
        return []
    cache = open_cache(root)
    return [_read(root, cache, ref) for ref in refs.values()]


def read_experiment(root: Path, name: str) -> Experiment:
    """Return one experiment. An unknown name is refused."""
    ref = find_ref(root, name)
    return _read(root, open_cache(root), ref)


def differing_keys(experiments: Sequence[Experiment]) -> list[str]:
    """List the settings that are not the same in all of these experiments."""
    keys = dict.fromkeys(key for experiment in experiments for key in experiment.settings)
    differing = []
    for key in keys:
        values = [experiment.settings.get(key) for experiment in experiments]
        if any(value != values[0] for value in values):
            differing.append(key)
    return differing


def read_output(root: Path, experiment: Experiment, stage: str, path: str) -> bytes | None:
    """Read a file that one of an experiment's stages wrote. Returns None if it has none, or if that is not stored."""
    if stage not in experiment.records:
        return None
    return open_cache(root).read_output(experiment.records[stage], path)


def read_curve(root: Path, experiment: Experiment, stage: str) -> list[dict[str, Any]]:
    """Return the rows of an experiment's `plots/STAGE.json`, one for each step. They are empty if it has none."""
    content = read_output(root, experiment, stage, f"plots/{stage}.json")
    return json.loads(content or b"[]")


def read_evaluation_samples(root: Path, experiment: Experiment, stage: str) -> list[dict[str, Any]]:
    """Return the rows of an experiment's `samples/STAGE.jsonl`, for a stage such as `evaluate_ppo`."""
    content = read_output(root, experiment, stage, f"samples/{stage}.jsonl") or b""
    return [json.loads(line) for line in content.splitlines()]
