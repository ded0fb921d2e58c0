"""RLHF pipelines on Prefect, Ray, DeepSpeed, vLLM and DVC.

The names in `__all__`, and the flows `pipeline.pipeline`, `rounds.dpo_round` and `sweeps.sweep`, are the supported
Python API.
"""

from rlhf_core import __version__
from rlhf_core.errors import DoesNotFitError, InputError, RlhfError, RunError

from .api import compare, generate, init, plan, rollback, run, run_rounds
from .api_types import Compared, Generated, JobPlan, RoundsResult
from .experiment_api import experiments, remove_experiments, sweep
from .experiment_types import CellResult, ExperimentSummary
from .sample_types import NeverSolved, PromptHistory
from .samples_api import follow_prompt, never_solved, read_samples

__all__ = [
    "CellResult",
    "Compared",
    "DoesNotFitError",
    "ExperimentSummary",
    "Generated",
    "InputError",
    "JobPlan",
    "NeverSolved",
    "PromptHistory",
    "RlhfError",
    "RoundsResult",
    "RunError",
    "__version__",
    "compare",
    "experiments",
    "follow_prompt",
    "generate",
    "init",
    "never_solved",
    "plan",
    "read_samples",
    "remove_experiments",
    "rollback",
    "run",
    "run_rounds",
    "sweep",
]
