"""Loads and checks the benchmarks that the settings name. A job that names none does not need the harness."""

import hashlib
import importlib.metadata
import json
import os
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

from ..config.params import EvaluateSettings
from ..config.yaml_files import write_atomically
from ..errors import InputError
from ..models.remote_code import code_is_trusted
from ..runtime.events import Reporter
from . import CODE_CONSENT
from .task_files import benchmark_files

if TYPE_CHECKING:
    from .loading import Benchmark

#: Holds a hash of the benchmarks that have last passed the check.
CHECKED_FILE = ".rlhf/checked-benchmarks"


def _require_harness() -> None:
    if find_spec("lm_eval") is None:
        raise InputError(
            "evaluate.benchmarks needs lm-evaluation-harness, which is not installed. "
            "Install this package's `benchmarks` extra."
        )


def load_benchmarks(root: Path, settings: EvaluateSettings, report: Reporter) -> "list[Benchmark]":
    """Load the benchmarks and their data. Raises an `InputError` for one that is unknown, broken or not allowed."""
    if not settings.benchmarks:
        return []
    _require_harness()
    from .loading import load_entries  # it imports the harness

    return load_entries(root, settings, report)


def _fingerprint(root: Path, settings: EvaluateSettings) -> str:
    values: list[object] = [importlib.metadata.version("lm_eval"), settings.model_dump(mode="json")]
    values += [os.environ.get(CODE_CONSENT), code_is_trusted()]
    for benchmark in settings.benchmarks:
        for file in benchmark_files(root, benchmark):
            status = file.stat()
            values.append([str(file), status.st_size, status.st_mtime_ns])
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def check_benchmarks(root: Path, settings: EvaluateSettings, report: Reporter) -> None:
    """Load the benchmarks for a trial, unless the same ones have passed it before. Every stage of a run asks."""
    if not settings.benchmarks:
        return
    _require_harness()
    fingerprint = _fingerprint(root, settings)
    checked = root / CHECKED_FILE
    if checked.is_file() and checked.read_bytes() == fingerprint.encode():
        return

    load_benchmarks(root, settings, report)
    checked.parent.mkdir(exist_ok=True)
    write_atomically(checked, fingerprint)
