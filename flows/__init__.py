"""RLHF pipelines on Prefect, Ray, DeepSpeed, vLLM and DVC.

The names in `__all__`, and the flows `pipeline.pipeline` and `rounds.dpo_round`, are the supported Python API.
"""

from rlhf_core import __version__
from rlhf_core.errors import DoesNotFitError, InputError, RlhfError, RunError

from .api import generate, init, plan, rollback, run, run_rounds
from .api_types import Generated, JobPlan
from .samples_api import NeverSolved, PromptHistory, follow_prompt, never_solved, read_samples

__all__ = [
    "DoesNotFitError",
    "Generated",
    "InputError",
    "JobPlan",
    "NeverSolved",
    "PromptHistory",
    "RlhfError",
    "RunError",
    "__version__",
    "follow_prompt",
    "generate",
    "init",
    "never_solved",
    "plan",
    "read_samples",
    "rollback",
    "run",
    "run_rounds",
]
